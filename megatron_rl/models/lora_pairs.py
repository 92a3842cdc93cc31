"""The parameters of low-rank adapters: their first values, and which ranks hold them.

Every tensor-parallel rank holds A and B whole, and uses its own rows or columns. Only expert parallelism divides
them, by whole experts. So their names, whole shapes and first values are the same under any layout.
"""

import zlib
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.utils import sharded_state_dict_default
from torch import Tensor, nn


def first_values(name: str, rank: int, inputs: int, seed: int) -> Tensor:
    """Of A. As in peft, they are uniform within ±1/√inputs."""
    generator = torch.Generator().manual_seed(seed + zlib.crc32(name.encode()))
    return torch.rand(rank, inputs, generator=generator).mul(2).sub(1) / inputs**0.5


class Pair(nn.Module):
    is_on = True

    def __init__(self, first: Tensor, outputs: int, like: Tensor) -> None:
        """A starts as `first`, and B as 0."""
        super().__init__()
        self.lora_A = nn.Parameter(first.to(like.device, like.dtype))
        self.lora_B = nn.Parameter(self.lora_A.new_zeros(*first.shape[:-2], outputs, first.shape[-2]))


class ExpertPairs(Pair):
    """Of one projection in each of a layer's experts on this rank: A is [experts, rank, inputs], and B likewise."""

    def __init__(self, first: Tensor, outputs: int, like: Tensor, groups: ProcessGroupCollection) -> None:
        super().__init__(first, outputs, like)
        self.groups = groups
        # By Megatron's rule for the experts' own weights, which decides whose gradients it sums.
        is_as_dense = groups.ep.size() == 1 and groups.expt_tp.size() == groups.tp.size()
        for parameter in self.parameters():
            vars(parameter).update(allreduce=is_as_dense, partition_dim=0, partition_stride=1)

    @property
    def refit_groups(self) -> ProcessGroupCollection:
        """Megatron's refit can cut a tensor only as tensor parallelism does, so it is told that this is what cuts."""
        own = self.groups
        return ProcessGroupCollection(tp=own.ep, expt_tp=own.ep, ep=own.ep, dp=own.expt_dp, pp=own.pp)

    def sharded_state_dict(self, prefix: str = "", **unused: object) -> dict[str, ShardedTensor]:
        groups = self.groups
        share, copy = (0, groups.ep.rank(), groups.ep.size()), (0, groups.expt_tp.rank(), groups.expt_dp.rank())
        return {
            prefix + name: ShardedTensor.from_rank_offsets(prefix + name, parameter, share, replica_id=copy)
            for name, parameter in self.named_parameters()
        }


class Pairs(nn.ModuleDict):
    """A model chunk's, each under its Hugging Face module's name with / for every dot."""

    def __init__(self, tp_group: dist.ProcessGroup) -> None:
        super().__init__()
        self.tp_group = tp_group

    def add(self, by_module: Mapping[str, Pair]) -> None:
        self.update({name.replace(".", "/"): pair for name, pair in by_module.items()})

    def sharded_state_dict(self, prefix: str = "", **options: Any) -> dict[str, ShardedTensor]:
        """Megatron would not look inside a `ModuleDict`, and take every tensor to be the same on all ranks."""
        each = (
            sharded_state_dict_default(pair, f"{prefix}{name}.", tp_group=self.tp_group, **options)
            for name, pair in self.items()
        )
        return {key: tensor for tensors in each for key, tensor in tensors.items()}
