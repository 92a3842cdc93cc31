"""What a run writes as it goes: metrics.jsonl, TensorBoard and W&B."""

import json
import math
import os
import shutil
import struct
import tempfile
import time
from collections.abc import Container
from pathlib import Path

from google.protobuf.message import DecodeError
from megatron.training import get_tensorboard_writer, get_wandb_writer
from tensorboard.compat.proto.event_pb2 import Event

from megatron_rl.runtime.ranks import Ranks
from megatron_rl.storage.checkpoints import iteration_name, step_of
from megatron_rl.storage.files import write_atomically

_HEADER, _CHECKSUM_BYTES = struct.Struct("<Q4x"), 4  # around each event in a TensorBoard file


class Record:
    """Every rank calls every method. Rank 0 writes the metrics; Megatron puts its writers on the last rank."""

    def __init__(self, folder: Path, ranks: Ranks, start: int) -> None:
        self._folder, self._path, self._ranks = folder, folder / "metrics.jsonl", ranks
        self.superseded: Path | None = None
        lines = self._continue_from(start) if ranks.rank == 0 else []
        self._last: dict[str, float | None] = json.loads(lines[-1]) if lines else {}
        self._last_start = sum(len(line.encode()) for line in lines[:-1])

    def has_evaluation(self, iteration: int) -> bool:
        found = self._last.get("iteration") == iteration and any(name.startswith("eval/") for name in self._last)
        return self._ranks.gather(found)[0]

    def metrics(self, iteration: int, metrics: dict[str, float], logged_by_megatron: Container[str] = ()) -> None:
        if self._ranks.rank == 0:
            self._write_line(iteration, metrics)
        own = {name: value for name, value in metrics.items() if name not in logged_by_megatron}
        if tensorboard := get_tensorboard_writer():
            for name, value in own.items():
                tensorboard.add_scalar(name, value, iteration)
            tensorboard.flush()
        if wandb := get_wandb_writer():
            wandb.log(own, iteration)

    def _write_line(self, iteration: int, metrics: dict[str, float]) -> None:
        """One object an iteration. A step's line is written at once, and written again if evaluation follows."""
        if self._last.get("iteration") != iteration:
            self._last, self._last_start = {"iteration": iteration}, self._path.stat().st_size
        # JSON has no NaN or infinity.
        self._last |= {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        with self._path.open("r+b") as file:
            file.seek(self._last_start)
            before, line = file.read(), json.dumps(self._last).encode() + b"\n"
            file.write(line[len(before) :])  # the longer line's end first: a full disk leaves the old one whole
            file.flush()
            file.seek(self._last_start)
            file.write(line)
            file.truncate()
            os.fsync(file.fileno())  # before any checkpoint that counts on it

    def _continue_from(self, start: int) -> list[str]:
        """Move what an earlier attempt wrote after iteration `start` into `superseded/`. Returns the lines left."""
        lines = self._path.read_text(errors="replace").splitlines(keepends=True) if self._path.exists() else []
        kept = [line for line in lines if start > 0 and iteration_of(line) <= start]
        rollouts = [file for name in ("rollouts", "eval") for file in (self._folder / name).glob("iter_*.jsonl")]
        stale = [file for file in rollouts if file.stem > iteration_name(start)]
        exports = [*self._folder.glob("hf/iter_*"), *self._folder.glob("hf_*_model/iter_*")]
        stale += [export for export in exports if export.name > iteration_name(start)]
        if stale or kept != lines:
            (self._folder / "superseded").mkdir(exist_ok=True)
            self.superseded = Path(tempfile.mkdtemp("", time.strftime("%Y%m%d-%H%M%S-"), self._folder / "superseded"))
            self.superseded.chmod(self._folder.stat().st_mode)
            if lines:  # a copy, so that a kill at this point takes no history with it
                shutil.copy(self._path, self.superseded)
            for file in stale:
                os.renames(file, self.superseded / file.relative_to(self._folder))
            # Not in a --tensorboard-dir elsewhere, which other runs may share.
            for events in (self._folder / "tensorboard").glob("events.out.tfevents.*"):
                if (offset := _offset_of_step(events, start + 1 if start else 0)) is not None:
                    shutil.copy(events, self.superseded)
                    os.truncate(events, offset)
        write_atomically(self._path, kept)
        return kept


def _offset_of_step(path: Path, step: int) -> int | None:
    """Where the scalars from this step on begin in a TensorBoard file. None if none precede its end, or any damage.

    TensorBoard's own `purge_step` would also hide Megatron's curves over samples, whose "steps" are all larger.
    """
    offset, size = 0, path.stat().st_size
    with path.open("rb") as file:
        while offset + _HEADER.size <= size:
            (length,) = _HEADER.unpack(file.read(_HEADER.size))
            if (end := offset + _HEADER.size + length + _CHECKSUM_BYTES) > size:
                break
            try:
                event = Event.FromString(file.read(length))
            except DecodeError:
                break
            scalars = (value.tag for value in event.summary.value if value.HasField("simple_value"))
            if event.step >= step and any(not tag.endswith(" vs samples") for tag in scalars):
                return offset
            offset = file.seek(end)
    return None


def keep_last(output_dir: Path, folder: str, count: int | None) -> None:
    """Delete the older rollout files or exports, and the superseded ones from their time. For one rank to call."""
    if count is None:
        return
    kept = sorted(filter(None, map(step_of, (output_dir / folder).glob("iter_*"))))[-count:]
    for path in [*output_dir.glob(f"{folder}/iter_*"), *output_dir.glob(f"superseded/*/{folder}/iter_*")]:
        if kept and (step := step_of(path)) is not None and step < kept[0] and not path.is_symlink():
            remove = shutil.rmtree if path.is_dir() else os.unlink
            remove(path)


def iteration_of(line: str) -> float:
    """Infinite for a line that a kill cut short."""
    try:
        return json.loads(line)["iteration"] if line.endswith("\n") else math.inf
    except (ValueError, KeyError, TypeError):
        return math.inf
