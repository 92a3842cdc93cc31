"""Low-rank adapters on routed experts. As in peft, each has one pair for its gate and up projections together.

Grouped experts take two batched matmuls, over tiles of rows that each belong to one expert. `F.grouped_mm` would save
a copy, but outside bf16 on the newest GPUs it waits for the device and loops over the experts. Adding BA to the weights
would cost a copy of them and their whole gradient. Not yet run on a GPU.
"""

import functools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.moe.moe_layer import MoELayer
from torch import Tensor, nn

from megatron_rl.device import machine
from megatron_rl.models.families import Source
from megatron_rl.models.lora_pairs import ExpertPairs, first_values
from megatron_rl.models.stacked_experts import stacked_name

type _Output = tuple[Tensor, Tensor | None]

_LARGEST_TILE = 128


class ExpertAdapter:
    """Of `linear_fc1` or `linear_fc2` in all of a layer's experts on this rank. Their hooks keep it."""

    def __init__(
        self, layer: MoELayer, part: str, source: Source, groups: ProcessGroupCollection, rank: int, scale: float,
        seed: int,
    ) -> None:  # fmt: skip
        """`source` is that of any one expert's weight."""
        self._scale, self._group = scale, groups.expt_tp
        self._cuts_inputs, self._modules = source.split == "columns", len(source.names)
        self._in_this_pass: list[tuple[Tensor, Tensor]] = []
        experts, numbers = layer.experts, layer.local_expert_indices
        if hasattr(experts, "local_experts"):
            linears = [getattr(expert, part) for expert in experts.local_experts]
            weights = [linear.weight for linear in linears]
            experts.register_forward_pre_hook(self._take_apart)
            experts.register_forward_hook(lambda *unused: self._in_this_pass.clear())
            for place, linear in enumerate(linears):
                linear.register_forward_hook(functools.partial(self._add_to_one, place))
        else:
            weights = [getattr(getattr(experts, part), f"weight{place}") for place in range(len(numbers))]
            getattr(experts, part).register_forward_hook(self._add_to_all)
        for place, weight in enumerate(weights):
            weight.adapter_change = functools.partial(self._change, place)

        (outputs, inputs), ranks, name = weights[0].shape, self._group.size(), stacked_name(source.names)
        outputs, inputs = (outputs, inputs * ranks) if self._cuts_inputs else (outputs * ranks, inputs)
        first = torch.stack([first_values(f"{name}.{number}", rank, inputs, seed) for number in numbers])
        self._pair = ExpertPairs(first, outputs, weights[0], groups)
        self.pairs = {name: self._pair}

    def _own_part(self, down: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        """This rank's columns of A, or its rows of B."""
        ranks, rank = self._group.size(), self._group.rank()
        if ranks == 1:
            return down, up
        if self._cuts_inputs:
            return down.chunk(ranks, dim=-1)[rank], up
        return down, up.unflatten(-2, (self._modules, ranks, -1)).select(-3, rank).flatten(-3, -2)

    def _factors(self) -> tuple[Tensor, Tensor]:
        """The dispatcher sums the ranks' outputs and input gradients. Megatron would not sum those of A and B."""
        whole = [self._pair.lora_A, self._pair.lora_B]
        if self._group.size() > 1:
            whole = [tensor_parallel.copy_to_tensor_model_parallel_region(each, group=self._group) for each in whole]
        return self._own_part(*whole)

    def _change(self, place: int) -> Tensor:
        down, up = self._own_part(self._pair.lora_A.detach()[place], self._pair.lora_B.detach()[place])
        return self._scale * up.float() @ down.float()

    def _take_apart(self, *unused: object) -> None:
        """Once for all experts, or each would make a gradient as large as that of all."""
        if self._pair.is_on:
            down, up = self._factors()
            self._in_this_pass = list(zip(down.unbind(), up.unbind(), strict=True))

    def _add_to_one(self, place: int, linear: nn.Module, args: tuple[Tensor], result: _Output) -> _Output | None:
        if not self._pair.is_on:
            return None
        (down, up), (output, bias) = self._in_this_pass[place], result
        return torch.addmm(output, F.linear(args[0], down), up.T, alpha=self._scale), bias

    def _add_to_all(self, linear: nn.Module, args: tuple[Tensor, list[int]], result: _Output) -> _Output | None:
        if not self._pair.is_on:
            return None
        (x, counts), (output, bias) = args, result
        return output.add(grouped_product(x, counts, *self._factors()), alpha=self._scale), bias


def grouped_product(x: Tensor, counts: Sequence[int], down: Tensor, up: Tensor) -> Tensor:
    """BAx for each row, with its expert's A and B. The rows are in the experts' order, and `counts` of each."""
    if len(set(counts)) == 1:  # as in a CUDA graph, which could not hold an upload
        return (x.unflatten(0, (len(counts), counts[0])) @ down.mT @ up.mT).flatten(0, 1)
    rows = torch.tensor(counts, device="cpu")
    size = min(_LARGEST_TILE, -(-len(x) // int(rows.count_nonzero())))  # so padding at most doubles the rows
    tiles = -(-rows // size)
    padding = tiles * size - rows
    plan = torch.stack([rows, tiles, padding.cumsum(0) - padding])
    count, (rows, tiles, shifts) = int(tiles.sum()), machine.upload(plan)
    # Without the size of its result, each of these would wait for the device.
    owners = torch.repeat_interleave(tiles, output_size=count)
    places = torch.arange(len(x), device=x.device) + shifts.repeat_interleave(rows, output_size=len(x))
    tiled = x.new_zeros(count * size, x.shape[1]).index_put_((places,), x).unflatten(0, (count, size))
    # An embedding's gradient sums an expert's tiles in float32, and in a fixed order.
    down, up = (F.embedding(owners, each.flatten(1)).unflatten(1, each.shape[1:]) for each in (down, up))
    return (tiled @ down.mT @ up.mT).flatten(0, 1).index_select(0, places)
