"""Megatron's local transformer layers, with this package's attention, norms and expert layer."""

import functools
from typing import Any

import torch
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

from megatron_rl.models.attention import BinCoreAttention, BinSelfAttention
from megatron_rl.models.experts import BinMoELayer


def layer_spec(
    model_config: Any, vp_stage: int | None = None, pp_rank: int | None = None
) -> TransformerBlockSubmodules:
    config = model_config.transformer
    block = get_gpt_decoder_block_spec(
        config,
        use_transformer_engine=False,
        normalization=config.normalization,
        qk_l2_norm=config.qk_l2_norm,
        vp_stage=vp_stage,
        pp_rank=pp_rank,
    )
    block.layer_norm = Norm
    for layer in (spec.submodules for spec in block.layer_specs):
        layer.input_layernorm = layer.pre_mlp_layernorm = Norm
        layer.self_attention.module = BinSelfAttention
        attention = layer.self_attention.submodules
        attention.core_attention = BinCoreAttention
        if config.qk_layernorm and not config.qk_l2_norm:
            attention.q_layernorm = attention.k_layernorm = Norm
        if getattr(layer.mlp, "func", None) is MoELayer:
            layer.mlp = functools.partial(BinMoELayer, **layer.mlp.keywords)
            # Checkpoints use Transformer Engine's names, and it keeps this norm apart from the experts.
            layer.sharded_state_dict_keys_map.pop("pre_mlp_layernorm.", None)
    return block


class Norm:
    """Builds torch's norm. Megatron's own wrapper refuses sequence parallelism."""

    def __new__(cls, config: Any, hidden_size: int, eps: float, **unused: Any) -> Any:
        is_rms = config.normalization == "RMSNorm"
        norm: Any = (torch.nn.RMSNorm if is_rms else torch.nn.LayerNorm)(hidden_size, eps=eps)
        norm.returns_residual = False
        norm.weight.is_rmsnorm_weight = is_rms
        for parameter in norm.parameters():
            # Each rank sees only its own tokens, so Megatron must sum these gradients over the ranks.
            parameter.sequence_parallel = config.sequence_parallel
        return norm
