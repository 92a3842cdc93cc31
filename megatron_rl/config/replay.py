"""A run that trains on recorded rollout files: finding them, their batch sizes, and checking them."""

import functools
from collections import Counter
from pathlib import Path

import numpy as np

from megatron_rl.config.flags import Flags
from megatron_rl.errors import UserError
from megatron_rl.jsonl import JsonObject, read_jsonl
from megatron_rl.rollout import Rollout, SamplingMask
from megatron_rl.rollouts.replay import Replay, RolloutReader, find_files
from megatron_rl.rollouts.routes import FLAG, RouteReader, has_routes
from megatron_rl.runtime.launch import FirstRank
from megatron_rl.storage.state import Position
from megatron_rl.training.settings import Settings

_UNUSED_ROUTES = f"the routes in {{}} and any other file are unused; pass {FLAG} to train with those experts"
_NO_LOGPROBS = "no rollout in {} has logprobs, so --rl-off-policy-mask sees only the drift within its rollout batch"
_UNUSED_SETS = (
    "the sampling_mask in {} and any other file is unused, though its logprobs are within those sets; "
    "pass --rl-keep-sampling-mask"
)
_MISSING_SETS = (
    "tokens in {} have no sampling_mask, so --rl-keep-sampling-mask has no effect on them or on any other such token; "
    "record with that flag too"
)


def recorded_files(flags: Flags, output_dir: Path) -> list[Path]:
    if flags.rl_replay_rollouts is None:
        return []
    files = find_files(Path(flags.rl_replay_rollouts))
    if files[0].parent.resolve() == (output_dir / "rollouts").resolve():
        raise UserError(f"the run would write over the rollouts it replays in {output_dir}; change --rl-output-dir")
    return files


def adopt_recorded_sizes(flags: Flags, path: Path) -> Flags:
    """Without the size flags, a replay takes its sizes from the first file."""
    records = [(repr(line.get("group")), line.get("kept")) for _, line in read_jsonl(path)]
    if not (sizes := Counter(group for group, _ in records)):
        raise UserError(f"{path} has no rollouts; write one JSON object a line")
    factor = flags.rl_oversample_factor or 1
    if filters := factor > 1 or flags.rl_filter_groups in ("reward", "accuracy"):
        # The number of groups to keep: what the recording run kept, if it filtered too.
        kept = {group for group, was_kept in records if was_kept}
        prompts = len(kept) if 0 < len(kept) < len(sizes) else max(1, round(len(sizes) / factor))
        flags = flags.with_defaults(grpo_prompts_per_step=prompts, grpo_group_size=max(sizes.values()))
    else:
        prompts = len(sizes) if len(set(sizes.values())) == 1 else 1
        flags = flags.with_defaults(grpo_prompts_per_step=prompts, grpo_group_size=sizes.total() // prompts)
    if not filters and flags.grpo_prompts_per_step * flags.grpo_group_size != sizes.total():
        flags.warn(
            f"{path} has {sizes.total()} rollouts, not --grpo-prompts-per-step × --grpo-group-size; all are used"
        )
    return flags


def replay_of(
    flags: Flags, files: list[Path], settings: Settings, position: Position, done: int, on_first_rank: FirstRank
) -> Replay:
    schedule = settings.schedule
    first, began_at = position.collection, done if position.began_at is None else position.began_at
    needed = first + -(-(schedule.iterations - began_at) // schedule.steps_per_rollout_batch)
    if len(files) < needed:
        raise UserError(
            f"the {len(files)} rollout files in {flags.rl_replay_rollouts} last for "
            f"{began_at + (len(files) - first) * schedule.steps_per_rollout_batch} steps; "
            "lower --train-iters, or raise --grpo-iterations"
        )
    route_shape = settings.batching.route_shape
    routes = RouteReader(*route_shape, flags.num_experts) if route_shape else None
    reader = RolloutReader(
        flags.vocab_size, flags.inference_max_seq_length, settings.batching.vision, routes, flags.rl_keep_sampling_mask
    )

    @functools.cache
    def check_share(rank: int, ranks: int) -> dict[str, str]:
        """Returns the first of this rank's files for each warning."""
        found: dict[str, str] = {}
        for path in files[first + rank : needed : ranks]:
            found = dict.fromkeys(_check_file(flags, reader, path), str(path)) | found
        return found

    def first_file(warning: str, rank: int, ranks: int) -> str | None:
        return check_share(rank, ranks).get(warning)

    for warning in (_UNUSED_ROUTES, _UNUSED_SETS, _MISSING_SETS, _NO_LOGPROBS):
        if path := on_first_rank.first_finding(functools.partial(first_file, warning)):
            flags.warn(warning.format(path))
    return Replay(files, reader)


def _check_file(flags: Flags, reader: RolloutReader, path: Path) -> set[str]:
    """Returns its warnings."""
    lines = [
        (bool(r.logprobs) if r.loss_tokens else None, _warnings(reader, r, line)) for _, r, line in reader.lines(path)
    ]
    if not lines:
        raise UserError(f"{path} has no rollouts; write one JSON object a line")
    has_logprobs, warnings = zip(*lines, strict=True)
    if flags.rl_ratio_against == "generator" and False in has_logprobs:
        raise UserError(f"--rl-ratio-against generator needs logprobs, which a rollout in {path} lacks; add them")
    has_none = False in has_logprobs and not any(has_logprobs)
    if flags.rl_correction and has_none:
        raise UserError(f"--rl-correction needs logprobs, which no rollout in {path} has; add them")
    return set().union(*warnings, [_NO_LOGPROBS] if has_none and flags.rl_off_policy_mask is not None else [])


def _warnings(reader: RolloutReader, rollout: Rollout, line: JsonObject) -> set[str]:
    found = {_UNUSED_ROUTES} if reader.routes is None and has_routes(line) else set()
    if reader.keeps_sampling_mask:
        sets = rollout.sampling_mask or SamplingMask.absent(len(rollout.response_tokens))
        if np.any((sets.sizes == 0) & np.array(rollout.loss_mask or True, bool)):
            found.add(_MISSING_SETS)
    elif any(each.get("sampling_mask") for each in (line, *(line.get("calls") or ()))):
        found.add(_UNUSED_SETS)
    return found
