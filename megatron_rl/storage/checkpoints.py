"""A folder of Megatron checkpoints, in which one rename decides whether each of them exists.

Before Megatron writes `iter_N`, the run's own state goes to `.iter_N.partial`. That moves into `iter_N` last. So while
it lies outside, `iter_N` is incomplete, whatever Megatron's trackers say: they move earlier, and not atomically.
"""

import hashlib
import os
import re
import shutil
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from megatron_rl.errors import UserError
from megatron_rl.storage.files import partial_path, publish, reading, sync, write_atomically, write_json

STATE = "megatron_rl"
"""The folder inside each `iter_N` that holds the run's own state."""
EXPORT_FILES = "export"
"""Inside `STATE`: the tokenizer and generation config as the run used them, if they are not the starting model's."""
REWARD_MODEL = "reward_model"
"""A folder beside the `iter_N`, laid out like the policy's."""
AUXILIARY = "auxiliary"
"""Holds a folder like `REWARD_MODEL` for each of an algorithm's other trained models."""
RUN_FILE = "run.json"
MANIFEST = "manifest.json"
"""Inside `STATE`: the list of a checkpoint's files, with the size and a digest of each."""
DAMAGED = "damaged"
"""A folder beside the `iter_N`, to which damaged ones are moved."""
TRAIN_STATE, RUN_CONFIG = "train_state.pt", "run_config.yaml"
"""Megatron's files inside each `iter_N`."""
_TIMED, _TIMED_KEPT = "timed", 2  # one to spare, should the other be damaged
_TRACKER = "latest_checkpointed_iteration.txt"
_SELF_CHECKING = (".distcp", ".pt")
_SAMPLES, _SAMPLE_BYTES = 4, 2**14


def iteration_name(step: int) -> str:
    return f"iter_{step:07d}"


def auxiliary_folder(root: Path, name: str) -> Path:
    return root / name if name == REWARD_MODEL else root / AUXILIARY / name


def step_of(path: Path) -> int | None:
    """The step in a name such as `iter_0000010.jsonl`. Megatron's `release` has none."""
    found = re.match(r"\.?iter_(\d+)(\.|$)", path.name)
    return int(found[1]) if found else None


