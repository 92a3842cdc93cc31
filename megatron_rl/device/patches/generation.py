"""Patches to Megatron's inference engine and its CUDA graphs, and to the models that they run."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch
from megatron.core.fp8_utils import is_float8tensor
from megatron.core.inference.contexts.dynamic_context import DynamicInferenceContext
from megatron.core.transformer.cuda_graphs import ArgMetadata
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.moe.router_replay import RouterReplay
from megatron.core.utils import unwrap_model
from torch import Tensor

from megatron_rl.device import backend
from megatron_rl.device.patching import intercept, replace, wrap

_SWITCHES = ("sequence_parallel", "scatter_to_sequence_parallel", "reduce_scatter_embeddings")


def adapt_megatron() -> None:
    # The engine's FP8 padding stays on in training, and reroutes sequence parallelism. fp8.py pads instead.
    engine_wrapper = "megatron.core.inference.model_inference_wrappers.abstract_model_inference_wrapper"
    replace(f"{engine_wrapper}:prepare_model_for_fp8_inference", lambda model: model)
    # The refit dequantises MXFP8 alone, and would send other formats' bytes.
    replace("megatron.core.resharding.execution:_requires_bf16_staging", is_float8tensor)
    # Generation and training share these buffers. Made in inference mode, training could not write to them.
    wrap("megatron.core.utils:GlobalMemoryBuffer.get_tensor", torch.inference_mode(False))
    wrap("megatron.core.transformer.cuda_graphs:_set_skip_fp8_weight_update_tensor", torch.inference_mode(False))
    # Attention asserts that flash-attn is installed before it reaches the paged attention that replaces it.
    replace("megatron.core.transformer.attention:is_fa_min_version", lambda *args, **kwargs: True)


def keep_logits_unrounded() -> None:
    """Without Transformer Engine the engine would round its logits to bf16, by up to 0.06, and the trainer does not.

    It has not yet run on a GPU.
    """
    replace("megatron.core.models.common.language_module.language_module:lm_head_can_emit", lambda *args: True)
    intercept("megatron.core.tensor_parallel.layers:_linear_forward", _with_unrounded_sums)


@functools.cache
def adapt_graphs() -> None:
    # They check their arguments' exact types, and so would refuse a subclass of the engine's context.
    wrap("megatron.core.transformer.cuda_graphs:_check_supported_type", _with_any_context)
    # Where Transformer Engine is installed, a training graph gives up each input that no Python function has saved
    # for the backward pass. torch's own norm and attention save theirs natively, and would read what overwrote them.
    replace("megatron.core.transformer.cuda_graphs:make_weakref", lambda tensor, inplace=True: tensor)


def record_routes_only_of(model: MegatronModule) -> None:
    """The engine records from every router in Megatron's registry, which lists other models' too."""
    routers = (getattr(module, "router_replay", None) for module in model.modules())
    RouterReplay.global_router_replay_instances[:] = filter(None, routers)


class WholeSequences:
    """Generating without sequence parallelism, which saves memory that a decoding step does not need.

    Its all-gather and reduce-scatter are two collectives where an all-reduce is one, and in decoding each costs its
    latency alone. Megatron's `set_model_to_sequence_parallel` would switch on afterwards what had been off.
    """

    def __init__(self, model: MegatronModule) -> None:
        config, modules = model.config, list(unwrap_model(model).modules())
        # Experts would get every token from every rank, FP8's padding is set up for shares of a sequence, and the
        # inference-optimised layers have collectives of their own.
        needs_it = config.num_moe_experts or config.fp8 or config.transformer_impl == "inference_optimized"
        self._switches: list[tuple[object, str]] = []
        if config.sequence_parallel and not (needs_it or config.is_hybrid_model):
            owners = [*modules, *(module.config for module in modules if hasattr(module, "config"))]
            self._switches = [(owner, name) for owner in owners for name in _SWITCHES if getattr(owner, name, False)]

    @contextlib.contextmanager
    def generating(self) -> Iterator[None]:
        for owner, name in self._switches:
            setattr(owner, name, False)
        try:
            yield
        finally:
            for owner, name in self._switches:
                setattr(owner, name, True)


def _with_unrounded_sums(
    linear: Callable[..., Tensor], rows: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype | None
) -> Tensor:
    if dtype is None or dtype == rows.dtype or bias is not None:
        return linear(rows, weight, bias, dtype)
    return backend.of(rows).matmul(rows.flatten(0, -2), weight.T).to(dtype).unflatten(0, rows.shape[:-1])


def _with_any_context(check: Callable[[ArgMetadata], None]) -> Callable[[ArgMetadata], None]:
    return lambda argument: None if issubclass(argument.type, DynamicInferenceContext) else check(argument)
