"""Megatron's local, Transformer Engine or inference-optimised layers, with this package's attention and experts."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from megatron.core.extensions import transformer_engine as te
from megatron.core.jit import jit_fuser
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.ssm.gated_delta_net.common import GatedDeltaNetSubmodules
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_layer import TransformerLayerSubmodules, get_transformer_layer_offset
from torch import Tensor

from megatron_rl.device import backend
from megatron_rl.models.attention import BinCoreAttention, BinSelfAttention
from megatron_rl.models.delta_net import DeltaNet, HeadNorm
from megatron_rl.models.experts import BinMoELayer
from megatron_rl.models.latent_attention import LatentAttention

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
    if config.linear_attention_freq:
        recurrent = config.linear_attention_freq[get_transformer_layer_offset(config, vp_stage, pp_rank) :]
        specs = zip(block.layer_specs, recurrent, strict=False)
        block.layer_specs = [_with_delta_net(spec, config) if is_recurrent else spec for spec, is_recurrent in specs]
    return block


def _with_delta_net(spec: ModuleSpec, config: TransformerConfig) -> ModuleSpec:
    layer, linears = spec.submodules, spec.submodules.self_attention.submodules
    parts = GatedDeltaNetSubmodules(in_proj=linears.linear_qkv, out_norm=HeadNorm, out_proj=linears.linear_proj)
    # Checkpoints use Transformer Engine's names, and it keeps the norm inside the first linear layer.
    names = {own: saved.replace("linear_qkv", "in_proj") for own, saved in layer.sharded_state_dict_keys_map.items()}
    delta_net = ModuleSpec(DeltaNet, submodules=parts)
    return dataclasses.replace(
        spec, submodules=dataclasses.replace(layer, self_attention=delta_net, sharded_state_dict_keys_map=names)
    )


def adapt_layer(layer: TransformerLayerSubmodules, config: TransformerConfig) -> None:
    if config.transformer_impl == "local":
        layer.input_layernorm = layer.pre_mlp_layernorm = Norm
        if config.qk_layernorm and not config.qk_l2_norm:
            layer.self_attention.submodules.q_layernorm = layer.self_attention.submodules.k_layernorm = Norm
    if config.multi_latent_attention:
        _use_latent_attention(layer, config)
    else:
        layer.self_attention.module = BinSelfAttention
        layer.self_attention.submodules.core_attention = BinCoreAttention
    if getattr(layer.mlp, "func", None) is MoELayer:
        layer.mlp = functools.partial(BinMoELayer, **layer.mlp.keywords)
        # Checkpoints use Transformer Engine's names, and it keeps this norm apart from the experts.
        layer.sharded_state_dict_keys_map.pop("pre_mlp_layernorm.", None)


def _use_latent_attention(layer: TransformerLayerSubmodules, config: TransformerConfig) -> None:
    """Checkpoints use Transformer Engine's names, and its layers keep these norms inside the next linear one."""
    layer.self_attention.module, parts = LatentAttention, layer.self_attention.submodules
    parts.q_layernorm = parts.kv_layernorm = norm_for(config)
    names = layer.sharded_state_dict_keys_map
    for latent in ("q", "kv"):
        names[f"self_attention.{latent}_layernorm."] = f"self_attention.linear_{latent}_up_proj.layer_norm_"
    if config.transformer_impl == "local" and getattr(layer.mlp, "func", None) is not BinMoELayer:
        names["pre_mlp_layernorm."] = "mlp.linear_fc1.layer_norm_"


def norm_for(config: TransformerConfig) -> type:
    return Norm if config.transformer_impl == "local" else te.TENorm


class ZeroCentredNorm(torch.nn.Module):
    """RMSNorm that multiplies by 1 + weight. That sum needs float32, since most weights are far below 1."""

    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = torch.nn.Parameter(torch.zeros(size)), eps

    def forward(self, x: Tensor) -> Tensor:
        return zero_centred_norm(x, self.weight, self.eps)


@jit_fuser
def zero_centred_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x.float(), weight.shape, weight.float() + 1, eps).to(x.dtype)


class Norm:
    """Builds torch's norm. Megatron's own wrapper refuses sequence parallelism."""

    def __new__(cls, config: TransformerConfig, hidden_size: int, eps: float, **unused: object) -> Any:
        is_rms = config.normalization == "RMSNorm"
        rms_norm = ZeroCentredNorm if config.layernorm_zero_centered_gamma else torch.nn.RMSNorm
        norm: Any = (rms_norm if is_rms else torch.nn.LayerNorm)(hidden_size, eps=eps)
        norm.returns_residual = False
        norm.weight.is_rmsnorm_weight = is_rms
        for parameter in norm.parameters():
            # Each rank sees only its own tokens, so Megatron must sum these gradients over the ranks.
            parameter.sequence_parallel = config.sequence_parallel
        return norm
