"""Where a step's time goes: Megatron's timers, and with `--rl-profile` a JSON Lines and a CSV file."""

import contextlib
import json
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

import torch
from megatron.training import get_timers

from megatron_rl.metrics.record import iteration_of
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.storage.files import write_atomically

TIMERS = ("rl/generate", "rl/pack", "rl/logprobs")
"""Those that Megatron's log shows."""
_CSV_HEADER = "iteration,phase,min_s,mean_s,max_s,slowest_rank\n"


class Profile:
    def __init__(self, folder: Path | None, ranks: Ranks, start: int) -> None:
        self._folder, self._ranks = folder, ranks
        self._seconds: dict[str, float] = defaultdict(float)
        self._mark = 0.0
        if folder is not None and ranks.rank == 0:
            path = folder / "profile.jsonl"
            lines = path.read_text(errors="replace").splitlines(keepends=True) if path.exists() else []
            lines = [line for line in lines if iteration_of(line) <= start]
            write_atomically(path, lines)
            write_atomically(folder / "profile.csv", [_CSV_HEADER, *map(_as_csv, lines)])

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        timer = get_timers()(f"rl/{name}", log_level=1)
        timer.start()
        self.lap(None)
        yield
        self.lap(name)
        timer.stop()

    def lap(self, name: str | None) -> None:
        """The time since the last lap was spent on `name`."""
        if self._folder is not None:
            torch.cuda.synchronize()
            before, self._mark = self._mark, time.perf_counter()
            if name is not None:
                self._seconds[name] += self._mark - before

    def write(self, iteration: int) -> None:
        """Everything since the last call, so an evaluation counts towards the step after it."""
        if self._folder is None:
            return
        everyone = self._ranks.gather(dict(self._seconds))
        self._seconds.clear()
        if self._ranks.rank == 0:
            seconds = {name: [round(own.get(name, 0.0), 6) for own in everyone] for name in everyone[0]}
            line = json.dumps({"iteration": iteration, "seconds": seconds}) + "\n"
            for name, text in (("profile.jsonl", line), ("profile.csv", _as_csv(line))):
                with (self._folder / name).open("a") as file:
                    file.write(text)


def _as_csv(line: str) -> str:
    record = json.loads(line)
    return "".join(
        f"{record['iteration']},{name},{min(own):.6f},{fmean(own):.6f},{max(own):.6f},{own.index(max(own))}\n"
        for name, own in record["seconds"].items()
    )
