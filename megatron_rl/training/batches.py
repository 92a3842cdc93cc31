"""A collection's groups, held by many ranks, to each optimizer step's bins on this one."""

from collections import defaultdict
from dataclasses import dataclass

from megatron_rl.algorithms.protocol import Algorithm
from megatron_rl.device.machine import current_device
from megatron_rl.packing.bins import Bin, build_bin
from megatron_rl.packing.plan import Shape
from megatron_rl.rollout import Group, Rollout
from megatron_rl.training.ranks import Ranks
from megatron_rl.training.settings import Settings


@dataclass(frozen=True)
class Batch:
    """One optimizer step. The counts are over all ranks."""

    bins: list[Bin]
    rollouts: int
    loss_tokens: int
    """The loss's denominator, which includes responses that add nothing and were left out of the bins."""
    computed_loss_tokens: int
    segment_lengths: list[int]
    """Of every prompt and response that goes through the model."""


def make_batches(groups: list[Group], settings: Settings, ranks: Ranks) -> list[Batch]:
    """Every rank makes the same plan from lengths alone, and then receives only the tokens it trains on."""
    mine = [shape for group in groups for shape in _shapes(group, settings.algorithm)]
    shapes = sorted((s for part in ranks.gather(mine) for s in part), key=lambda s: (s.group, s.member))
    count = settings.schedule.batches
    steps = [shapes[len(shapes) * step // count : len(shapes) * (step + 1) // count] for step in range(count)]
    computed = [[shape for shape in step if shape.has_gradient] for step in steps]
    plans = [settings.packer.plan(step) for step in computed]

    held = {group.index: group.rollouts for group in groups}
    outgoing: dict[int, list[tuple[Shape, Rollout]]] = defaultdict(list)
    for plan in plans:
        for replica, bins in enumerate(plan):
            for shape in (shape for bin in bins for tree in bin.trees for shape in tree.shapes):
                if shape.group in held:
                    outgoing[replica].append((shape, _for_training(held[shape.group][shape.member])))
    rollouts = dict(ranks.exchange([outgoing[replica] for replica in range(ranks.replicas)]))

    batches = []
    for step, kept, plan in zip(steps, computed, plans, strict=True):
        layouts = [[[rollouts[shape] for shape in tree.shapes] for tree in bin.trees] for bin in plan[ranks.replica]]
        prompts = [tree.shapes[0].prompt_length for bins in plan for bin in bins for tree in bin.trees]
        batches.append(
            Batch(
                bins=[build_bin(trees, ranks.sharding, settings.route_shape).to(current_device()) for trees in layouts],
                rollouts=len(step),
                loss_tokens=sum(shape.loss_tokens for shape in step),
                computed_loss_tokens=sum(shape.loss_tokens for shape in kept),
                segment_lengths=prompts + [shape.branch_length for shape in kept],
            )
        )
    return batches


def _shapes(group: Group, algorithm: Algorithm) -> list[Shape]:
    prompts = [rollout.prompt_tokens for rollout in group.rollouts]
    return [
        Shape(
            group=group.index,
            member=member,
            prompt=prompts.index(rollout.prompt_tokens),
            prompt_length=len(rollout.prompt_tokens),
            response_length=len(rollout.response_tokens),
            loss_tokens=rollout.loss_tokens,
            has_gradient=rollout.loss_tokens > 0 and algorithm.has_gradient(rollout.advantage),
        )
        for member, rollout in enumerate(group.rollouts)
    ]


def _for_training(rollout: Rollout) -> Rollout:
    """Without its text and dataset row, which need not travel."""
    return Rollout(
        rollout.prompt_tokens,
        rollout.response_tokens,
        loss_mask=rollout.loss_mask,
        logprobs=rollout.logprobs,
        advantage=rollout.advantage,
        routes=rollout.routes,
    )
