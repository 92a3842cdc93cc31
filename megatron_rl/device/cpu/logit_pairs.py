"""`Backend.pair_statistics` and `pair_gradient` in PyTorch's operators, in place where they can be."""

import torch
from torch import Tensor


def statistics(logits: Tensor, others: Tensor, targets: Tensor, temperature: float) -> Tensor:
    z, y = logits.div_(temperature), others.div_(temperature)
    columns, is_inside = _columns(z, targets)
    chosen, top, other_top, gap = z.gather(1, columns).squeeze(1) * is_inside, z.amax(dim=1), y.amax(dim=1), z - y
    other_total = y.sub_(other_top[:, None]).exp_().sum(dim=1)
    weights = torch.exp(z.sub_(top[:, None]), out=y)
    sums = weights.sum(dim=1), z.mul_(weights).sum(dim=1), gap.mul_(weights).sum(dim=1)
    return torch.stack([chosen, top, *sums, other_top, other_total])


def gradient(
    logits: Tensor, others: Tensor, targets: Tensor, temperature: float, terms: Tensor, dtype: torch.dtype
) -> Tensor:
    grad, shift, scale, mean, slope, gap, gap_slope = terms[:, :, None]
    z = logits.div_(temperature)
    factor = torch.sub(z, others.div_(temperature), out=others).sub_(gap).mul_(gap_slope)
    factor.addcmul_(z - mean, slope).add_(scale)
    columns, is_inside = _columns(z, targets)
    return z.sub_(shift).exp_().mul_(factor).scatter_add_(1, columns, grad * is_inside[:, None]).to(dtype)


def _columns(tile: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    columns = targets.clamp(0, tile.shape[1] - 1)
    return columns[:, None], columns == targets