@dataclass(frozen=True)
class CheckpointFolder:
    root: Path

    def steps(self) -> list[int]:
        """The steps of the complete checkpoints. Of a checkpoint that Megatron wrote alone, its last file tells."""
        signs, staged = (STATE, TRAIN_STATE, ".metadata", "mp_rank_*"), self._staged_steps()
        whole = (folder for folder in self.root.glob("iter_*") if any(any(folder.glob(sign)) for sign in signs))
        return sorted({step for folder in whole if (step := step_of(folder)) is not None and step not in staged})

    def latest(self) -> Path | None:
        if self._is_ours():
            if steps := self.steps():
                return self.root / iteration_name(steps[-1])
            return self.root / "release" if (self.root / "release").is_dir() else None
        if not (self.root / _TRACKER).is_file():
            return None
        name = (self.root / _TRACKER).read_text(errors="replace").strip()
        if not (name.isdecimal() or name == "release"):
            raise UserError(f"{self.root / _TRACKER} names no iteration; write the number of the last one there")
        return self.root / (iteration_name(int(name)) if name.isdecimal() else name)

    def find(self, step: int | None) -> Path | None:
        """The checkpoint of this step, or else the latest. None if the folder has no checkpoints."""
        if (latest := self.latest()) is None:
            return None
        folder = latest if step is None else self.root / iteration_name(step)
        if not folder.is_dir() or step in self._staged_steps():
            saved = ", ".join(map(iteration_name, self.steps())) or "none"
            raise UserError(f"{self.root} has no {folder.name}; choose a --ckpt-step among {saved}")
        return folder

    def fallbacks(self, folder: Path) -> list[Path]:
        """The checkpoints that this package committed before that one, the latest first."""
        earlier = (self.root / iteration_name(step) for step in reversed(self.steps()) if step < (step_of(folder) or 0))
        return [each for each in earlier if (each / STATE).is_dir()]

    def auxiliary_roots(self) -> list[Path]:
        return [self.root / REWARD_MODEL, *sorted(self.root.glob(f"{AUXILIARY}/*/"))]

    def staging(self, step: int) -> Path:
        return partial_path(self.root / iteration_name(step))

    def mark_as_timed(self, step: int) -> None:
        (self.staging(step) / _TIMED).touch()

    def sync_legacy_files(self, step: int) -> None:
        """Only the node that wrote a file can put it on disk, so every rank calls this."""
        for root in self._roots():
            for path in (root / iteration_name(step)).glob("mp_rank_*/*"):
                sync(path)

    def commit(self, step: int) -> None:
        for root in self._roots():  # torch syncs the tensors' files, and nobody else the rest
            for path in (root / iteration_name(step)).rglob("*"):
                if path.suffix != ".distcp":
                    sync(path)
        for root in self.auxiliary_roots():
            sync(root / iteration_name(step))
        target = self.root / iteration_name(step) / STATE
        shutil.rmtree(target, ignore_errors=True)
        self._write_manifest(step)
        publish(self.staging(step), target)
        sync(self.root)

    def repair(self) -> None:
        """Remove what a killed run left half written or half deleted. Only the holder of the lock may."""
        if not self._is_ours():
            return
        _remove([folder for root in self._roots() for folder in root.glob(".iter_*.deleted")])
        for step in self._staged_steps():  # first, since the trackers need room on a disk that may be full
            for root in self._roots():
                shutil.rmtree(root / iteration_name(step), ignore_errors=True)
        self.point_trackers_at_the_latest()
        for step in self._staged_steps():
            shutil.rmtree(self.staging(step))

    def set_aside(self, folders: list[Path]) -> None:
        """Move damaged checkpoints out of the run's way. Only the holder of the lock may."""
        (self.root / DAMAGED).mkdir(exist_ok=True)
        aside = Path(tempfile.mkdtemp("", time.strftime("%Y%m%d-%H%M%S-"), self.root / DAMAGED))
        aside.chmod(self.root.stat().st_mode)
        for folder in folders:
            for root in reversed(self._roots()):  # the policy last, so that the next start finishes after a kill
                if (root / folder.name).exists():
                    (target := aside / root.relative_to(self.root)).mkdir(parents=True, exist_ok=True)
                    (root / folder.name).rename(target / folder.name)
        self.point_trackers_at_the_latest()

    def point_trackers_at_the_latest(self) -> None:
        latest = self.latest()
        for root in self._roots():
            if latest is None or not (root / latest.name).is_dir():
                name = state = None
            else:
                name = latest.name if (step := step_of(latest)) is None else str(step)
                state = path.read_bytes() if (path := root / latest.name / TRAIN_STATE).is_file() else None
            _set(root / _TRACKER, None if name is None else name.encode())
            _set(root / f"latest_{TRAIN_STATE}", state)

    def prune(self, keep_last: int | None, keep_every: int | None) -> None:
        """Delete only what this package committed, and no link. Terabytes take minutes, so a thread does it."""
        steps, doomed = self.steps(), []
        timed = [step for step in steps if (self.root / iteration_name(step) / STATE / _TIMED).exists()]
        kept = {step for step in steps if step not in timed}
        if keep_last is None:
            kept |= set(timed[-_TIMED_KEPT:])
        else:  # a timed one takes the place of none that was asked for
            kept = set(sorted(kept)[-keep_last:]) | (set(timed[-_TIMED_KEPT:]) & set(steps[-keep_last:]))
        for step in (step for step in steps if step not in kept):
            policy = self.root / iteration_name(step)
            if (policy / STATE).is_dir() and not policy.is_symlink() and not (keep_every and step % keep_every == 0):
                for folder in filter(Path.is_dir, (root / policy.name for root in self._roots())):
                    doomed.append(folder.rename(folder.with_name(f".{folder.name}.deleted")))
        if doomed:
            threading.Thread(target=_remove, args=(doomed,), name="prune", daemon=False).start()

    def _write_manifest(self, step: int) -> None:
        manifest = {}
        for root in self._roots():
            key = "policy" if root == self.root else root.relative_to(self.root).as_posix()
            files = _describe_folder(root / iteration_name(step))
            # The weights load without Megatron's copy of the tokenizer.
            manifest[key] = {name: files[name] for name in files if not name.startswith("tokenizer/")}
        (self.staging(step) / MANIFEST).unlink(missing_ok=True)
        state = _describe_folder(self.staging(step))
        state.pop(_TIMED, None)  # a user may remove it, to keep the checkpoint
        write_json(self.staging(step) / MANIFEST, manifest | {"state": state})

    def _roots(self) -> list[Path]:
        return [self.root, *self.auxiliary_roots()]

    def _staged_steps(self) -> list[int]:
        return [step for folder in self.root.glob(".iter_*.partial") if (step := step_of(folder)) is not None]

    def _is_ours(self) -> bool:
        return bool(self._staged_steps()) or any(self.root.glob(f"iter_*/{STATE}"))


def describe_file(path: Path) -> tuple[int, str]:
    """Tensors carry their own checksums, so of their files a few samples are enough to tell another step's."""
    with reading(path), path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        if path.suffix in _SELF_CHECKING and size > _SAMPLES * _SAMPLE_BYTES:
            digest = hashlib.sha256()
            for sample in range(_SAMPLES):
                file.seek((size - _SAMPLE_BYTES) * sample // (_SAMPLES - 1))
                digest.update(file.read(_SAMPLE_BYTES))
        else:
            digest = hashlib.file_digest(file, "sha256")
    return size, digest.hexdigest()[:16]


def _describe_folder(folder: Path) -> dict[str, tuple[int, str]]:
    """Each file by its path in the folder. Hidden ones but torch's index are a file system's, such as `.nfs0001`."""
    files = (path for path in sorted(folder.rglob("*")) if path.is_file())
    kept = (path for path in files if path.name == ".metadata" or not path.name.startswith("."))
    return {path.relative_to(folder).as_posix(): describe_file(path) for path in kept}


def _set(path: Path, content: bytes | None) -> None:
    if content is None:
        path.unlink(missing_ok=True)
    elif not path.is_file() or path.read_bytes() != content:
        write_atomically(path, content)


def _remove(folders: list[Path]) -> None:
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
