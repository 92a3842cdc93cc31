"""What the model asks of a device. `cpu/backend.py` and `gpu/backend.py` are the two modules that answer."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor

from megatron_rl.device import machine
from megatron_rl.device.attention import Attention, AttentionSpec
from megatron_rl.device.cpu import backend as cpu
from megatron_rl.device.gpu import backend as gpu

if TYPE_CHECKING:
    from megatron.core.transformer import TransformerConfig


class Backend(Protocol):
    TILE_LOGITS: int
    """How many logits the log-prob head holds at once."""
    TILE_MULTIPLE: int
    """A tile's columns are a multiple of this."""

    def attention(self, spec: AttentionSpec, config: "TransformerConfig", tensor_ranks: int) -> Attention: ...

    def transformer_layer(self, config: "TransformerConfig") -> type | None:
        """A faster subclass of Megatron's local `TransformerLayer`, if there is one for this model."""

    def delta_step(self) -> Callable[..., None] | None:
        """The kernel for a gated delta layer's part of an engine step, if there is one."""

    def matmul(self, left: Tensor, right: Tensor) -> Tensor:
        """`left @ right` as float32: near 30, bfloat16 logits are 0.125 apart."""

    def add_matmul(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        """`total += left @ right`, where `total` has the operands' type or is float32."""

    def sums_in_float32(self, dtype: torch.dtype) -> bool:
        """Whether a matmul of such operands can return its float32 sums unrounded."""

    def logit_statistics(self, logits: Tensor, targets: Tensor, temperature: float, with_entropy: bool) -> Tensor:
        """[4, rows], of z = logits / temperature: the target's z or 0, max z, Σ exp(z − max), and
        Σ exp(z − max)·(z − max). It may overwrite the logits."""

    def logit_gradient(
        self, logits: Tensor, targets: Tensor, temperature: float, with_entropy: bool, terms: Tensor, dtype: torch.dtype
    ) -> Tensor:
        """grad·one-hot + exp(z − shift)·(scale + (z − mean)·slope), for `terms` [5, rows] in that order.
        It may overwrite the logits."""

    def pair_statistics(self, logits: Tensor, others: Tensor, targets: Tensor, temperature: float) -> Tensor:
        """[7, rows], with y = others / temperature: the four of `logit_statistics`, Σ exp(z − max)·(z − y), max y, and
        Σ exp(y − max y). It may overwrite both tiles."""

    def pair_gradient(
        self, logits: Tensor, others: Tensor, targets: Tensor, temperature: float, terms: Tensor, dtype: torch.dtype
    ) -> Tensor:
        """`logit_gradient` + exp(z − shift)·(z − y − gap)·gap_slope, where those two are the last of 7 `terms`.
        It may overwrite both tiles."""

    # The rest is for the start-up summary and `doctor`.

    def training_kernel(self, has_transformer_engine: bool, dtype: torch.dtype, head_dim: int) -> str: ...

    def generation_kernel(self, dtype: torch.dtype, head_dim: int, block_size: int) -> str: ...

    def other_kernels(self) -> tuple[str, str]:
        """Which other operators the back end computes, and by what."""

    def slowdown(self, dtype: torch.dtype) -> str | None:
        """A few words, if a run goes without kernels that this machine could have."""


def current() -> Backend:
    return gpu if machine.has_gpu() else cpu


def of(tensor: Tensor) -> Backend:
    return gpu if tensor.is_cuda else cpu
