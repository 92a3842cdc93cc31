"""How each Hugging Face family maps onto Megatron: its flags, and where each tensor goes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from megatron_rl.errors import UserError

type Split = Literal["whole", "vocabulary", "rows", "columns", "qkv"]


@dataclass(frozen=True)
class Source:
    """The Hugging Face tensors that make one Megatron parameter, and how tensor parallelism cuts it.

    `rows` cuts each tensor and stacks the pieces; `qkv` interleaves the three by query group first.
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


def _linear(name: str, sources: list[str], split: Split) -> dict[str, Source]:
    """A layer's weight and bias. A layer cut by columns adds its bias once, so that is not cut."""
    return {
        f"decoder.layers.{{}}.{name}.{part}": Source(
            tuple(f"model.layers.{{}}.{source}.{part}" for source in sources),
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


def _llama_flags(config: Any) -> dict[str, Any]:
    if config.hidden_act != "silu":
        raise UserError(f"its activation is {config.hidden_act}; use a model with silu")
    has_bias = getattr(config, "attention_bias", False)
    if has_bias != getattr(config, "mlp_bias", False):
        raise UserError("it has biases in attention or in the MLP alone; use a model with both or neither")
    return {
        "num_layers": config.num_hidden_layers,
        "hidden_size": config.hidden_size,
        "ffn_hidden_size": config.intermediate_size,
        "num_attention_heads": config.num_attention_heads,
        "group_query_attention": True,
        "num_query_groups": config.num_key_value_heads,
        "kv_channels": getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        "normalization": "RMSNorm",
        "layernorm_epsilon": config.rms_norm_eps,
        "swiglu": True,
        "add_bias_linear": has_bias,
        "add_qkv_bias": has_bias,
        "qk_layernorm": False,
        "num_experts": None,
        "untie_embeddings_and_output_weights": not config.tie_word_embeddings,
        "vocab_size": config.vocab_size,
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
    "qwen2": Family(_qwen2_flags, _LLAMA_TENSORS),
    "qwen3": Family(_qwen3_flags, _QWEN3_TENSORS),
    "qwen3_moe": Family(_qwen3_moe_flags, _QWEN3_MOE_TENSORS),
}
"""By the `model_type` in config.json."""
