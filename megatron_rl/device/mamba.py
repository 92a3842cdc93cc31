"""Whether Mamba's kernels are here, and the one module of mamba-ssm that Megatron's mixer cannot be built without."""

import torch
import torch.nn.functional as F
from megatron.core.dist_checkpointing.mapping import ShardedStateDict
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor


def lack() -> str | None:
    """What a GPU machine lacks to run Mamba layers."""
    from megatron.core.ssm import mamba_mixer

    if mamba_mixer.mamba_split_conv1d_scan_combined is None or mamba_mixer.causal_conv1d_fn is None:
        return (
            "has Mamba layers, whose GPU kernels cannot be imported; "
            "run: pip install --no-build-isolation mamba-ssm causal-conv1d"
        )
    return None


class GatedNorm(torch.nn.Module):
    """RMSNorm of `x * silu(gate)`, over each group of heads."""

    tp_group: torch.distributed.ProcessGroup  # set by the mixer

    def __init__(self, size: int, eps: float, group_size: int, dtype: torch.dtype, **unused: object) -> None:
        super().__init__()
        self.eps, self.group_size = eps, group_size
        self.weight = torch.nn.Parameter(torch.ones(size, dtype=dtype))

    def forward(self, x: Tensor, gate: Tensor | None = None) -> Tensor:
        gated = x.float() if gate is None else x.float() * F.silu(gate.float())
        normed = F.rms_norm(gated.unflatten(-1, (-1, self.group_size)), [self.group_size], eps=self.eps)
        return (normed.flatten(-2) * self.weight).to(self.weight.dtype)

    def sharded_state_dict(self, prefix: str, sharded_offsets: tuple, metadata: dict[str, object]) -> ShardedStateDict:
        groups = {"tp_group": self.tp_group, "dp_cp_group": metadata["dp_cp_group"]}
        own = self.state_dict(keep_vars=True)
        return make_sharded_tensors_for_checkpoint(own, prefix, {"weight": 0}, sharded_offsets, **groups)
