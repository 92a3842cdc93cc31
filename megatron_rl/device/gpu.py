"""What Megatron needs on a GPU alone. Not yet run on one."""

from collections.abc import Callable

import torch
from torch import Tensor

from megatron_rl.device.patching import replace, wrap


def adapt_megatron() -> None:
    # Without Transformer Engine the engine would round its logits to bf16, by up to 0.06, and the trainer does not.
    replace("megatron.core.models.common.language_module.language_module:lm_head_can_emit", lambda *args: True)
    wrap("megatron.core.tensor_parallel.layers:_linear_forward", _with_unrounded_sums)


def _with_unrounded_sums(linear: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def forward(rows: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype | None) -> Tensor:
        if dtype is None or dtype == rows.dtype or bias is not None:
            return linear(rows, weight, bias, dtype)
        return torch.mm(rows.flatten(0, -2), weight.T, out_dtype=dtype).unflatten(0, rows.shape[:-1])

    return forward
