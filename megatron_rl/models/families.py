"""How each Hugging Face family maps onto Megatron: its flags, and where each tensor goes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from megatron_rl.errors import UserError

type Split = Literal["whole", "vocabulary", "rows", "columns", "qkv", "zxBCdt", "xBC"]


@dataclass(frozen=True)
class Source:
    """The Hugging Face tensors that make one Megatron parameter, and how tensor parallelism cuts it.

    `rows` cuts each tensor and stacks the pieces; `qkv` interleaves the three by query group first.
    `zxBCdt` and `xBC` do what `rows` does to the parts of one of Mamba's tensors.
    """

    names: tuple[str, ...]
    split: Split


@dataclass(frozen=True)
class Family:
    flags: Callable[[Any], dict[str, Any]]
    """Megatron's arguments for a transformers config."""
    tensors: dict[str, Source]
    """By Megatron's parameter name. `{}` stands for the layer's number, and then the expert's."""

    def source(self, name: str, numbers: list[Any]) -> Source:
        if name not in self.tensors:
            raise UserError(f"the Hugging Face model has no place for {name}; remove the flag that adds it")
        general = self.tensors[name]
        return Source(tuple(each.format(*numbers) for each in general.names), general.split)


def _linear(name: str, sources: list[str], split: Split, root: str = "model") -> dict[str, Source]:
    """A layer's weight and bias. A layer cut by columns adds its bias once, so that is not cut."""
    return {
        f"decoder.layers.{{}}.{name}.{part}": Source(
            tuple(f"{root}.layers.{{}}.{source}.{part}" for source in sources),
            "whole" if (part, split) == ("bias", "columns") else split,
        )
        for part in ("weight", "bias")
    }


_LLAMA_TENSORS = {
    "embedding.word_embeddings.weight": Source(("model.embed_tokens.weight",), "vocabulary"),
    **_linear("input_layernorm", ["input_layernorm"], "whole"),
    **_linear("self_attention.linear_qkv", [f"self_attn.{x}_proj" for x in "qkv"], "qkv"),
    **_linear("self_attention.linear_proj", ["self_attn.o_proj"], "columns"),
    **_linear("pre_mlp_layernorm", ["post_attention_layernorm"], "whole"),
    **_linear("mlp.linear_fc1", ["mlp.gate_proj", "mlp.up_proj"], "rows"),
    **_linear("mlp.linear_fc2", ["mlp.down_proj"], "columns"),
    "decoder.final_layernorm.weight": Source(("model.norm.weight",), "whole"),
    "output_layer.weight": Source(("lm_head.weight",), "vocabulary"),
}
_QWEN3_TENSORS = {
    **_LLAMA_TENSORS,
    **_linear("self_attention.q_layernorm", ["self_attn.q_norm"], "whole"),
    **_linear("self_attention.k_layernorm", ["self_attn.k_norm"], "whole"),
}
_QWEN3_MOE_TENSORS = {
    **_QWEN3_TENSORS,
    **_linear("mlp.router", ["mlp.gate"], "whole"),
    **_linear(
        "mlp.experts.local_experts.{}.linear_fc1", ["mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj"], "rows"
    ),
    **_linear("mlp.experts.local_experts.{}.linear_fc2", ["mlp.experts.{}.down_proj"], "columns"),
}
_NEMOTRON_H_LAYERS: dict[str, tuple[list[str], Split]] = {
    **{norm: (["norm"], "whole") for norm in ("norm", "input_layernorm", "pre_mlp_layernorm")},
    "mixer.in_proj": (["mixer.in_proj"], "zxBCdt"),
    "mixer.norm": (["mixer.norm"], "rows"),
    "mixer.out_proj": (["mixer.out_proj"], "columns"),
    "self_attention.linear_qkv": ([f"mixer.{x}_proj" for x in "qkv"], "qkv"),
    "self_attention.linear_proj": (["mixer.o_proj"], "columns"),
    "mlp.linear_fc1": (["mixer.up_proj"], "rows"),
    "mlp.linear_fc2": (["mixer.down_proj"], "columns"),
    "mlp.router": (["mixer.gate"], "whole"),
    "mlp.experts.local_experts.{}.linear_fc1": (["mixer.experts.{}.up_proj"], "rows"),
    "mlp.experts.local_experts.{}.linear_fc2": (["mixer.experts.{}.down_proj"], "columns"),
    "mlp.shared_experts.linear_fc1": (["mixer.shared_experts.up_proj"], "rows"),
    "mlp.shared_experts.linear_fc2": (["mixer.shared_experts.down_proj"], "columns"),
}
ROUTER_BIAS = "e_score_correction_bias"
"""It is no parameter, and stays in float32: its differences are too fine for bf16."""
_NEMOTRON_H_TENSORS = {
    "embedding.word_embeddings.weight": Source(("backbone.embeddings.weight",), "vocabulary"),
    **{
        name: source
        for layer, (sources, split) in _NEMOTRON_H_LAYERS.items()
        for name, source in _linear(layer, sources, split, root="backbone").items()
    },
    **{
        f"decoder.layers.{{}}.mixer.conv1d_{part}": Source((f"backbone.layers.{{}}.mixer.conv1d.{part}",), "xBC")
        for part in ("weight", "bias")
    },
    **{
        f"decoder.layers.{{}}.mixer.{name}": Source((f"backbone.layers.{{}}.mixer.{name}",), "rows")
        for name in ("dt_bias", "A_log", "D")
    },
    "decoder.layers.{}.mlp.router.expert_bias": Source((f"backbone.layers.{{}}.mixer.gate.{ROUTER_BIAS}",), "whole"),
    "decoder.final_norm.weight": Source(("backbone.norm_f.weight",), "whole"),
    "output_layer.weight": Source(("lm_head.weight",), "vocabulary"),
}


