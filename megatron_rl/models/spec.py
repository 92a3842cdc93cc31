"""Megatron's local, Transformer Engine or inference-optimised layers, with this package's attention and experts."""

import functools
from typing import TYPE_CHECKING, Any

import torch
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_layer import TransformerLayerSubmodules

from megatron_rl.device import backend
from megatron_rl.models.attention import BinCoreAttention, BinSelfAttention
from megatron_rl.models.experts import BinMoELayer

if TYPE_CHECKING:
    from megatron.training.models import GPTModelConfig


def layer_spec(
    model_config: "GPTModelConfig", vp_stage: int | None = None, pp_rank: int | None = None
) -> TransformerBlockSubmodules:
    config = model_config.transformer
    uses_te = config.transformer_impl != "local"
    block = get_gpt_decoder_block_spec(
        config,
        use_transformer_engine=config.transformer_impl == "transformer_engine",
        normalization=config.normalization,
        qk_l2_norm=config.qk_l2_norm,
        vp_stage=vp_stage,
        pp_rank=pp_rank,
    )
    if not uses_te:
        block.layer_norm = Norm
    for spec in block.layer_specs:
        adapt_layer(spec.submodules, config)
        if not uses_te:
            spec.module = backend.current().transformer_layer(config) or spec.module
    return block


def adapt_layer(layer: TransformerLayerSubmodules, config: TransformerConfig) -> None:
    if config.transformer_impl == "local":
        layer.input_layernorm = layer.pre_mlp_layernorm = Norm
        if config.qk_layernorm and not config.qk_l2_norm:
            layer.self_attention.submodules.q_layernorm = layer.self_attention.submodules.k_layernorm = Norm
    layer.self_attention.module = BinSelfAttention
    layer.self_attention.submodules.core_attention = BinCoreAttention
    if getattr(layer.mlp, "func", None) is MoELayer:
        layer.mlp = functools.partial(BinMoELayer, **layer.mlp.keywords)
        # Checkpoints use Transformer Engine's names, and it keeps this norm apart from the experts.
        layer.sharded_state_dict_keys_map.pop("pre_mlp_layernorm.", None)


class Norm:
    """Builds torch's norm. Megatron's own wrapper refuses sequence parallelism."""

    def __new__(cls, config: TransformerConfig, hidden_size: int, eps: float, **unused: object) -> Any:
        is_rms = config.normalization == "RMSNorm"
        norm: Any = (torch.nn.RMSNorm if is_rms else torch.nn.LayerNorm)(hidden_size, eps=eps)
        norm.returns_residual = False
        norm.weight.is_rmsnorm_weight = is_rms
        for parameter in norm.parameters():
            # Each rank sees only its own tokens, so Megatron must sum these gradients over the ranks.
            parameter.sequence_parallel = config.sequence_parallel
        return norm
