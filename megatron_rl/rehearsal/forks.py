"""Child processes that are forked from this one, so that Megatron is imported once and not for each rank of each run.

This process only waits. Whatever may start a thread, and so make a fork unsafe, happens in a child.
"""

import contextlib
import ctypes
import faulthandler
import functools
import importlib
import multiprocessing
import os
import pickle
import signal
import sys
import time
import warnings
from collections.abc import Callable, Mapping
from multiprocessing.process import BaseProcess
from pathlib import Path

from megatron_rl.errors import Outage, UserError
from megatron_rl.preflight.launching import RunFailed, killed, last_error
from megatron_rl.runtime.children import environments, start_rank
from megatron_rl.runtime.launch import never_collected

_MODULES = """
    megatron_rl.config.assemble megatron.core.tokenizers.text torch.utils.tensorboard transformers.modeling_utils
    transformers.models.auto.modeling_auto transformers.models.auto.tokenization_auto datasets
    megatron_rl.rewards.math_answers"""
_POLL_SECONDS, _SECONDS_AFTER_A_FAILURE = 0.05, 15
_SET_CHILD_SUBREAPER = 36


def enter(folder: str, variables: Mapping[str, str]) -> None:
    """Take on a job's working folder and environment. Call it before torch is imported, which must see no GPU."""
    os.chdir(folder)
    sys.path[:0] = [path for path in variables.get("PYTHONPATH", "").split(os.pathsep) if path and path not in sys.path]
    os.environ.update({name: value for name, value in variables.items() if name != "PATH"})
    os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", WANDB_MODE="disabled")
    os.environ.pop("MEGATRON_RL_STATUS_FILE", None)  # the batch script's, for the real job


def warm_up() -> None:
    with (
        open(os.devnull, "w") as nowhere,
        contextlib.redirect_stderr(nowhere),
        warnings.catch_warnings(action="ignore"),
        never_collected(),
    ):
        from megatron_rl.device.patches.startup import without_a_compiler

        with without_a_compiler():
            for name in _MODULES.split():
                with contextlib.suppress(ModuleNotFoundError):  # a job that needs one says so itself
                    importlib.import_module(name)


class Forks:
    def __init__(self, seconds: float, train: Callable[[], None]) -> None:
        """`seconds` is the limit on each call and run. `train` is the command, which reads `sys.argv`."""
        self._seconds, self._train = seconds, train
        self._inherited = _own_children()
        """Those that a shell had started before it became this process."""
        if sys.platform == "linux":  # what a killed rank had started then becomes this process's to end
            ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)

    def call[T](self, logs: Path, function: Callable[[], T]) -> T:
        """Gives the function's result, or raises its `UserError`."""
        answer = logs / "answer.pickle"
        status = self._run(functools.partial(_answer, function, answer), 1, logs, lambda line: None)
        if status:
            cause = last_error((logs / "0.txt").read_text(errors="replace")) or f"status {status}"
            raise RunFailed(f"{cause} (see {logs / '0.txt'})")
        result = pickle.loads(answer.read_bytes())
        if isinstance(result, UserError | Outage | RunFailed):
            raise result
        return result

    def train(
        self,
        words: list[str],
        ranks: int,
        logs: Path,
        before: Callable[[], None] = lambda: None,
        show: Callable[[str], None] = lambda line: None,
    ) -> int:
        """Each rank calls `before`, and leaves its output as `RANK.txt` in `logs`. `show` gets the first's lines."""

        def train() -> None:
            sys.argv = ["megatron-rl", *words]
            before()
            self._train()

        return self._run(train, ranks, logs, show)

    def _run(self, work: Callable[[], None], ranks: int, logs: Path, show: Callable[[str], None]) -> int:
        """The status is that of the first to fail."""
        fork, children = multiprocessing.get_context("fork"), list[BaseProcess]()
        status, deadline = 0, time.monotonic() + self._seconds
        logs.mkdir(parents=True)
        with (logs / "0.txt").open("a+", errors="replace") as first:
            try:
                for rank, env in enumerate(environments(ranks)):
                    arguments = work, env, logs / f"{rank}.txt", os.getpid(), self._seconds
                    children.append(fork.Process(target=_child, args=arguments))
                    with warnings.catch_warnings(action="ignore"):  # libraries' idle threads, which expect a fork
                        children[-1].start()
                pending, is_over = "", False
                while not is_over:
                    time.sleep(_POLL_SECONDS)
                    statuses = [child.exitcode for child in children]
                    if not status and (status := min(filter(None, statuses), default=0)):
                        # The others learn of an error and say it too, but would wait for a rank that was killed.
                        deadline = time.monotonic() + (_SECONDS_AFTER_A_FAILURE if status > 0 else 0)
                    is_over = None not in statuses or time.monotonic() >= deadline
                    *lines, pending = (pending + first.read()).split("\n")
                    for line in lines:
                        show(line)
            finally:
                _end(children, self._inherited)
        if None in statuses and not status:
            killed(logs / "0.txt", f"it took more than the {self._seconds:g} s of --run-seconds")
            return 1
        return status


def _child(work: Callable[[], None], env: dict[str, str], log: Path, parent: int, seconds: float) -> None:
    os.setsid()  # or a terminal's Ctrl-C would have it save
    for descriptor in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    os.environ.update(env, TOKENIZERS_PARALLELISM="false")
    start_rank(parent)
    faulthandler.dump_traceback_later(max(seconds - 2, 0.1), file=2)
    work()


def _answer(function: Callable[[], object], path: Path) -> None:
    try:
        result = function()
    except (UserError, Outage, RunFailed) as error:
        result = error
    except OSError as error:
        result = UserError(str(error))
    path.write_bytes(pickle.dumps(result))
    sys.stdout.flush()
    os._exit(0)  # a user's code may have left a thread running


def _end(children: list[BaseProcess], spared: set[int]) -> None:
    """Kills them, and whatever they have started."""
    for child in children:
        if child.pid is not None:
            child.kill()
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)
            child.join()
    while orphans := _own_children() - spared:
        for orphan in orphans:
            os.kill(orphan, signal.SIGKILL)
            os.waitpid(orphan, 0)


def _own_children() -> set[int]:
    found = set()
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):
            if int(path.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.add(int(path.parent.name))
    return found