def mamba_parts(config: Any, split: Split) -> list[int]:
    """The rows of each part of a tensor with that split."""
    inner, keys = config.mamba_num_heads * config.mamba_head_dim, config.n_groups * config.ssm_state_size
    return [inner, keys, keys] if split == "xBC" else [inner, inner, keys, keys, config.mamba_num_heads]


def same_setting(name: str, first: Any, second: Any) -> bool:
    """A hybrid is the same model wherever its pattern puts the pipeline's stages."""
    if name == "hybrid_layer_pattern" and first and second:
        return first.replace("|", "") == second.replace("|", "")
    return first == second


def _common_flags(config: Any) -> dict[str, Any]:
    return {
        "hidden_size": config.hidden_size,
        "ffn_hidden_size": config.intermediate_size,
        "num_attention_heads": config.num_attention_heads,
        "group_query_attention": True,
        "num_query_groups": config.num_key_value_heads,
        "normalization": "RMSNorm",
        "qk_layernorm": False,
        "vocab_size": config.vocab_size,
    }


def _llama_flags(config: Any) -> dict[str, Any]:
    if config.hidden_act != "silu":
        raise UserError(f"its activation is {config.hidden_act}; use a model with silu")
    has_bias = getattr(config, "attention_bias", False)
    if has_bias != getattr(config, "mlp_bias", False):
        raise UserError("it has biases in attention or in the MLP alone; use a model with both or neither")
    return {
        "num_layers": config.num_hidden_layers,
        "hybrid_layer_pattern": None,
        **_common_flags(config),
        "kv_channels": getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        "layernorm_epsilon": config.rms_norm_eps,
        "swiglu": True,
        "squared_relu": False,
        "add_bias_linear": has_bias,
        "add_qkv_bias": has_bias,
        "num_experts": None,
        "untie_embeddings_and_output_weights": not config.tie_word_embeddings,
        **_rope_flags(config.rope_parameters),
    }


def _qwen2_flags(config: Any) -> dict[str, Any]:
    return _llama_flags(config) | {"add_qkv_bias": True}


def _qwen3_flags(config: Any) -> dict[str, Any]:
    return _llama_flags(config) | {"qk_layernorm": True}


