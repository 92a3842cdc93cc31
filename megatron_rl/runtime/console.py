"""What a person watching the run sees."""

import contextlib
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from statistics import fmean
from typing import Any, TextIO

from tqdm import tqdm

_STEP_FIELDS = (
    ("reward", "rl/reward_mean", ".3f"),
    ("unscored", "rl/unscored_share", ".0%"),
    ("length", "rl/length_mean", ".1f"),
    ("cut off", "rl/cut_off_share", ".0%"),
    ("loss", "lm loss", "+.4f"),
    ("sft loss", "sft/loss", ".4f"),
    ("kl", "distill/kl", ".4f"),
    ("value loss", "value_model/loss", ".4f"),
    ("kept", "rl/kept_share", ".0%"),
    ("rm loss", "reward_model/loss", ".3f"),
    ("rm loss", "reward_model/dpo_loss", ".3f"),
    ("explained", "value_model/explained_variance", ".2f"),
    ("grad", "grad_norm", ".3g"),
    ("lr", "lr", ".2e"),
)
_NOT_WORTH_SHOWING = (("rl/kept_share", 1), ("rl/unscored_share", 0))
_LOG_FILE_PROGRESS_SECONDS = 30
_RECENT_STEPS = 20


def one_line(text: object) -> str:
    """Users' and models' text can neither start a new line nor command the terminal."""
    joined = " ".join(line.strip() for line in str(text).splitlines())
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in joined)


class _TimeLeft:
    """A rollout batch's first step generates, and its others do not. So each kind has a mean of its own."""

    def __init__(self) -> None:
        self._first, self._later = deque[float](maxlen=_RECENT_STEPS), deque[float](maxlen=_RECENT_STEPS)
        self._steps, self._generated_at = 0, 0
        self._training = 0.0
        """The last step's seconds without generating, which stand in until a later step has been timed."""
        self._warm_up: deque[float] | None = None
        """Where the very first step is, which also compiles and allocates, until another of its kind replaces it."""
        self._between, self._ended = 0.0, 0.0
        """All the seconds between steps, as for evaluating and saving; and when the last step ended."""

    def add(self, iteration: int, seconds: float, generating: float | None) -> None:
        now, is_first = time.monotonic(), generating != 0
        kind = self._first if is_first else self._later
        if kind is self._warm_up:
            kind.clear()
            self._warm_up = None
        if self._steps:
            self._between += max(0.0, now - self._ended - seconds)
        else:
            self._warm_up = kind
        kind.append(seconds)
        self._steps, self._ended, self._training = self._steps + 1, now, seconds - (generating or 0)
        if is_first:
            self._generated_at = iteration

    def seconds(self, iteration: int, iterations: int, steps_per_rollout_batch: int) -> float | None:
        """None after the last step, and while a run that continued inside a rollout batch has not yet generated."""
        if iteration >= iterations or not self._first:
            return None
        left = iterations - iteration
        firsts = min(left, (iterations - self._generated_at) // steps_per_rollout_batch)
        between = self._between / max(1, self._steps - 1)
        return firsts * fmean(self._first) + (left - firsts) * fmean(self._later or [self._training]) + left * between


def _duration(seconds: float) -> str:
    if round(seconds) < 100:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes:02} min" if hours else f"{minutes} min"


class Console:
    """Holds the real output streams, while Megatron's printing goes to the log."""

    def __init__(self, out: TextIO, err: TextIO, speaks: bool, with_sources: Callable[[str], str] = str) -> None:
        """`with_sources` adds to a warning which config file sets the flags that it names."""
        self._out, self._err, self._speaks, self._with_sources = out, err, speaks, with_sources
        self._time_left = _TimeLeft()

    def say(self, line: str) -> None:
        if self._speaks:
            print(one_line(line), file=self._out, flush=True)

    def warn(self, line: str) -> None:
        if self._speaks:
            self.warn_from_any_rank(line)

    def warn_from_any_rank(self, line: str) -> None:
        print(f"warning: {one_line(self._with_sources(line))}", file=self._err, flush=True)

    def acknowledge_ctrl_c(self) -> None:
        """Past the stream's buffer, since a signal's handler may run in the middle of a `print`."""
        if self._speaks:
            with contextlib.suppress(OSError):
                os.write(self._out.fileno(), b"\nsaving, then stopping; Ctrl-C again leaves at once, without saving\n")

    def step(
        self, iteration: int, iterations: int, metrics: dict[str, float], steps_per_rollout_batch: int = 1
    ) -> None:
        shown = {key: value for key, value in metrics.items() if (key, value) not in _NOT_WORTH_SHOWING}
        if "time/generate" not in metrics:  # conversations are never cut off, and theirs is the only loss
            shown = {key: value for key, value in shown.items() if key not in ("rl/cut_off_share", "lm loss")}
        fields = [f"{label} {shown[key]:{form}}" for label, key, form in _STEP_FIELDS if key in shown]
        seconds, generating = metrics["time/step"], metrics.get("time/generate")
        fields.append(f"{seconds:.1f} s" if generating is None else f"{seconds:.1f} s ({generating:.1f} generating)")
        self._time_left.add(iteration, seconds, generating)
        if (left := self._time_left.seconds(iteration, iterations, steps_per_rollout_batch)) is not None:
            fields.append(f"{_duration(left)} left")
        self.say("  ".join([f"step {iteration:{len(str(iterations))}}/{iterations}", *fields]))

    @contextlib.contextmanager
    def progress(self, label: str) -> Iterator[Callable[[int, int], None]]:
        """A bar on a terminal; in a log file, a plain line now and then."""
        terminal = self._err.isatty()
        with tqdm(
            desc=label,
            file=self._err if terminal else _Lines(self._err),
            bar_format="{desc} {percentage:3.0f}% |{bar:30}| {elapsed} elapsed, ETA {remaining}",
            total=1,
            leave=False,
            disable=not self._speaks,
            ascii=not terminal,
            miniters=0,
            delay=0 if terminal else _LOG_FILE_PROGRESS_SECONDS,
            mininterval=0.2 if terminal else _LOG_FILE_PROGRESS_SECONDS,
        ) as bar:

            def update(done: int, total: int) -> None:
                bar.total = total
                bar.update(done - bar.n)

            yield update

    @contextlib.contextmanager
    def showing_prints(self) -> Iterator[None]:
        """Users' own code prints to the console, not the log."""
        with contextlib.redirect_stdout(self._out), contextlib.redirect_stderr(self._err):
            yield

    @contextlib.contextmanager
    def showing_prints_of(self, *threads: str) -> Iterator[None]:
        """The same for code on the threads with these names, while Megatron goes on printing to the log."""
        out: Any = _ByThread(threads, self._out, sys.stdout)
        err: Any = _ByThread(threads, self._err, sys.stderr)
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            yield


class _ByThread:
    def __init__(self, threads: tuple[str, ...], theirs: TextIO, others: TextIO) -> None:
        self._threads, self._theirs, self._others = threads, theirs, others

    def __getattr__(self, name: str) -> Any:
        return getattr(self._theirs if threading.current_thread().name in self._threads else self._others, name)


class _Lines:
    """Turns each redrawing of the bar into a line."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=self._stream, flush=True)
