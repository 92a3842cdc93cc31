"""Groups, held by many ranks, to each optimizer step's bins on this one."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from megatron.core.transformer import MegatronModule
from torch import Tensor

from megatron_rl.algorithms import Algorithm
from megatron_rl.algorithms.tokens import GROUP_TOKENS, Totals
from megatron_rl.device.machine import current_device
from megatron_rl.envs.images import Vision
from megatron_rl.models.head import Head, LogProbHead
from megatron_rl.packing.bins import Bin, build_bin
from megatron_rl.packing.pieces import Piece
from megatron_rl.packing.plan import Packer, Plan
from megatron_rl.packing.shapes import SHAPE, Shape
from megatron_rl.packing.stems import MARK, note_stems
from megatron_rl.rollout import Group, Rollout
from megatron_rl.rollouts.data_cursor import Schedule
from megatron_rl.rollouts.manager import RolloutBatch
from megatron_rl.runtime.passes import compute_outputs
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.training.held import HeldRollouts

_ALL = np.empty(0, np.int64)  # stands for the places of a rollout in one piece, which need not travel


@dataclass(frozen=True)
class Batching:
    """How rollouts become bins."""

    packer: Packer
    route_shape: tuple[int, int] | None = None
    """With router replay, (layers with experts, top-k)."""
    vision: Vision | None = None


class Work(NamedTuple):
    """What goes through the model, without padding."""

    tokens: int = 0
    attended_pairs: float = 0.0

    @classmethod
    def of(cls, bins: Sequence[Bin]) -> "Work":
        return cls(sum(bin.layout.tokens for bin in bins), sum(bin.layout.attended_pairs for bin in bins))


class Batch:
    """A mini-batch: one optimizer step's bins on this rank. The counts are over all ranks."""

    def __init__(
        self, step: np.ndarray, plan: Plan, pieces: dict[Shape, Piece], settings: Batching, ranks: Ranks
    ) -> None:
        """`step` has the shapes of all its rollouts, also of those that are not computed."""
        self._ranks, computed, tokens = ranks, plan.forest.shapes, step["loss_tokens"]
        self.shapes = [[shape for tree in bin for shape in tree] for bin in plan.bins_of(ranks.replica)]
        """Each bin's responses, in order."""
        own = [[pieces[shape] for shape in shapes] for shapes in self.shapes]
        trees = [[bin] if settings.packer.share_prompts else [[piece] for piece in bin] for bin in own]
        group_tokens = np.bincount(step["group"], tokens).astype(np.float32)
        self.bins: list[Bin] = []
        for each, shapes in zip(trees, self.shapes, strict=True):
            bin = build_bin(each, ranks.sharding, settings.route_shape)
            bin.notes[GROUP_TOKENS] = torch.from_numpy(group_tokens[[shape.group for shape in shapes]])
            self.bins.append(bin.to(current_device()))
        self.rollouts = [[piece.rollout for piece in bin] for bin in own]
        responses, groups = int((step["piece"] == 0).sum()), len(np.unique(step["group"]))
        self.totals = Totals(responses, int(tokens.sum()), int(tokens[step["correct"]].sum()), groups)
        self.computed_loss_tokens = int(computed["loss_tokens"].sum())
        self.work = Work.of(self.bins)
        """This replica's, until `make_batches` has added the others'."""
        self._replicas_of: dict[tuple[int, int], set[int]] = defaultdict(set)  # for rollouts in several pieces
        for row in np.flatnonzero(computed["pieces"] > 1):
            self._replicas_of[int(computed["group"][row]), int(computed["member"][row])].add(int(plan.replicas[row]))

    def joined(self, outputs: list[Tensor]) -> list[Tensor]:
        """Each bin's outputs, with those for its rollouts' pieces in other bins filled in. Every rank calls this."""
        if not self._replicas_of:
            return outputs
        outgoing = defaultdict(list)
        for shape, places, values in self.by_piece(outputs) if self._ranks.reports_loss else ():
            for replica in self._replicas_of.get((shape.group, shape.member), ()):
                outgoing[replica].append(((shape.group, shape.member), places, values))
        received = defaultdict(list)
        for name, places, values in self._ranks.exchange(outgoing):
            received[name].append((places, values))
        joined = [values.to("cpu", copy=True) for values in outputs]
        for shapes, rollouts, of_bin in zip(self.shapes, self.rollouts, joined, strict=False):
            by_rollout = of_bin.split([rollout.loss_tokens for rollout in rollouts], dim=-1)
            for shape, own in zip(shapes, by_rollout, strict=False):
                for places, part in received.get((shape.group, shape.member), ()):
                    own[..., places] = torch.from_numpy(part)
        return [values.to(current_device()) for values in joined]

    def complete_split_rollouts(self, model: list[MegatronModule], head: Head) -> None:
        """For a loss that reads across a rollout's tokens. If one lies in several bins, this takes a forward pass."""
        if self._replicas_of:
            for bin, outputs in zip(self.bins, self.joined(compute_outputs(model, self.bins, head)), strict=False):
                if bin.split is not None:
                    bin.split.outputs = outputs

    def by_piece(self, outputs: Sequence[Tensor | None]) -> Iterator[tuple[Shape, np.ndarray, np.ndarray]]:
        """From each bin's outputs: a piece, the places among its rollout's loss tokens that it computes, and values."""
        for bin, shapes, rollouts, values in zip(self.bins, self.shapes, self.rollouts, outputs, strict=True):
            if values is None:
                continue
            on_host, first = values.cpu().numpy(), 0
            computed = np.arange(len(bin.owners)) if bin.split is None else bin.split.computed.cpu().numpy()
            for shape, rollout in zip(shapes, rollouts, strict=True):
                places, computed = computed[: shape.loss_tokens], computed[shape.loss_tokens :]
                yield shape, places - first, on_host[..., places]
                first += rollout.loss_tokens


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
    held = HeldRollouts(groups, settings.packer, settings.vision, ranks.rank, has_gradient, masks_cut_off)
    tables, marks = zip(*ranks.gather((np.array(held.shapes, SHAPE), np.array(held.marks, MARK))), strict=True)
    table = np.concatenate(tables)
    table = table[np.lexsort((table["piece"], table["member"], table["group"]))]
    note_stems(table, np.concatenate(marks))
    firsts = np.flatnonzero(table["piece"] == 0)
    edges = np.append(firsts, len(table))[[*starts(len(firsts)), len(firsts)]]
    steps = [table[start:stop] for start, stop in itertools.pairwise(edges)]
    plans = [settings.packer.place(step[step["has_gradient"]]) for step in steps]
    pieces = dict(ranks.exchange(held.outgoing(plans)))
    batches = [Batch(step, plan, pieces, settings, ranks) for step, plan in zip(steps, plans, strict=True)]
    # Bins share more than the plan knows of, so only those who built them can count their tokens.
    by_rank = ranks.gather([batch.work for batch in batches] if ranks.leads_replica else [Work()] * len(batches))
    for batch, parts in zip(batches, zip(*by_rank, strict=True), strict=True):
        batch.work = Work(*map(sum, zip(*parts, strict=True)))
    return batches


