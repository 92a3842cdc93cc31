"""`megatron-rl train`: everything around the call to `pretrain`."""

import contextlib
import re
import sys
import traceback
from collections.abc import Iterator
from importlib import metadata
from typing import TYPE_CHECKING, Any

from megatron_rl.cli import flags
from megatron_rl.cli.launch import Launch
from megatron_rl.cli.log import Log
from megatron_rl.errors import UserError
from megatron_rl.training.console import Console, one_line

if TYPE_CHECKING:
    from megatron_rl.training.trainer import Trainer

MEGATRON_VERSION = "0.21"


@contextlib.contextmanager
def prepared_run() -> Iterator[tuple[Any, "Trainer", Any]]:
    """Yield Megatron's run config, the trainer and the ranks' store. A user's mistake exits with status 2."""
    if {"-h", "--help"} & set(sys.argv[1:]):
        print(flags.short_help())
        sys.exit(0)
    with Log(verbose="--rl-verbose" in sys.argv) as log:
        try:
            check_megatron_version()
            launch = Launch.from_environment()
            console = Console(log.out, log.err, speaks=launch.rank == 0)

            from megatron_rl.cli.assemble import assemble

            if "--help-all" in sys.argv:
                print(flags.full_help(), file=log.out)
                sys.exit(0)
            store = launch.connect()
            config, trainer = assemble(store, console)
            log.move_to(trainer.settings.output_dir / "logs" / f"rank_{launch.rank}.log")
            yield config, trainer, store
            console.say(f"done; results are in {trainer.settings.output_dir}")
            launch.disconnect()
        except Exception as error:
            if cause := _users_mistake(error):
                print(f"error: {one_line(cause)}", file=log.err)
                sys.exit(2)
            traceback.print_exc(file=log.err)
            if log.path is not None:
                print(f"Megatron's output is in {log.path}", file=log.err)
            sys.exit(1)


def check_megatron_version() -> None:
    """The hooks and patches rely on one release's internals."""
    try:
        found = metadata.version("megatron-core")
    except metadata.PackageNotFoundError:
        found = "none"
    if found.split(".")[:2] != MEGATRON_VERSION.split("."):
        raise UserError(
            f"megatron_rl needs megatron-core {MEGATRON_VERSION}, and found {found}; "
            f"run: pip install 'megatron-core=={MEGATRON_VERSION}.*'"
        )


def _users_mistake(error: Exception) -> str | None:
    """The line to print for our own errors, and for those of Megatron's that only loading a checkpoint finds."""
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, AssertionError) and str(error).startswith("OptimizerParamScheduler"):
        return (
            f"the checkpoint has another learning-rate schedule ({error}); pass "
            "--override-opt-param-scheduler to continue with the new one, or choose a new --rl-output-dir"
        )
    if found := re.search(r"Global shape mismatch.*|[\w.]+ from model not in state dict", str(error)):
        return f"the checkpoint does not fit the model ({found[0]}); give the architecture flags it was saved with"
    return None
