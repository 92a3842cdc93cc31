"""Log-probs of target tokens from hidden states, a few vocabulary columns at a time."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_rl.device import backend

_MIN_TILE_COLUMNS = 1024


def target_logprobs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    vocab_size: int,
    temperature: float,
    group: dist.ProcessGroup | None = None,
    with_entropy: bool = False,
) -> Tensor:
    """log softmax(hidden·Wᵀ / temperature)[target], where `weight` is this rank's rows of W."""
    own = own_tokens(weight, vocab_size, group)
    return _TargetLogProbs.apply(hidden, weight, targets - own.start, len(own), temperature, group, with_entropy)


def own_tokens(weight: Tensor, vocab_size: int, group: dist.ProcessGroup | None) -> range:
    """The ids that this rank's rows of the output layer stand for. Any further rows are padding."""
    first = 0 if group is None else group.rank() * len(weight)
    return range(first, max(first, min(vocab_size, first + len(weight))))


def gradient_terms(grad: Tensor, lse: Tensor, mean: Tensor, temperature: float, with_entropy: bool) -> Tensor:
    """The `terms` of `Backend.logit_gradient`, from the gradient of the log-probs, and of the entropies if any."""
    grad = grad / temperature
    grad, grad_entropy = grad if with_entropy else (grad, torch.zeros_like(grad))
    shift = lse.float()
    rounding = (shift - lse).exp().float()  # what making `lse` a float32 left out
    # ∂ℓ/∂z = one-hot − softmax, and ∂H/∂z = −softmax·(z − mean)
    return torch.stack([grad, shift, -grad * rounding, mean.float(), -grad_entropy * rounding])


def gradient_buffer(weight: Tensor) -> Tensor | None:
    """Megatron's sum of this weight's gradients, if a matmul can add straight to it.

    Megatron still adds what autograd brings, such as a tied embedding's part, as `grad_added_to_main_grad` stays unset.
    """
    buffer = getattr(weight, "main_grad", None) if weight.requires_grad else None
    if buffer is None or not backend.of(weight).sums_in_float32(weight.dtype):
        return None
    return buffer if buffer.dtype in (torch.float32, weight.dtype) else None


def logit_tiles(
    hidden: Tensor, weight: Tensor, targets: Tensor, real_rows: int
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """(vocabulary rows, their logits before the temperature, each target's column, which may lie outside)."""
    kernels = backend.of(hidden)
    columns, multiple = max(_MIN_TILE_COLUMNS, kernels.TILE_LOGITS // max(1, len(hidden))), kernels.TILE_MULTIPLE
    edges = {*range(0, real_rows, columns - columns % multiple), real_rows - real_rows % multiple, real_rows}
    for start, stop in itertools.pairwise(sorted(edges)):
        yield slice(start, stop), kernels.matmul(hidden, weight[start:stop].T), targets - start


def no_gradient(weight: Tensor) -> Tensor:
    """Zeros that take no memory. Megatron starts a bucket's reduction only when each weight has had a gradient."""
    indices, values = weight.new_empty(1, 0, dtype=torch.long), weight.new_empty(0, *weight.shape[1:])
    return torch.sparse_coo_tensor(indices, values, weight.shape, check_invariants=False)


class _TargetLogProbs(torch.autograd.Function):
    """The backward pass computes each tile again, so no tokens × vocabulary tensor ever exists."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        real_rows: int,
        temperature: float,
        group: dist.ProcessGroup | None,
        with_entropy: bool,
    ) -> Tensor:
        chosen = hidden.new_zeros(len(hidden), dtype=torch.float32)
        # Near 30, float32 steps are 2e-6, and every probability would be off by that same factor. Real
        # embeddings share a large mean, which would turn that into an error of 1e-4 in some gradients.
        lse = torch.full_like(chosen, -torch.inf, dtype=torch.float64)
        mean = torch.zeros_like(lse)  # of the logits under the softmax; the entropy is lse − mean
        kernels = backend.of(hidden)
        for _rows, logits, columns in logit_tiles(hidden, weight, targets, real_rows):
            tile_chosen, top, total, moment = kernels.logit_statistics(logits, columns, temperature, with_entropy)
            chosen += tile_chosen
            total = total.double()
            tile_lse = top + total.log()
            lse = torch.logaddexp(lse, tile_lse)
            if with_entropy:
                mean += (tile_lse - lse).exp() * (top + moment / total - mean)
        if group is not None and group.size() > 1 and len(hidden):
            parts = [lse.new_empty(3, len(lse)) for _ in range(group.size())]
            dist.all_gather(parts, torch.stack([chosen.double(), lse, mean]), group=group)
            chosens, lses, means = torch.stack(parts, dim=1)
            chosen, lse, mean = chosens.sum(dim=0), lses.logsumexp(dim=0), (lses.softmax(dim=0) * means).sum(dim=0)
        ctx.save_for_backward(hidden, weight, targets, lse, mean)
        ctx.buffer = gradient_buffer(weight)
        ctx.real_rows, ctx.temperature, ctx.with_entropy = real_rows, temperature, with_entropy
        return (torch.stack([chosen - lse, lse - mean]) if with_entropy else chosen - lse).float()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, targets, lse, mean = ctx.saved_tensors
        terms = gradient_terms(grad, lse, mean, ctx.temperature, ctx.with_entropy)
        kernels = backend.of(hidden)

        def of_tile(rows: slice, logits: Tensor, columns: Tensor) -> Tensor:
            return kernels.logit_gradient(logits, columns, ctx.temperature, ctx.with_entropy, terms, hidden.dtype)

        return *tiled_gradients(hidden, weight, targets, ctx.real_rows, ctx.buffer, of_tile), *[None] * 5


def tiled_gradients(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    real_rows: int,
    buffer: Tensor | None,
    of_tile: Callable[[slice, Tensor, Tensor], Tensor],
) -> tuple[Tensor, Tensor | None]:
    """Those of `hidden` and `weight`. `of_tile` gets what `logit_tiles` yields, and gives the logits' gradient."""
    grad_hidden = hidden.new_zeros(hidden.shape, dtype=torch.float32)
    grad_weight = torch.empty_like(weight) if weight.requires_grad and buffer is None else None
    if grad_weight is not None:
        grad_weight[real_rows:] = 0
    kernels = backend.of(hidden)
    for rows, logits, columns in logit_tiles(hidden, weight, targets, real_rows):
        grad_logits = of_tile(rows, logits, columns)
        kernels.add_matmul(grad_hidden, grad_logits, weight[rows])
        if buffer is not None:
            kernels.add_matmul(buffer[rows], grad_logits.T, hidden)
        elif grad_weight is not None:
            torch.mm(grad_logits.T, hidden, out=grad_weight[rows])
    return grad_hidden.to(hidden.dtype), grad_weight if buffer is None else no_gradient(weight)
