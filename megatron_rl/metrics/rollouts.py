"""A rollout batch's metrics. Each is the same whichever rank holds the rollouts."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from statistics import fmean, pstdev

from megatron_rl.calls import leaves, raw_tokens
from megatron_rl.rollout import Group, Rollout

_ABOUT_REWARDS = ("unscored_share", "correct_share", "constant_group_share")


class GroupSummary:
    """A group without its tokens."""

    def __init__(self, group: Group) -> None:
        rollouts = group.rollouts
        logprobs = list(itertools.chain.from_iterable(map(_logprobs_with_loss, rollouts)))
        self.index = group.index
        self.env_id = rollouts[0].env_id
        self.rewards = [r.reward for r in rollouts if r.reward is not None]
        self.parts = by_key((name, score) for r in rollouts for name, score in r.rewards.items() if score is not None)
        """Each reward function's scores."""
        self.has_rewards = bool(self.rewards) or any(r.rewards for r in rollouts)
        """Whether any reward function was asked, or the episode gave a score."""
        self.lengths = [r.sampled_tokens for r in rollouts]
        """Sampled tokens, without the environment's turns."""
        self.correct = sum(bool(r.correct) for r in rollouts)
        self.kept = sum(r.kept for r in rollouts)
        self.failures = [r.failure for r in rollouts]
        self.turns = sum(map(_turns, rollouts))
        self.agent_counts = dict(total_counts(map(_agent_counts, rollouts)))
        """Empty if each rollout is one call, and calls no tool."""
        self.unique_tokens = sum(len(r.prompt_tokens) + len(r.response_tokens) for r in rollouts)
        self.cut_off = sum(r.finish_reason == "length" for r in rollouts)
        self.surprisal = -math.fsum(logprobs)
        self.tokens_with_logprobs = len(logprobs)
        masks = [r.sampling_mask for r in rollouts if r.sampling_mask]
        self.sets, self.ids_in_sets = sum(int((m.sizes > 0).sum()) for m in masks), sum(len(m.ids) for m in masks)
        self.versions = dict(total_counts(map(_tokens_by_version, rollouts)))
        """Sampled tokens, by the steps that their weights had had."""
        logged = (item for r in rollouts for item in r.logged.items())
        self.logged = by_key((name, float(value)) for name, value in logged if isinstance(value, int | float))
        """The numbers that rewards reported beside their scores."""


def _turns(rollout: Rollout) -> int:
    return len(rollout.call_spans) or sum(turn["role"] == "assistant" for turn in rollout.turns or ()) or 1


def _agent_counts(rollout: Rollout) -> dict[str, int]:
    if not (rollout.turns or rollout.call_spans or rollout.forks):
        return {}
    turns = rollout.turns or []
    return {
        "rollouts": 1,
        "tool_calls": sum(len(calls) for turn in turns if isinstance(calls := turn.get("tool_calls"), list)),
        "tool_errors": sum(bool(turn.get("is_error")) for turn in turns),
        "forks": leaves(rollout) - 1,
        "repeated_tokens": raw_tokens(rollout) - len(rollout.prompt_tokens) - len(rollout.response_tokens),
    }


def _logprobs_with_loss(rollout: Rollout) -> Iterable[float]:
    logprobs = rollout.logprobs or ()
    return logprobs if rollout.loss_mask is None else itertools.compress(logprobs, rollout.loss_mask)


def total_counts[T](counters: Iterable[dict[T, int]]) -> Counter[T]:
    """The sum, without counts of 0. `sum` would copy the total for each one."""
    total = Counter[T]()
    for counter in counters:
        total.update(counter)
    return +total


def _tokens_by_version(rollout: Rollout) -> Counter[int]:
    mask, counts = rollout.loss_mask, Counter[int]()
    for (first, version), (end, _) in itertools.pairwise([*rollout.policy_versions, (len(rollout.response_tokens), 0)]):
        counts[version] += sum(mask[first:end]) if mask else len(rollout.response_tokens[first:end])
    return counts


def rollout_metrics(groups: list[GroupSummary], iteration: int, needs_rewards: bool = True) -> dict[str, float]:
    overall = _outcomes(groups, needs_rewards)
    metrics = {f"rl/{name}": value for name, value in overall.items()}
    for env_id, own in by_key((group.env_id, group) for group in groups).items():
        outcomes = overall if len(own) == len(groups) else _outcomes(own, needs_rewards)
        metrics |= {f"env/{env_id}/{name}": value for name, value in outcomes.items()}
        for name, scores in by_key(part for group in own for part in group.parts.items()).items():
            metrics[f"env/{env_id}/rewards/{name}"] = fmean(itertools.chain.from_iterable(scores))
        for name, values in by_key(part for group in own for part in group.logged.items()).items():
            metrics[f"env/{env_id}/logged/{name}"] = fmean(itertools.chain.from_iterable(values))
    if tokens := sum(group.tokens_with_logprobs for group in groups):
        metrics["rl/entropy"] = math.fsum(group.surprisal for group in groups) / tokens
    if sets := sum(group.sets for group in groups):
        metrics["rl/sampling_set_mean"] = sum(group.ids_in_sets for group in groups) / sets
    versions = total_counts(group.versions for group in groups)
    metrics["rl/staleness_max"] = iteration - min([iteration, *versions])
    stale_steps = sum(max(0, iteration - version) * tokens for version, tokens in versions.items())
    metrics["rl/staleness_mean"] = stale_steps / max(1, versions.total())
    return metrics


def _outcomes(groups: list[GroupSummary], needs_rewards: bool) -> dict[str, float]:
    rewards = [reward for group in groups for reward in group.rewards]
    lengths = [length for group in groups for length in group.lengths]
    outcomes = {
        **({"reward_mean": fmean(rewards), "reward_std": pstdev(rewards)} if rewards else {}),
        "length_min": min(lengths),
        "length_mean": fmean(lengths),
        "length_max": max(lengths),
        "cut_off_share": sum(group.cut_off for group in groups) / len(lengths),
        "unscored_share": 1 - len(rewards) / len(lengths),
        "failed_share": fmean(failure is not None for group in groups for failure in group.failures),
        "correct_share": sum(group.correct for group in groups) / len(lengths),
        "kept_share": sum(group.kept for group in groups) / len(lengths),
        "turns_mean": sum(group.turns for group in groups) / len(lengths),
        "constant_group_share": fmean(len(set(group.rewards)) <= 1 for group in groups),
        **_agent_outcomes(groups, len(lengths)),
    }
    if needs_rewards or any(group.has_rewards for group in groups):
        return outcomes
    return {name: value for name, value in outcomes.items() if name not in _ABOUT_REWARDS}


def _agent_outcomes(groups: list[GroupSummary], rollouts: int) -> dict[str, float]:
    if not (counts := total_counts(group.agent_counts for group in groups)):
        return {}
    unique = sum(group.unique_tokens for group in groups)
    return {
        **{f"{name}_mean": counts[name] / rollouts for name in ("tool_calls", "tool_errors", "forks")},
        "raw_tokens": unique + counts["repeated_tokens"],
        "unique_tokens": unique,
    }


def by_key[T](pairs: Iterable[tuple[str, T]]) -> dict[str, list[T]]:
    grouped = defaultdict(list)
    for key, value in pairs:
        grouped[key].append(value)
    return dict(grouped)
