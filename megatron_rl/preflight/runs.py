"""Running `megatron-rl train`, once for each set of flags, and reading what it wrote."""

import shlex
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from megatron_rl.jsonl import JsonObject, read_jsonl
from megatron_rl.preflight.launching import RunFailed, last_error
from megatron_rl.storage.checkpoints import iteration_name

type Launcher = Callable[[list[str], Path], int]
"""Runs `megatron-rl` with these words, leaves each rank's output as `RANK.txt` in that folder, and gives the status."""


@dataclass(frozen=True)
class Run:
    folder: Path
    status: int

    def check(self) -> None:
        if self.status:
            ending = f"the run in {self.folder} ended with status {self.status}"
            raise RunFailed(": ".join(filter(None, [ending, last_error(self.output)])))

    @property
    def output(self) -> str:
        return "".join(path.read_text(errors="replace") for path in sorted((self.folder / "output").glob("*.txt")))

    def metric(self, name: str) -> list[float]:
        """Its value at each step. Every step must have it, and a number that was not finite is NaN."""
        steps = [line for _, line in read_jsonl(self.folder / "metrics.jsonl") if line["iteration"] > 0]
        if not steps or not all(name in line for line in steps):
            raise RunFailed(f"the run in {self.folder} did not report {name} at every step")
        return [float("nan") if line[name] is None else line[name] for line in steps]

    def rollouts(self, step: int) -> list[JsonObject]:
        return [line for _, line in read_jsonl(self.folder / "rollouts" / f"{iteration_name(step)}.jsonl")]

    def export(self, step: int) -> Path:
        return self.folder / "hf" / iteration_name(step)


class Runs:
    def __init__(self, folder: Path, launch: Launcher) -> None:
        self.folder, self._launch = folder, launch
        self._ended: dict[tuple[str, ...], Run] = {}

    def train(self, name: str, *flags: str | Path | list[str]) -> Run:
        run = self.attempt(name, *flags)
        run.check()
        return run

    def attempt(self, name: str, *flags: str | Path | list[str]) -> Run:
        """A string holds any number of words. Flags that were run before are not run again."""
        parts = (
            part.split() if isinstance(part, str) else part if isinstance(part, list) else [part] for part in flags
        )
        words = tuple(str(word) for part in parts for word in part)
        if words not in self._ended:
            folder = self.folder / f"{len(self._ended) + 1}-{name}"
            (folder / "output").mkdir(parents=True)
            command = ["train", *words, "--rl-output-dir", str(folder)]
            (folder / "output" / "command").write_text(f"megatron-rl {shlex.join(command)}\n")
            if torch.cuda.is_initialized():  # the reference shares rank 0's GPU
                torch.cuda.empty_cache()
            self._ended[words] = Run(folder, self._launch(command, folder / "output"))
            if "--no-save-optim" in words:  # then nothing will continue from it
                shutil.rmtree(folder / "checkpoints", ignore_errors=True)
        return self._ended[words]

    def remove_weights(self) -> None:
        """They take gigabytes. The logs, metrics and rollouts stay, and so does the model, to run a command again."""
        for run in self._ended.values():
            for name in ("hf", "checkpoints"):
                shutil.rmtree(run.folder / name, ignore_errors=True)
