"""What a person watching the run sees."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import TextIO

from tqdm import tqdm

_STEP_FIELDS = (
    ("reward", "rl/reward_mean", ".3f"),
    ("unscored", "rl/unscored_share", ".0%"),
    ("length", "rl/length_mean", ".1f"),
    ("cut off", "rl/cut_off_share", ".0%"),
    ("loss", "lm loss", "+.4f"),
    ("kept", "rl/kept_share", ".0%"),
    ("rm loss", "reward_model/loss", ".3f"),
    ("rm loss", "reward_model/dpo_loss", ".3f"),
    ("grad", "grad_norm", ".3g"),
    ("lr", "lr", ".2e"),
)
_NOT_WORTH_SHOWING = (("rl/kept_share", 1), ("rl/unscored_share", 0))
_LOG_FILE_PROGRESS_SECONDS = 30


def one_line(text: object) -> str:
    """Users' and models' text can neither start a new line nor command the terminal."""
    joined = " ".join(line.strip() for line in str(text).splitlines())
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in joined)


class Console:
    """Holds the real output streams, while Megatron's printing goes to the log."""

    def __init__(self, out: TextIO, err: TextIO, speaks: bool, with_sources: Callable[[str], str] = str) -> None:
        """`with_sources` adds to a warning which config file sets the flags that it names."""
        self._out, self._err, self._speaks, self._with_sources = out, err, speaks, with_sources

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

    def step(self, iteration: int, iterations: int, metrics: dict[str, float]) -> None:
        shown = {key: value for key, value in metrics.items() if (key, value) not in _NOT_WORTH_SHOWING}
        fields = [f"{label} {shown[key]:{form}}" for label, key, form in _STEP_FIELDS if key in shown]
        seconds = f"{metrics['time/step']:.1f} s ({metrics['time/generate']:.1f} generating)"
        self.say("  ".join([f"step {iteration:{len(str(iterations))}}/{iterations}", *fields, seconds]))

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


class _Lines:
    """Turns each redrawing of the bar into a line."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=self._stream, flush=True)
