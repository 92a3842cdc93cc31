"""What FP8 layers need: their weights in and out at full precision, aligned sizes, and fresh casts in generation."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import fp8_utils
from megatron.core.extensions import transformer_engine as te
from megatron.core.utils import unwrap_model
from torch import Tensor

from megatron_rl.errors import UserError


def alignment(config: Any) -> int:
    """Each side of a product is a multiple of this on every rank, the count of tokens included."""
    return fp8_utils.get_fp8_align_size(config.fp8_recipe) if config.fp8 else 1


def check_sizes(config: Any) -> None:
    ranks, heads = config.tensor_model_parallel_size, config.num_attention_heads
    sizes = {
        "hidden size": config.hidden_size,
        "attention width": heads * config.kv_channels // ranks,
        "width of queries, keys and values": (heads + 2 * config.num_query_groups) * config.kv_channels // ranks,
        "MLP width": config.ffn_hidden_size // ranks,
    }
    if config.num_moe_experts:
        sizes["experts' width"] = config.moe_ffn_hidden_size // config.expert_tensor_parallel_size
        sizes["shared experts' width"] = (config.moe_shared_expert_intermediate_size or 0) // ranks
    for name, size in sizes.items():
        if size % alignment(config):
            raise UserError(
                f"FP8 needs sizes that are multiples of {alignment(config)}, and on one rank a model's {name} is "
                f"{size}; use less tensor parallelism, or remove --fp8-format"
            )


def fill(parameter: Any, values: Tensor) -> None:
    parameter.copy_(values.to(parameter.device, parameter.dtype))
    if hasattr(parameter, "get_high_precision_init_val"):
        parameter.get_high_precision_init_val().copy_(values)  # the optimizer makes its master weights of these


def precise(parameter: Any, copies: dist.ProcessGroup) -> Tensor:
    """A quantised parameter from its master weights, if it has any. Every rank of `copies` must call this."""
    if not fp8_utils.is_float8tensor(parameter):
        return parameter.detach()
    # The distributed optimizer deals out consecutive pieces in the ranks' order, and again for each further instance.
    piece = getattr(parameter, "main_param", None)
    counts = torch.zeros(copies.size(), dtype=torch.long, device=parameter.device)
    counts[copies.rank()] = 0 if piece is None else len(piece)
    dist.all_reduce(counts, group=copies)
    if not counts.any():
        return parameter.detach().dequantize()
    whole = torch.zeros(parameter.numel(), dtype=parameter.dtype, device=parameter.device)
    if piece is not None and (start := int(counts[: copies.rank()].sum())) < len(whole):
        whole[start : start + len(piece)] = piece.detach()
    dist.all_reduce(whole, group=copies)
    return whole.view(parameter.shape)


def quantise_only_in_training(chunks: list[Any]) -> list[Any]:
    """A pre-wrap hook for delayed scaling, whose scales are measured in training passes.

    Any other pass would be cast with scales that were not made for it, and would leave its maxima in their history.
    """
    as_configured = te.TEQuantizationRecipe(override_quantized_autocast=False)
    for module in (module for chunk in chunks for module in chunk.modules()):
        if hasattr(module, "te_quant_params"):
            module.te_quant_params = te.TEQuantizationParams(as_configured, te.TEQuantizationRecipe())
    return chunks


def prepare_for_generation(model: Any) -> None:
    """Called once, before the engine is built on `model`."""
    if model.config.fp8 and model.config.fp8_recipe != "delayed":
        _Generation(unwrap_model(model))


class _Generation:
    """Lives on in the model's hooks.

    Each layer keeps its last FP8 cast of a weight, which only a training step renews. Generation gets casts of its
    own, since training would replace them where a CUDA graph needs them to stay, and renews them in place.
    """

    def __init__(self, model: Any) -> None:
        self._is_on, self._is_stale = False, True
        self._set_aside: dict[Any, dict[str, Any]] = {
            module: {} for module in model.modules() if hasattr(module, "_fp8_workspaces")
        }
        model.register_forward_pre_hook(self._before_pass, with_kwargs=True)
        model.train = functools.partial(self._set_mode, model.train)
        for name, module in model.named_modules():
            if isinstance(module, fp8_utils.TE_LINEAR_TYPES) and ".experts." not in name:  # those pad for themselves
                module.forward = functools.partial(self._padded, module, module.forward)

    def _set_mode(self, train: Callable[[bool], Any], mode: bool = True) -> Any:
        self._is_stale = True  # each spell of generation begins with `eval()`, and the weights change between spells
        return train(mode)

    @torch.no_grad()
    def _before_pass(self, model: Any, args: Any, kwargs: dict[str, Any]) -> None:
        generates = kwargs.get("packed_seq_params") is None
        if generates != self._is_on:
            self._is_on = generates
            for module, casts in self._set_aside.items():
                self._set_aside[module], module._fp8_workspaces = module._fp8_workspaces, casts
        if generates and self._is_stale:
            self._is_stale = False
            with torch.inference_mode():
                for module in self._set_aside:
                    for name, cast in module._fp8_workspaces.items():
                        cast.quantize_(getattr(module, name))

    def _padded(self, module: Any, forward: Callable[[Tensor], Any], rows: Tensor) -> tuple[Tensor, Any]:
        """Under sequence parallelism, one side of the layer holds every rank's rows, and each share is padded."""
        if not self._is_on:
            return forward(rows)
        shares = module.tp_size if module.sequence_parallel else 1
        shares_in, shares_out = (shares, 1) if module.parallel_mode == "row" else (1, shares)
        count = len(rows) // shares_in
        if not (padding := -count % alignment(module.config)):
            return forward(rows)
        output, bias = forward(F.pad(rows.unflatten(0, (shares_in, count)), (0, 0, 0, 0, 0, padding)).flatten(0, 1))
        return output.unflatten(0, (shares_out, -1))[:, :count].flatten(0, 1), bias
