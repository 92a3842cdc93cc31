"""The run's own folders: where they are, and holding them against a second run."""

import os
import time
from pathlib import Path

from megatron_rl.config.flags import Flags
from megatron_rl.errors import UserError
from megatron_rl.runtime.launch import FirstRank
from megatron_rl.storage.checkpoints import CheckpointFolder
from megatron_rl.storage.lock import FolderLock


def resolve_output_dir(flags: Flags, on_first_rank: FirstRank) -> tuple[Flags, Path]:
    if flags.rl_output_dir or flags.save:
        folder = Path(flags.rl_output_dir or flags.save)
    elif "MEGATRON_RL_STATUS_FILE" in os.environ and "SLURM_JOB_ID" in os.environ:  # the same after a requeue
        folder = Path(f"runs/slurm-{os.environ['SLURM_JOB_ID']}")
    else:
        folder = on_first_rank(lambda: Path(f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"))
    flags = flags.with_defaults(save=str(folder / "checkpoints"), tensorboard_dir=str(folder / "tensorboard"))
    if flags.wandb_project and not flags.wandb_exp_name:
        flags = flags.with_values(wandb_exp_name=folder.resolve().name)
    written = {"--rl-output-dir": folder, "--save": flags.save}
    written |= {
        flags.given[name]: flags[name] for name in {"rl_rollout_bank_dir", "rl_profile_dir"} & flags.given.keys()
    }
    for flag, target in written.items():
        existing = next(path for path in (Path(target), *Path(target).parents) if path.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise UserError(f"cannot write to {target}: {existing} is not a writable folder; change {flag}")
    return flags, folder


class Claim:
    """Rank 0's locks. A folder that does not exist is claimed last, so that a refused run leaves nothing behind."""

    def __init__(self) -> None:
        self._locks: dict[Path, FolderLock] = {}

    def take(self, output_dir: Path, save: Path | None, creates: bool) -> None:
        for folder in filter(None, (output_dir, save)):
            if folder.resolve() not in self._locks and (creates or folder.is_dir()):
                folder.mkdir(parents=True, exist_ok=True)
                self._locks[folder.resolve()] = FolderLock(folder)
        if save is not None and not creates:
            CheckpointFolder(save).repair()

    def release(self) -> None:
        while self._locks:
            self._locks.popitem()[1].release()
