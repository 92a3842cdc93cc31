"""The reverse KL to a teacher over the whole vocabulary, from both models' hidden states, a tile at a time."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_rl.device import backend
from megatron_rl.models.head import LogProbHead
from megatron_rl.models.logprobs import gradient_buffer, logit_tiles, own_tokens, tiled_gradients
from megatron_rl.packing.bins import Bin


@dataclass(frozen=True, kw_only=True)
class DivergenceHead(LogProbHead):
    """Gives [3, targets]: log-probs, entropies, and KL(policy ‖ teacher). Both models' logits get the temperature."""

    @classmethod
    def like(cls, head: LogProbHead) -> "DivergenceHead":
        return cls(**vars(head))

    def without_entropy(self) -> LogProbHead:
        return LogProbHead(**vars(self)).without_entropy()

    def plain(self) -> LogProbHead:
        return self.without_entropy().plain()

    def of_rows(self, hidden: Tensor, weight: Tensor, bin: Bin, group: dist.ProcessGroup) -> Tensor:
        # No teacher reads a step's bins if they are all filler, and have no targets.
        assert bin.teacher_states is not None or not len(hidden)
        states, teacher_weight = bin.teacher_states or (hidden.detach(), weight.detach())
        teacher = states.to(hidden.device, non_blocking=True), teacher_weight
        return target_divergence(hidden, weight, bin.targets, teacher, self.vocab_size, self.temperature, group)


@dataclass(frozen=True, kw_only=True)
class StatesHead(LogProbHead):
    """For the teacher's pass. It projects nothing, and hands each bin's `teacher_states` to `keep`."""

    keep: Callable[[tuple[Tensor, Tensor]], None] = dataclasses.field(compare=False)

    def of_rows(self, hidden: Tensor, weight: Tensor, bin: Bin, group: dist.ProcessGroup) -> Tensor:
        self.keep((hidden.to("cpu", non_blocking=True), weight.detach()))
        return hidden.new_zeros(len(hidden), dtype=torch.float32)


def target_divergence(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    teacher: tuple[Tensor, Tensor],
    vocab_size: int,
    temperature: float,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    """[3, targets]. `teacher` is its hidden states, and the same rows of its output layer as `weight` has."""
    own = own_tokens(weight, vocab_size, group)
    return _Divergence.apply(hidden, weight, targets - own.start, *teacher, len(own), temperature, group)


def _merged(parts: list[Tensor]) -> Tensor:
    """Each part is [5, rows], over some of the vocabulary: the target's z or 0, lse z, lse y, E[z] and E[z − y]."""
    chosen, lse, their_lse, mean, gap = torch.stack(parts, dim=1)
    shares = lse.softmax(dim=0).nan_to_num()  # a rank may hold nothing but padding
    sums = chosen.sum(dim=0), lse.logsumexp(dim=0), their_lse.logsumexp(dim=0)
    return torch.stack([*sums, (shares * mean).sum(dim=0), (shares * gap).sum(dim=0)])


class _Divergence(torch.autograd.Function):
    """With z the policy's logits, y the teacher's and E the mean under softmax z: KL = E[z − y] − lse z + lse y."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        their_hidden: Tensor,
        their_weight: Tensor,
        real_rows: int,
        temperature: float,
        group: dist.ProcessGroup | None,
    ) -> Tensor:
        kernels, parts = backend.of(hidden), [hidden.new_zeros(5, len(hidden), dtype=torch.float64)]
        parts[0][1:3] = -torch.inf
        for rows, logits, columns in logit_tiles(hidden, weight, targets, real_rows):
            theirs = kernels.matmul(their_hidden, their_weight[rows].T)
            statistics = kernels.pair_statistics(logits, theirs, columns, temperature).double()
            chosen, top, total, moment, gap, their_top, their_total = statistics
            lses = top + total.log(), their_top + their_total.log()
            parts.append(torch.stack([chosen, *lses, top + moment / total, gap / total]))
        merged = _merged(parts)
        if group is not None and group.size() > 1 and len(hidden):
            parts = [torch.empty_like(merged) for _ in range(group.size())]
            dist.all_gather(parts, merged, group=group)
            merged = _merged(parts)
        chosen, lse, their_lse, mean, gap = merged
        ctx.save_for_backward(hidden, weight, targets, their_hidden, their_weight, lse, mean, gap)
        ctx.buffer, ctx.real_rows, ctx.temperature = gradient_buffer(weight), real_rows, temperature
        return torch.stack([chosen - lse, lse - mean, gap - lse + their_lse]).float()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, targets, their_hidden, their_weight, lse, mean, gap = ctx.saved_tensors
        grad, grad_entropy, grad_kl = grad / ctx.temperature
        shift = lse.float()
        rounding = (shift - lse).exp().float()
        # As for the log-probs, and ∂KL/∂z = softmax·(z − y − E[z − y])
        scales = -grad * rounding, mean.float(), -grad_entropy * rounding, gap.float(), grad_kl * rounding
        terms, kernels = torch.stack([grad, shift, *scales]), backend.of(hidden)

        def of_tile(rows: slice, logits: Tensor, columns: Tensor) -> Tensor:
            theirs = kernels.matmul(their_hidden, their_weight[rows].T)
            return kernels.pair_gradient(logits, theirs, columns, ctx.temperature, terms, hidden.dtype)

        return *tiled_gradients(hidden, weight, targets, ctx.real_rows, ctx.buffer, of_tile), *[None] * 6