def _qwen3_moe_flags(config: Any) -> dict[str, Any]:
    sparse = [
        int(layer not in config.mlp_only_layers and (layer + 1) % config.decoder_sparse_step == 0)
        for layer in range(config.num_hidden_layers)
    ]
    return _qwen3_flags(config) | {
        "num_experts": config.num_experts,
        "moe_layer_freq": 1 if all(sparse) else sparse,
        "moe_ffn_hidden_size": config.moe_intermediate_size,
        "moe_router_topk": config.num_experts_per_tok,
        "moe_router_score_function": "softmax",
        # A softmax over the chosen experts alone is the full softmax, renormalised over them.
        "moe_router_pre_softmax": not config.norm_topk_prob,
    }


def _nemotron_h_flags(config: Any) -> dict[str, Any]:
    pattern = config.hybrid_override_pattern
    fixed = {  # in Megatron's layers
        "mlp_hidden_act": "relu2",
        "mamba_hidden_act": "silu",
        "conv_kernel": 4,
        "use_conv_bias": True,
        "use_bias": False,
        "mlp_bias": False,
        "layer_norm_epsilon": 1e-5,
        "time_step_limit": [0.0, math.inf],
        **({"n_group": 1, "norm_topk_prob": True, "moe_latent_size": None} if "E" in pattern else {}),
    }
    for name, wanted in fixed.items():
        if (list(value) if isinstance(value := getattr(config, name), tuple) else value) != wanted:
            raise UserError(f"its {name} is {value}; use a model with {wanted}")
    if "E" in pattern and config.num_experts_per_tok == 1:
        raise UserError("it weights a token's single expert by 1, and Megatron by its score; use a model with more")
    experts = {
        "num_experts": config.n_routed_experts,
        "moe_layer_freq": [int(layer == "E") for layer in pattern],
        "moe_ffn_hidden_size": config.moe_intermediate_size,
        "moe_shared_expert_intermediate_size": config.moe_shared_expert_intermediate_size,
        "moe_router_topk": config.num_experts_per_tok,
        "moe_router_score_function": "sigmoid",
        "moe_router_enable_expert_bias": True,
        "moe_router_topk_scaling_factor": config.routed_scaling_factor,
    }
    return {
        "num_layers": len(pattern),
        "hybrid_layer_pattern": pattern,
        **_common_flags(config),
        "kv_channels": config.head_dim,
        "mamba_num_heads": config.mamba_num_heads,
        "mamba_head_dim": config.mamba_head_dim,
        "mamba_num_groups": config.n_groups,
        "mamba_state_dim": config.ssm_state_size,
        "layernorm_epsilon": config.layer_norm_epsilon,
        "swiglu": False,
        "squared_relu": True,
        "add_bias_linear": False,
        "add_qkv_bias": False,
        "position_embedding_type": "none",
        "untie_embeddings_and_output_weights": True,  # transformers ties none, whatever the config says
        **(experts if "E" in pattern else {"num_experts": None}),
    }


def _rope_flags(rope: dict[str, Any]) -> dict[str, Any]:
    kind = rope.get("rope_type", "default")
    if kind not in ("default", "linear", "llama3"):
        raise UserError(f"it scales RoPE by {kind}; use a model with plain, linear or llama3 RoPE")
    return {
        "position_embedding_type": "rope",
        "rotary_base": rope["rope_theta"],
        "rotary_percent": 1.0,
        "rotary_interleaved": False,
        "rotary_seq_len_interpolation_factor": rope["factor"] if kind == "linear" else None,
        "use_rope_scaling": kind == "llama3",
        **({"rope_scaling_factor": rope["factor"]} if kind == "llama3" else {}),
    }


FAMILIES = {
    "llama": Family(_llama_flags, _LLAMA_TENSORS),
    "mistral": Family(_llama_flags, _LLAMA_TENSORS),
    "nemotron_h": Family(_nemotron_h_flags, _NEMOTRON_H_TENSORS),
    "qwen2": Family(_qwen2_flags, _LLAMA_TENSORS),
    "qwen3": Family(_qwen3_flags, _QWEN3_TENSORS),
    "qwen3_moe": Family(_qwen3_moe_flags, _QWEN3_MOE_TENSORS),
}
"""By the `model_type` in config.json."""
