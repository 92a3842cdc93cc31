"""`megatron-rl train`: everything around the call to `pretrain`."""

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from megatron_rl.cli import flags
from megatron_rl.cli.failures import Failures
from megatron_rl.cli.launch import Launch
from megatron_rl.cli.log import Log
from megatron_rl.cli.version import check_megatron_version
from megatron_rl.training.console import Console

if TYPE_CHECKING:
    from megatron_rl.training.trainer import Trainer


@contextlib.contextmanager
def prepared_run() -> Iterator[tuple[Any, "Trainer", Any]]:
    """Yield Megatron's run config, the trainer and the ranks' store. A user's mistake exits with status 2."""
    if {"-h", "--help"} & set(sys.argv[1:]):
        print(flags.short_help())
        sys.exit(0)
    with Log(verbose="--rl-verbose" in sys.argv) as log:
        failures = Failures(log.err)
        try:
            check_megatron_version()
            launch = Launch.from_environment()
            console = Console(log.out, log.err, speaks=launch.rank == 0)
            store = launch.connect()
            if launch.world_size > 1:
                failures.watch(store, launch.rank, launch.world_size)

            from megatron_rl.cli.assemble import assemble

            if "--help-all" in sys.argv:
                print(flags.full_help(), file=log.out)
                sys.exit(0)
            config, trainer = assemble(store, console)
            log.move_to(trainer.settings.output_dir / "logs" / f"rank_{launch.rank}.log")
            try:
                yield config, trainer, store
            except SystemExit as stop:  # Megatron's way out at --exit-interval, a time limit or a signal
                if stop.code != 0:
                    raise RuntimeError(f"Megatron exited with status {stop.code}") from stop
            finally:
                trainer.close()
            launch.disconnect(failures.stop_watching)
            console.say(f"done; results are in {trainer.settings.output_dir}")
        except (SystemExit, KeyboardInterrupt):
            raise
        except BaseException as error:  # torch's checkpoint errors are not Exceptions
            sys.exit(failures.report(error, log.path))
