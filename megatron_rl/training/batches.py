"""Groups, held by many ranks, to each optimizer step's bins on this one."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from megatron.core.transformer import MegatronModule
from torch import Tensor

from megatron_rl.algorithms import Algorithm
from megatron_rl.algorithms.tokens import Totals
from megatron_rl.device.machine import current_device
from megatron_rl.envs.images import Vision, required
from megatron_rl.models.head import LogProbHead
from megatron_rl.packing.bins import build_bin
from megatron_rl.packing.plan import Packer, Plan
from megatron_rl.packing.shapes import SHAPE, Shape
from megatron_rl.rollout import Group, Image, Rollout
from megatron_rl.rollouts.data_cursor import Schedule
from megatron_rl.rollouts.manager import RolloutBatch
from megatron_rl.runtime.heartbeat import HEARTBEAT
from megatron_rl.runtime.passes import compute_outputs
from megatron_rl.runtime.ranks import Ranks


@dataclass(frozen=True)
class Batching:
    """How rollouts become bins."""

    packer: Packer
    route_shape: tuple[int, int] | None = None
    """With router replay, (layers with experts, top-k)."""
    vision: Vision | None = None


class Batch:
    """A mini-batch: one optimizer step's bins on this rank. The counts are over all ranks."""

    def __init__(
        self, step: np.ndarray, plan: Plan, rollouts: dict[Shape, Rollout], settings: Batching, ranks: Ranks
    ) -> None:
        """`step` has the shapes of all its rollouts, also of those that are not computed."""
        own, forest, tokens = plan.bins_of(ranks.replica), plan.forest, step["loss_tokens"]
        layouts = [[[rollouts[shape] for shape in tree] for tree in bin] for bin in own]
        self.bins = [build_bin(trees, ranks.sharding, settings.route_shape).to(current_device()) for trees in layouts]
        self.shapes = [[shape for tree in bin for shape in tree] for bin in own]
        """Each bin's responses, in order."""
        self.rollouts = [[rollout for tree in trees for rollout in tree] for trees in layouts]
        self.totals = Totals(len(step), tokens=int(tokens.sum()), correct_tokens=int(tokens[step["correct"]].sum()))
        self.computed_loss_tokens = int(forest.shapes["loss_tokens"].sum())
        self.segment_lengths: list[int] = forest.prompts.tolist() + forest.branches.tolist()
        """Of every prompt and response that goes through the model."""
        self.attended_pairs = float(forest.attention_pairs.sum())


type Reference = Callable[[list[Batch], LogProbHead], list[list[Tensor]]]
"""The reference's log-probs for each bin of each batch, at least on the last pipeline stage. Every rank calls it."""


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
    return [Batch(step, plan, rollouts, settings, ranks) for step, plan in zip(steps, plans, strict=True)]


def _outgoing(
    groups: list[Group], plans: list[Plan], rank: int, vision: Vision | None
) -> dict[int, list[tuple[Shape, Rollout]]]:
    """This rank's rollouts, by the replica that computes them."""

    @functools.cache  # equal images become one object, which travels once
    def encoded(image: Image) -> Image:
        HEARTBEAT.beat()
        return required(vision).encode(image)  # one from Megatron's engine has its features already

    held, outgoing = {group.index: group.rollouts for group in groups}, defaultdict(list)
    for plan in plans:
        mine = plan.forest.shapes["holder"] == rank
        shapes = map(Shape._make, plan.forest.shapes[mine].tolist())
        for shape, replica in zip(shapes, plan.replicas[mine].tolist(), strict=True):
            rollout = held[shape.group][shape.member]
            rollout.images = tuple(map(encoded, rollout.images))
            outgoing[replica].append((shape, _for_training(rollout)))
    return outgoing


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


class PackedBatch:
    """A rollout batch as the mini-batches of its steps, with the log-probs that come from other weights."""

    def __init__(
        self, rollouts: RolloutBatch, algorithm: Algorithm, schedule: Schedule, batching: Batching, ranks: Ranks
    ) -> None:
        self._groups, self._began_at = rollouts.groups, rollouts.began_at
        self._algorithm, self._schedule, self._ranks = algorithm, schedule, ranks
        self._batches = make_batches(
            rollouts.groups if algorithm.trains_policy(rollouts.began_at) else [],
            batching,
            ranks,
            lambda count: [count * batch // schedule.batches for batch in range(schedule.batches)],
            algorithm.has_gradient,
            algorithm.mask_cut_off,
        )

    def mini_batch(self, iteration: int) -> Batch:
        return self._batches[(iteration - self._began_at) % len(self._batches)]

    def compute_logprobs(
        self, iteration: int, policy: list[MegatronModule], head: LogProbHead, reference: Reference | None
    ) -> None:
        """For the steps from `iteration` on, the log-probs that their own training pass cannot give."""
        schedule, algorithm = self._schedule, self._algorithm
        head, restored = head.without_entropy(), self._have_old_logprobs()
        end = min(self._began_at + schedule.steps_per_rollout_batch, schedule.iterations, iteration + schedule.batches)
        batches = {later: self.mini_batch(later) for later in range(iteration, end)}
        batches = {later: batch for later, batch in batches.items() if batch.computed_loss_tokens}
        if algorithm.needs_reference and reference is not None and batches:
            for batch, outputs in zip(batches.values(), reference([*batches.values()], head), strict=True):
                for bin, logprobs in zip(batch.bins, outputs, strict=False):
                    bin.reference_logprobs = logprobs
        for later, batch in batches.items():
            has_old = restored[(later - self._began_at) % schedule.batches]
            if later > iteration and algorithm.needs_old_logprobs and not has_old:
                for bin, logprobs in zip(batch.bins, compute_outputs(policy, batch.bins, head), strict=False):
                    bin.old_logprobs = logprobs

    def groups_to_store(self) -> list[Group]:
        """This rank's groups with their old log-probs: by rollout and not by bin, so that any layout can go on."""
        known = [batch for batch, has_old in zip(self._batches, self._have_old_logprobs(), strict=True) if has_old]
        values = [[bin.old_logprobs for bin in batch.bins] for batch in known]
        old = return_to_groups(known, values, self._ranks)
        for group in self._groups:
            for member, rollout in enumerate(group.rollouts):
                own = old.get((group.index, member))
                rollout.old_logprobs = None if own is None else own.astype(np.float32)
        return self._groups

    def _have_old_logprobs(self) -> list[bool]:
        """Whether each mini-batch has its old log-probs on all ranks. Every rank calls this."""
        mine = [
            not self._ranks.reports_loss or all(b.old_logprobs is not None or not len(b.lengths) for b in batch.bins)
            for batch in self._batches
        ]
        return [all(ranks) for ranks in zip(*self._ranks.gather(mine), strict=True)]
