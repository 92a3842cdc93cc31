"""The layers of Megatron's `HybridModel`: Mamba, and the two halves of this package's transformer layer."""

import dataclasses

from megatron.core.extensions import transformer_engine as te
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_layer_specs
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.ssm.mamba_layer import MambaLayer, MambaLayerSubmodules
from megatron.core.ssm.mamba_mixer import MambaMixerSubmodules
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.identity_op import IdentityFuncOp, IdentityOp
from megatron.core.transformer.spec_utils import ModuleSpec

from megatron_rl.device import machine
from megatron_rl.models.checkpoint_names import saved_tensors
from megatron_rl.models.experts import has_experts
from megatron_rl.models.mamba import FusedMixer, TorchMixer
from megatron_rl.models.spec import Norm, adapt_layer


class BinHybridStack(HybridStack):
    """Chooses its layers as it is built, since a dry run may be on a machine without their libraries."""

    def __init__(self, config: TransformerConfig, **kwargs: object) -> None:
        uses_te = config.transformer_impl == "transformer_engine"
        layers = HybridStackSubmodules(mamba_layer=_mamba_layer(uses_te), final_norm=te.TENorm if uses_te else Norm)
        specs = get_gpt_decoder_layer_specs(config, uses_te, qk_l2_norm=config.qk_l2_norm)
        for is_sparse, whole in dict(zip(has_experts(config), specs, strict=True)).items():
            adapt_layer(whole.submodules, config)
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
