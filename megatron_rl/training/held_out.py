"""Held-out measures that take a pass of the policy: the loss on conversations, and the KL to a teacher."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from megatron_rl.metrics.rollouts import by_key
from megatron_rl.models.divergence import DivergenceHead
from megatron_rl.rollout import Group
from megatron_rl.rollouts.policy import Policy
from megatron_rl.runtime.passes import compute_outputs
from megatron_rl.training.batches import Batch, Batching, make_batches, return_to_groups
from megatron_rl.training.teachers import Teacher

_ROLLOUTS_AT_ONCE = 256  # for each replica: their bins are all on the device


class TokenMean(NamedTuple):
    value: float
    rollouts: int


def conversation_loss(groups: list[Group], policy: Policy, batching: Batching) -> dict[str, TokenMean]:
    """−ℓ at temperature 1, by environment. Every rank calls this."""
    head, results = policy.head.plain(), dict[tuple[int, int], np.ndarray]()
    for batch in _batches(groups, policy, batching):
        outputs = [-logprobs for logprobs in compute_outputs(policy.chunks, batch.bins, head)]
        results |= return_to_groups([batch], [outputs], policy.ranks)
    return _token_means(groups, results, policy)


def teacher_kl(
    groups: list[Group], teachers: list[Teacher], policy: Policy, batching: Batching
) -> dict[str, TokenMean]:
    """KL(policy ‖ teacher) after each sampled prefix, by environment: exact, unless the teacher is on a server."""
    results: dict[tuple[int, int], np.ndarray] = {}
    for teacher in teachers:
        head = DivergenceHead.like(policy.head) if teacher.has_states else policy.head.without_entropy()
        own = [group for group in groups if teacher.serves(group.rollouts[0])]
        for batch in _batches(own, policy, batching):
            teacher.read([batch], head)
            pairs = zip(batch.bins, compute_outputs(policy.chunks, batch.bins, head), strict=False)
            gaps = [out[-1] if bin.teacher_logprobs is None else out - bin.teacher_logprobs for bin, out in pairs]
            results |= return_to_groups([batch], [gaps], policy.ranks)
    return _token_means(groups, results, policy)


def _batches(groups: list[Group], policy: Policy, batching: Batching) -> Iterable[Batch]:
    indices, size = (
        sorted(policy.ranks.concatenate([g.index for g in groups])),
        _ROLLOUTS_AT_ONCE * policy.ranks.replicas,
    )
    for start in range(0, len(indices), size):
        wanted = set(indices[start : start + size])
        (batch,) = make_batches([g for g in groups if g.index in wanted], batching, policy.ranks, lambda count: [0])
        if batch.computed_loss_tokens:
            yield batch


def _token_means(
    groups: list[Group], results: dict[tuple[int, int], np.ndarray], policy: Policy
) -> dict[str, TokenMean]:
    env_ids = {group.index: group.rollouts[0].env_id for group in groups}
    mine = [(env_ids[index], (float(own.sum(dtype=np.float64)), len(own))) for (index, _), own in results.items()]
    return {
        env_id: TokenMean(math.fsum(total for total, _ in parts) / sum(count for _, count in parts), len(parts))
        for env_id, parts in sorted(by_key(policy.ranks.concatenate(mine)).items())
    }
