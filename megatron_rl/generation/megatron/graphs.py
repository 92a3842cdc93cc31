"""Megatron's CUDA graphs, switched on for generation alone. Not yet run on a GPU."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from megatron.core.inference.utils import set_decode_expert_padding
from megatron.core.transformer import MegatronModule
from megatron.core.transformer.enums import InferenceCudaGraphScope
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.utils import toggle_cuda_graphs
from megatron.core.utils import unwrap_model
from megatron.training.models.gpt import GPTModelConfig

from megatron_rl.device.patches.generation import adapt_graphs


@dataclass(frozen=True)
class Graphs:
    scope: InferenceCudaGraphScope
    """A graph for each layer, or one for the whole model."""
    in_training: bool

    def enable(self, model_config: GPTModelConfig) -> None:
        """Set late: the config would refuse graphs beside full recomputation, though only one phase has each."""
        adapt_graphs()
        config = model_config.transformer
        config.cuda_graph_impl, config.inference_cuda_graph_scope = "local", self.scope
        # Training's expert layers fit in a graph only if every expert has room for every token.
        pads = bool(config.num_moe_experts) and config.transformer_impl != "inference_optimized"
        config.moe_pad_experts_for_cuda_graph_inference = pads

    def rest(self, model: MegatronModule) -> None:
        """Ready a model for training."""
        if self.in_training:
            return
        model = unwrap_model(model)
        toggle_cuda_graphs(model, "none")
        for layer in (module for module in model.modules() if isinstance(module, MoELayer)):
            # A layer that was built for graphs has given this up.
            layer.moe_layer_recompute = (
                model.config.recompute_granularity == "selective" and "moe" in model.config.recompute_modules
            )

    @contextlib.contextmanager
    def generating(self, model: MegatronModule) -> Iterator[None]:
        toggle_cuda_graphs(unwrap_model(model), "local")
        yield
        if model.config.moe_pad_experts_for_cuda_graph_inference:
            set_decode_expert_padding(unwrap_model(model), False)
        self.rest(model)
