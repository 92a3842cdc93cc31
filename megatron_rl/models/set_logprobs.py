"""Log-probs of target tokens within their sampling sets, from only the output layer's rows that the sets name."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from megatron_rl.device import backend
from megatron_rl.device.machine import upload
from megatron_rl.models.logprobs import gradient_buffer, gradient_terms, no_gradient, own_tokens, target_logprobs
from megatron_rl.packing.sampling_sets import BLOCK, Block, SamplingSets

_OUTSIDE = -1e15
"""The logit of a token outside the set. With −inf, the entropy's 0 × logit would be NaN."""


def logprobs_within_sets(
    sets: SamplingSets,
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    vocab_size: int,
    temperature: float,
    group: dist.ProcessGroup | None = None,
    with_entropy: bool = False,
) -> Tensor:
    """As `target_logprobs`, with each softmax over the target's set, if it has one."""
    own = own_tokens(weight, vocab_size, group)
    blocks = [_OwnBlock.of(block, own, targets) for block in sets.blocks]
    values = _SetLogProbs.apply(hidden, weight, blocks, temperature, group, with_entropy)
    if len(sets.without_set):
        rows = _beside(hidden, sets.without_set)
        others = hidden.index_select(0, rows), weight, targets.index_select(0, rows)
        values = values.index_copy(-1, rows, target_logprobs(*others, vocab_size, temperature, group, with_entropy))
    return values


def _beside(tensor: Tensor, values: np.ndarray) -> Tensor:
    return upload(torch.from_numpy(values)) if tensor.is_cuda else torch.from_numpy(values)


class _Tile(NamedTuple):
    ids: Tensor
    """Its rows of this rank's weight."""
    weight: Tensor
    """Those rows, and then padding."""
    logits: Tensor
    """Before the temperature."""
    columns: Tensor
    """Each target's, which may lie outside."""


class _OwnBlock(NamedTuple):
    """A block, cut to the ids that this rank has the rows of, on the device."""

    block: Block
    rows: Tensor
    """Of the hidden states."""
    span: range
    """This rank's part of the block's ids."""
    ids: Tensor
    members: Tensor
    columns: Tensor
    """Each target's place in `ids`, or −1."""

    @classmethod
    def of(cls, block: Block, own: range, targets: Tensor) -> "_OwnBlock":
        start, stop = block.ids.searchsorted([own.start, own.stop]).tolist()
        both = _beside(targets, np.concatenate([block.targets, block.ids[start:stop] - own.start]))
        rows, ids = both.split([len(block.targets), stop - start])
        wanted = targets.index_select(0, rows) - own.start
        columns = torch.where((wanted >= 0) & (wanted < len(own)), torch.searchsorted(ids, wanted), -1)
        members = _beside(targets, block.members_between(start, stop))
        return cls(block, rows, range(start, stop), ids, members, columns)

    def tiles(self, hidden: Tensor, weight: Tensor) -> Iterator[_Tile]:
        """`hidden` is the block's own. Neither a tile's logits nor its copy of the weight exceed `TILE_LOGITS`."""
        kernels, done = backend.of(hidden), 0
        multiple = kernels.TILE_MULTIPLE
        most = max(1, kernels.TILE_LOGITS // max(hidden.shape) // multiple) * multiple
        for start in range(0, len(self.ids), most):
            ids, first_id = self.ids[start : start + most], self.span.start + start
            count = len(self.block.members_between(first_id, first_id + len(ids)))
            members, width = self.members[done : done + count].long(), len(ids) + -len(ids) % multiple
            done += count
            rows = weight.index_select(0, torch.nn.functional.pad(ids, (0, width - len(ids))))
            logits = kernels.matmul(hidden, rows.T)
            is_outside = torch.ones_like(logits, dtype=torch.bool)
            is_outside.view(-1).index_fill_(0, members % BLOCK * width + (members // BLOCK - first_id), False)
            yield _Tile(ids, rows, logits.masked_fill_(is_outside, _OUTSIDE), self.columns - start)


def _merged(parts: Tensor) -> Tensor:
    """[3, parts of the vocabulary, rows] → [3, rows], of the target's logit, the log-sum-exp and the mean logit."""
    chosen, lse, mean = parts
    return torch.stack([chosen.sum(dim=0), lse.logsumexp(dim=0), (lse.softmax(dim=0) * mean).sum(dim=0)])


class _SetLogProbs(torch.autograd.Function):
    """The formulas and precisions are those of `models/logprobs.py`. A row that is in no block gets 0."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        blocks: list[_OwnBlock],
        temperature: float,
        group: dist.ProcessGroup | None,
        with_entropy: bool,
    ) -> Tensor:
        kernels, is_sharded = backend.of(hidden), group is not None and group.size() > 1
        statistics = hidden.new_zeros(3, len(hidden), dtype=torch.float64)
        for block in blocks:
            tiles = block.tiles(hidden.index_select(0, block.rows), weight)
            parts = [kernels.logit_statistics(each.logits, each.columns, temperature, with_entropy) for each in tiles]
            if not parts:  # other ranks have all of its ids
                statistics[1].index_fill_(0, block.rows, -torch.inf)
                continue
            chosen, top, total, moment = torch.stack(parts, dim=1).double()
            mean = top + moment / total if with_entropy else torch.zeros_like(top)
            statistics.index_copy_(1, block.rows, _merged(torch.stack([chosen, top + total.log(), mean])))
        if is_sharded and blocks:
            in_a_block = torch.cat([block.rows for block in blocks])
            own = statistics.index_select(1, in_a_block)
            parts = [torch.empty_like(own) for _ in range(dist.get_world_size(group))]
            dist.all_gather(parts, own, group=group)
            statistics.index_copy_(1, in_a_block, _merged(torch.stack(parts, dim=1)))
        chosen, lse, mean = statistics
        ctx.save_for_backward(hidden, weight, lse, mean)
        ctx.blocks, ctx.buffer = blocks, gradient_buffer(weight)
        ctx.temperature, ctx.with_entropy = temperature, with_entropy
        return (torch.stack([chosen - lse, lse - mean]) if with_entropy else chosen - lse).float()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, lse, mean = ctx.saved_tensors
        terms = gradient_terms(grad, lse, mean, ctx.temperature, ctx.with_entropy)
        kernels, grad_hidden = backend.of(hidden), torch.zeros_like(hidden)
        total = torch.zeros_like(weight) if weight.requires_grad and ctx.buffer is None else ctx.buffer
        for block in ctx.blocks:
            own, own_terms = hidden.index_select(0, block.rows), terms.index_select(1, block.rows)
            of_own = torch.zeros_like(own, dtype=torch.float32)
            for tile in block.tiles(own, weight):
                grad_logits = kernels.logit_gradient(
                    tile.logits, tile.columns, ctx.temperature, ctx.with_entropy, own_terms, hidden.dtype
                )
                kernels.add_matmul(of_own, grad_logits, tile.weight)
                if total is not None:  # no id comes twice, so the sum does not depend on the order of threads
                    total.index_add_(0, tile.ids, kernels.matmul(grad_logits.T, own)[: len(tile.ids)].to(total.dtype))
            grad_hidden.index_copy_(0, block.rows, of_own.to(hidden.dtype))
        return grad_hidden, total if ctx.buffer is None else no_gradient(weight), None, None, None, None
