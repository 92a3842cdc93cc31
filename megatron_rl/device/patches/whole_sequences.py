"""Generating without sequence parallelism, which saves memory that a decoding step does not need. Its all-gather and
reduce-scatter are two collectives where an all-reduce is one, and in decoding each costs its latency alone."""

import contextlib
from collections.abc import Iterator

from megatron.core.transformer import MegatronModule
from megatron.core.utils import unwrap_model

_SWITCHES = ("sequence_parallel", "scatter_to_sequence_parallel", "reduce_scatter_embeddings")


class WholeSequences:
    """Megatron's `set_model_to_sequence_parallel` would switch on afterwards what had been off."""

    def __init__(self, model: MegatronModule) -> None:
        config, modules = model.config, list(unwrap_model(model).modules())
        # Experts would get every token from every rank, FP8's padding is set up for shares of a sequence, and the
        # inference-optimised layers have collectives of their own.
        needs_it = config.num_moe_experts or config.fp8 or config.transformer_impl == "inference_optimized"
        owners = [*modules, *(module.config for module in modules if hasattr(module, "config"))]
        self._switches = [
            (owner, name)
            for owner in (() if needs_it or config.is_hybrid_model or not config.sequence_parallel else owners)
            for name in _SWITCHES
            if getattr(owner, name, False)
        ]

    @contextlib.contextmanager
    def generating(self) -> Iterator[None]:
        for owner, name in self._switches:
            setattr(owner, name, False)
        try:
            yield
        finally:
            for owner, name in self._switches:
                setattr(owner, name, True)
