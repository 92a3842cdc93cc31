"""Checking the checkpoints that a run will load, on all ranks at once, and going back to a sound one."""

from pathlib import Path

from megatron_rl.config.flags import Flags
from megatron_rl.errors import UserError
from megatron_rl.runtime.launch import FirstRank
from megatron_rl.storage.checkpoints import CheckpointFolder
from megatron_rl.storage.integrity import find_damage, refusal

_LARGEST_ITEM_IN_A_DRY_RUN = 2**20  # its one process would take many minutes over a large model


def last_sound(flags: Flags, candidates: list[Path], on_first_rank: FirstRank) -> tuple[Path, dict[Path, str]]:
    """The first of these checkpoints that a run can continue from, and the damage in each one before it."""
    damaged: dict[Path, str] = {}
    for folder in candidates:
        if (damage := _inspect(flags, folder, not flags.skip_train, on_first_rank)) is None:
            return folder, damaged
        damaged[folder] = damage
    if len(candidates) == 1:
        raise refusal(candidates[0], damaged[candidates[0]])
    raise UserError(
        f"all {len(candidates)} checkpoints are damaged, the latest in that {damaged[candidates[0]]}; "
        "restore one from a copy, or start again in another --rl-output-dir"
    )


def require_sound_weights(flags: Flags, models: list[tuple[str | None, int | None]], on_first_rank: FirstRank) -> None:
    """Each model is a name and a step. Those that are no Megatron checkpoints are passed over."""
    folders = on_first_rank(lambda: [CheckpointFolder(Path(name)).find(step) for name, step in models if name])
    for folder in dict.fromkeys(filter(None, folders)):
        if (damage := _inspect(flags, folder, False, on_first_rank)) is not None:
            raise refusal(folder, damage)


def _inspect(flags: Flags, folder: Path, whole_run: bool, on_first_rank: FirstRank) -> str | None:
    largest = _LARGEST_ITEM_IN_A_DRY_RUN if flags.rl_dry_run else None
    return on_first_rank.first_finding(lambda rank, ranks: find_damage(folder, whole_run, rank, ranks, largest))
