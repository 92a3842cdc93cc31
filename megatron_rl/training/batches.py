"""Groups, held by many ranks, to each optimizer step's bins on this one."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from megatron_rl.algorithms.tokens import Totals
from megatron_rl.device.machine import current_device
from megatron_rl.envs.images import Vision, required
from megatron_rl.packing.bins import Bin, build_bin
from megatron_rl.packing.plan import Packer, Plan
from megatron_rl.packing.shapes import SHAPE, Shape
from megatron_rl.rollout import Group, Image, Rollout
from megatron_rl.runtime.heartbeat import HEARTBEAT
from megatron_rl.runtime.ranks import Ranks


@dataclass(frozen=True)
class Batching:
    """How rollouts become bins."""

    packer: Packer
    route_shape: tuple[int, int] | None = None
    """With router replay, (layers with experts, top-k)."""
    vision: Vision | None = None


@dataclass(frozen=True)
class Batch:
    """A mini-batch: one optimizer step's bins on this rank. The counts are over all ranks."""

    bins: list[Bin]
    shapes: list[list[Shape]]
    """Each bin's responses, in order."""
    rollouts: list[list[Rollout]]
    """Each bin's rollouts, in the same order."""
    totals: Totals
    computed_loss_tokens: int
    segment_lengths: list[int]
    """Of every prompt and response that goes through the model."""
    attended_pairs: float


def make_batches(
    groups: list[Group],
    settings: Batching,
    ranks: Ranks,
    starts: Callable[[int], list[int]],
    has_gradient: Callable[[Rollout], bool] = lambda rollout: True,
    masks_cut_off: bool = False,
) -> list[Batch]:
    """`starts` gets the number of rollouts on all ranks, and says at which of them each batch begins.

    Every rank makes the same plan from lengths alone, and then receives only the tokens that it computes.
    """
    mine = [shape for group in groups for shape in _shapes(group, ranks.rank, has_gradient, masks_cut_off)]
    table = np.concatenate(ranks.gather(np.array(mine, SHAPE)))
    table = table[np.lexsort((table["member"], table["group"]))]
    steps = [table[start:stop] for start, stop in itertools.pairwise([*starts(len(table)), len(table)])]
    plans = [settings.packer.place(step[step["has_gradient"]]) for step in steps]
    rollouts = dict(ranks.exchange(_outgoing(groups, plans, ranks.rank, settings.vision)))
    return [_batch(step, plan, rollouts, settings, ranks) for step, plan in zip(steps, plans, strict=True)]


def _outgoing(
    groups: list[Group], plans: list[Plan], rank: int, vision: Vision | None
) -> dict[int, list[tuple[Shape, Rollout]]]:
    """This rank's rollouts, by the replica that computes them."""
    held, outgoing, encoded = {group.index: group.rollouts for group in groups}, defaultdict(list), dict[Image, Image]()
    for plan in plans:
        mine = plan.forest.shapes["holder"] == rank
        shapes = map(Shape._make, plan.forest.shapes[mine].tolist())
        for shape, replica in zip(shapes, plan.replicas[mine].tolist(), strict=True):
            rollout = held[shape.group][shape.member]
            rollout.images = tuple(_encoded(image, encoded, vision) for image in rollout.images)
            outgoing[replica].append((shape, _for_training(rollout)))
    return outgoing


def _batch(step: np.ndarray, plan: Plan, rollouts: dict[Shape, Rollout], settings: Batching, ranks: Ranks) -> Batch:
    """`step` has the shapes of all its rollouts, also of those that are not computed."""
    own, forest = plan.bins_of(ranks.replica), plan.forest
    layouts = [[[rollouts[shape] for shape in tree] for tree in bin] for bin in own]
    return Batch(
        bins=[build_bin(trees, ranks.sharding, settings.route_shape).to(current_device()) for trees in layouts],
        shapes=[[shape for tree in bin for shape in tree] for bin in own],
        rollouts=[[rollout for tree in trees for rollout in tree] for trees in layouts],
        totals=Totals(
            responses=len(step),
            tokens=int(step["loss_tokens"].sum()),
            correct_tokens=int(step["loss_tokens"][step["correct"]].sum()),
        ),
        computed_loss_tokens=int(forest.shapes["loss_tokens"].sum()),
        segment_lengths=forest.prompts.tolist() + forest.branches.tolist(),
        attended_pairs=float(forest.attention_pairs.sum()),
    )


def return_to_groups(
    batches: list[Batch], outputs: Sequence[Sequence[Tensor | None]], ranks: Ranks
) -> dict[tuple[int, int], np.ndarray]:
    """From a number for each loss token of each bin, to those of this rank's own rollouts, by (group, member)."""
    if not ranks.reports_loss:
        return dict(ranks.deliver({}))
    outgoing: dict[int, list[tuple[tuple[int, int], np.ndarray]]] = defaultdict(list)
    for batch, by_bin in zip(batches, outputs, strict=True):
        for shapes, values in zip(batch.shapes, by_bin, strict=True):
            if values is not None:
                for shape, own in zip(shapes, values.cpu().split([s.loss_tokens for s in shapes]), strict=False):
                    outgoing[shape.holder].append(((shape.group, shape.member), own.numpy()))
    return dict(ranks.deliver(outgoing))


def _shapes(group: Group, holder: int, has_gradient: Callable[[Rollout], bool], masks_cut_off: bool) -> list[Shape]:
    prompts, shapes = [(rollout.prompt_tokens, rollout.images) for rollout in group.rollouts], []
    for member, rollout in enumerate(group.rollouts):
        loss_tokens = 0 if masks_cut_off and rollout.finish_reason == "length" else rollout.loss_tokens
        shapes.append(
            Shape(
                group=group.index,
                member=member,
                prompt=prompts.index(prompts[member]),
                prompt_length=len(rollout.prompt_tokens),
                response_length=len(rollout.response_tokens),
                loss_tokens=loss_tokens,
                has_gradient=loss_tokens > 0 and has_gradient(rollout),
                correct=bool(rollout.correct),
                holder=holder,
            )
        )
    return shapes


def _encoded(image: Image, known: dict[Image, Image], vision: Vision | None) -> Image:
    """One from Megatron's engine has its features already. Equal images become one object, which travels once."""
    if image not in known:
        HEARTBEAT.beat()
        known[image] = required(vision).encode(image)
    return known[image]


def _for_training(rollout: Rollout) -> Rollout:
    """Without its text and dataset row, which need not travel."""
    return Rollout(
        rollout.prompt_tokens,
        rollout.response_tokens,
        loss_mask=rollout.loss_mask,
        logprobs=rollout.logprobs,
        advantage=rollout.advantage,
        routes=rollout.routes,
        notes=rollout.notes,
        token_notes=rollout.token_notes,
        old_logprobs=rollout.old_logprobs,
        images=rollout.images,
    )
