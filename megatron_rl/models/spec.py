"""Megatron's local, Transformer Engine or inference-optimised layers, with this package's modules in them."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import torch
from megatron.core.extensions import transformer_engine as te
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec, get_gpt_decoder_layer_specs
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.ssm.mamba_layer import MambaLayer, MambaLayerSubmodules
from megatron.core.ssm.mamba_mixer import MambaMixerSubmodules
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.identity_op import IdentityFuncOp, IdentityOp
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_layer import TransformerLayerSubmodules

from megatron_rl.device import backend, machine
from megatron_rl.models.attention import BinCoreAttention, BinSelfAttention
from megatron_rl.models.experts import BinMoELayer, has_experts
from megatron_rl.models.mamba import FusedMixer, TorchMixer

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
        _adapt_layer(spec.submodules, config)
        if not uses_te:
            spec.module = backend.current().transformer_layer(config) or spec.module
    return block


def _adapt_layer(layer: TransformerLayerSubmodules, config: TransformerConfig) -> None:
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


class BinHybridStack(HybridStack):
    """Mamba, and the two halves of a transformer layer. Chosen this late, since a dry run may lack their libraries."""

    def __init__(self, config: TransformerConfig, **kwargs: object) -> None:
        uses_te = config.transformer_impl == "transformer_engine"
        layers = HybridStackSubmodules(mamba_layer=_mamba_layer(uses_te), final_norm=te.TENorm if uses_te else Norm)
        specs = get_gpt_decoder_layer_specs(config, uses_te, qk_l2_norm=config.qk_l2_norm)
        for is_sparse, whole in dict(zip(has_experts(config), specs, strict=True)).items():
            _adapt_layer(whole.submodules, config)
            layers.attention_layer = _without(whole, "pre_mlp_layernorm", "mlp", "mlp_bda")
            second_half = _without(whole, "input_layernorm", "self_attention", "self_attn_bda")
            setattr(layers, "moe_layer" if is_sparse and config.num_moe_experts else "mlp_layer", second_half)
        super().__init__(config, layers, **kwargs)


def _without(layer: ModuleSpec, norm: str, module: str, residual: str) -> ModuleSpec:
    parts = dataclasses.replace(layer.submodules, **{norm: IdentityOp, module: IdentityOp, residual: IdentityFuncOp})
    return dataclasses.replace(layer, submodules=parts)


def _mamba_layer(uses_te: bool) -> ModuleSpec:
    layer = MambaLayerSubmodules(mamba_bda=get_bias_dropout_add)
    if uses_te:
        linears = MambaMixerSubmodules(te.TELayerNormColumnParallelLinear, te.TERowParallelLinear)
    else:
        linears = MambaMixerSubmodules(ColumnParallelLinear, RowParallelLinear)
        # Checkpoints use Transformer Engine's names, and it keeps the norm inside the first linear layer.
        layer.norm, layer.sharded_state_dict_keys_map = Norm, {"norm.": "mixer.in_proj.layer_norm_"}
    layer.mixer = ModuleSpec(FusedMixer if machine.has_gpu() else TorchMixer, submodules=linears)
    return ModuleSpec(MambaLayer, submodules=layer)
