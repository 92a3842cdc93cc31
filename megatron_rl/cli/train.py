"""`megatron-rl train`: everything around the call to `pretrain`."""

import contextlib
import functools
import os
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from megatron_rl.config import algorithm, options
from megatron_rl.config.file import CommandLine
from megatron_rl.errors import UserError
from megatron_rl.rehearsal.call_log import record_and_exit_if_asked
from megatron_rl.runtime.console import Console
from megatron_rl.runtime.failures import Failures
from megatron_rl.runtime.heartbeat import HEARTBEAT, quiet_ctrl_c
from megatron_rl.runtime.launch import Launch, check_megatron_version, never_collected
from megatron_rl.runtime.log import Log, outliving_the_reader

if TYPE_CHECKING:
    from megatron.training.config import PretrainConfigContainer
    from torch.distributed import Store

    from megatron_rl.training.trainer import Trainer


def main() -> None:
    # By its path, not by import: Megatron-LM has a train_rl.py too, which may come first on PYTHONPATH.
    runpy.run_path(str(Path(__file__).parents[2] / "train_rl.py"))["main"]()


@contextlib.contextmanager
def prepared_run() -> Iterator[tuple["PretrainConfigContainer", "Trainer", "Store"]]:
    """Yield Megatron's run config, the trainer and the ranks' store. A user's mistake exits with status 2.

    A generator rank never gets that far: it generates here until the run is over, and exits.
    """
    record_and_exit_if_asked(["train", *sys.argv[1:]])
    if {"-h", "--help"} & set(sys.argv[1:]):
        try:
            print(options.short_help(algorithm.named_in(sys.argv[1:])))
        except UserError as error:
            print(f"error: {error}", file=sys.stderr)
            sys.exit(2)
        sys.exit(0)
    command_line = CommandLine.read_if_sound(sys.argv[1:])
    with (
        quiet_ctrl_c(),
        outliving_the_reader(),
        Log(verbose=command_line.is_on("--rl-verbose")) as log,
        contextlib.ExitStack() as cleanup,
    ):
        failures = Failures(log.err, command_line.with_sources)
        cleanup.callback(failures.stop_watching)
        try:
            launch = Launch.from_environment()
            if launch.rank == 0 and (status_file := os.environ.get("MEGATRON_RL_STATUS_FILE")):
                HEARTBEAT.status_file = Path(status_file)
            check_megatron_version()
            console = Console(log.out, log.err, speaks=launch.rank == 0, with_sources=command_line.with_sources)
            with never_collected():
                store = launch.connect()
                failures.watch(store, launch.rank, launch.world_size)

                from megatron_rl.device.patches.startup import without_a_compiler

                with without_a_compiler():
                    from megatron_rl.config.assemble import assemble
                    from megatron_rl.config.folders import Claim

            if "--help-all" in sys.argv:
                print(options.full_help(algorithm.named_in(sys.argv[1:])), file=log.out)
                sys.exit(0)
            cleanup.callback((claim := Claim()).release)
            config, trainer = assemble(sys.argv[1:], store, console, claim)
            log.move_to(trainer.settings.output_dir / "logs" / f"rank_{launch.rank}.log")
            HEARTBEAT.report("running")
            stop_using_store = failures.stop_watching
            if (generator_ranks := trainer.generator_ranks) is not None:
                stop_using_store = functools.partial(generator_ranks.sides.part_ways, failures.stop_watching)
                if generator_ranks.sides.generates:
                    generator_ranks.serve(console)
                    launch.disconnect(stop_using_store)
                    sys.exit(0)
            has_finished = False
            try:
                yield config, trainer, store
                has_finished = True
            except SystemExit as stop:  # the way out at --exit-interval, a time limit or a signal
                if stop.code != 0:
                    raise RuntimeError(f"Megatron exited with status {stop.code}") from stop
            finally:
                trainer.close()
            trainer.finish_saving()
            launch.disconnect(stop_using_store)
            HEARTBEAT.report("finished" if has_finished else "stopped")
            if has_finished:
                console.say(trainer.last_words())
            else:
                since = f"continues from step {HEARTBEAT.checkpoint}" if HEARTBEAT.checkpoint else "starts again"
                console.say(f"stopped; the same command {since}")
        except SystemExit:  # after the help, a dry run, or a generator rank's work
            HEARTBEAT.report("finished")
            raise
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # torch's checkpoint errors are not Exceptions
            sys.exit(failures.report(error, log.path))