def return_to_groups(
    batches: list[Batch], outputs: Sequence[Sequence[Tensor | None]], ranks: Ranks
) -> dict[tuple[int, int], np.ndarray]:
    """From a number for each loss token of each bin, to those of this rank's own rollouts, by (group, member)."""
    outgoing, received = defaultdict(list), defaultdict(list)
    for batch, by_bin in zip(batches, outputs, strict=True):
        for shape, places, values in batch.by_piece(by_bin) if ranks.reports_loss else ():
            outgoing[shape.holder].append(((shape.group, shape.member), (places if shape.pieces > 1 else _ALL, values)))
    for name, part in ranks.deliver(outgoing):
        received[name].append(part)
    return {name: _in_order(parts) for name, parts in received.items()}


def _in_order(parts: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    if len(parts) == 1:
        return parts[0][1]
    places, values = map(np.concatenate, zip(*parts, strict=True))
    return values[places.argsort()]


class PackedBatch:
    """A rollout batch as the mini-batches of its steps, with the log-probs that come from other weights."""

    def __init__(
        self,
        rollouts: RolloutBatch,
        algorithm: Algorithm,
        schedule: Schedule,
        batching: Batching,
        ranks: Ranks,
        computes: Callable[[Rollout], bool] = lambda rollout: True,
    ) -> None:
        """Rollouts that it does not compute still count in the totals, and in where the mini-batches are cut."""
        self._groups, self._began_at, self._computes = rollouts.groups, rollouts.began_at, computes
        self._algorithm, self._schedule, self._ranks = algorithm, schedule, ranks
        self._batches = make_batches(
            rollouts.groups if algorithm.trains_policy(rollouts.began_at) else [],
            batching,
            ranks,
            lambda count: [count * batch // schedule.batches for batch in range(schedule.batches)],
            lambda rollout: computes(rollout) and algorithm.has_gradient(rollout),
            algorithm.mask_cut_off,
        )

    def mini_batch(self, iteration: int) -> Batch:
        return self._batches[(iteration - self._began_at) % len(self._batches)]

    def still_to_come(self, iteration: int) -> dict[int, Batch]:
        """The mini-batches with anything to compute, each by its next step from `iteration` on."""
        schedule = self._schedule
        end = min(self._began_at + schedule.steps_per_rollout_batch, schedule.iterations, iteration + schedule.batches)
        batches = {later: self.mini_batch(later) for later in range(iteration, end)}
        return {later: batch for later, batch in batches.items() if batch.computed_loss_tokens}

    def compute_logprobs(
        self, iteration: int, policy: list[MegatronModule], head: LogProbHead, reference: Reference | None
    ) -> None:
        """For the steps from `iteration` on, the log-probs that their own training pass cannot give."""
        schedule, algorithm = self._schedule, self._algorithm
        head, restored, batches = head.without_entropy(), self._have_old_logprobs(), self.still_to_come(iteration)
        if algorithm.needs_reference and reference is not None and batches:
            for batch, outputs in zip(batches.values(), reference([*batches.values()], head), strict=True):
                for bin, logprobs in zip(batch.bins, batch.joined(outputs), strict=False):
                    bin.reference_logprobs = logprobs
        for later, batch in batches.items():
            has_old = restored[(later - self._began_at) % schedule.batches]
            if later > iteration and algorithm.needs_old_logprobs and not has_old:
                outputs = batch.joined(compute_outputs(policy, batch.bins, head))
                for bin, logprobs in zip(batch.bins, outputs, strict=False):
                    bin.old_logprobs = logprobs

    def note_old_logprobs(self) -> None:
        """Write them on this rank's rollouts. Stored by rollout and not by bin, they let any layout go on."""
        known = [batch for batch, has_old in zip(self._batches, self._have_old_logprobs(), strict=True) if has_old]
        values = [[bin.old_logprobs for bin in batch.bins] for batch in known]
        old = return_to_groups(known, values, self._ranks)
        for group in self._groups:
            for member, rollout in enumerate(group.rollouts):
                if self._computes(rollout):
                    own = old.get((group.index, member))
                    rollout.old_logprobs = None if own is None else own.astype(np.float32)

    def _have_old_logprobs(self) -> list[bool]:
        """Whether each mini-batch has its old log-probs on all ranks. Every rank calls this."""
        mine = [
            not self._ranks.reports_loss or all(b.old_logprobs is not None or not len(b.lengths) for b in batch.bins)
            for batch in self._batches
        ]
        return [all(ranks) for ranks in zip(*self._ranks.gather(mine), strict=True)]
