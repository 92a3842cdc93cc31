"""Llama: pre-norm attention with RoPE, and a SwiGLU MLP. Most other families differ from it in a few lines."""

from typing import TYPE_CHECKING

import torch

from megatron_rl.errors import UserError
from megatron_rl.models.families.base import EMBEDDING, Family, Source
from megatron_rl.models.rope import kind_of, rope_of, yarn_flags

if TYPE_CHECKING:
    from megatron.core.models.gpt import GPTModel

_LLAMA3_ROPE = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


class Llama(Family):
    model_types: tuple[str, ...] = ("llama",)
    activation = "silu"
    has_partial_rope = False
    """Whether it heeds `partial_rotary_factor`."""

    def flags(self) -> dict[str, object]:
        config = self.config
        if (activation := getattr(config, "hidden_act", self.activation)) != self.activation:
            raise UserError(f"its activation is {activation}; use a model whose hidden_act is {self.activation}")
        return super().flags() | {
            "layernorm_epsilon": config.rms_norm_eps,
            "swiglu": True,
            "squared_relu": False,
            **self.bias_flags(),
            **self.rope_flags(),
        }

    def window_flags(self) -> dict[str, object]:
        return {} if self.config.model_type == "llama" else super().window_flags()  # a Llama has none, whatever it says

    def bias_flags(self) -> dict[str, object]:
        has_bias = getattr(self.config, "attention_bias", False)
        if has_bias != getattr(self.config, "mlp_bias", False):
            raise UserError(
                "it has biases in attention or in the MLP alone; use a model whose attention_bias and mlp_bias agree"
            )
        return {"add_bias_linear": has_bias, "add_qkv_bias": has_bias}

    def rope_flags(self) -> dict[str, object]:
        rope = self.config.rope_parameters
        kind = kind_of(rope)
        return {
            "position_embedding_type": "rope",
            "rotary_base": rope["rope_theta"],
            "rotary_percent": rope.get("partial_rotary_factor", 1.0) if self.has_partial_rope else 1.0,
            "rotary_interleaved": False,
            "rotary_seq_len_interpolation_factor": rope["factor"] if kind == "linear" else None,
            "use_rope_scaling": kind == "llama3",
            **({"rope_scaling_factor": rope["factor"]} if kind == "llama3" else {}),
            **(yarn_flags(self.config) if kind == "yarn" else {}),
        }

    def tensors(self) -> dict[str, Source]:
        return {
            EMBEDDING: Source(("model.embed_tokens.weight",), "vocabulary"),
            **self.in_layers("input_layernorm", ["input_layernorm"], "whole"),
            **self.in_layers("self_attention.linear_qkv", [f"self_attn.{x}_proj" for x in "qkv"], "qkv"),
            **self.in_layers("self_attention.linear_proj", ["self_attn.o_proj"], "columns"),
            **self.in_layers("pre_mlp_layernorm", ["post_attention_layernorm"], "whole"),
            **self.mlp_tensors("mlp", "mlp"),
            "decoder.final_layernorm.weight": Source(("model.norm.weight",), "whole"),
            "output_layer.weight": Source(("lm_head.weight",), "vocabulary"),
        }

    def mlp_tensors(self, module: str, source: str) -> dict[str, Source]:
        first = self.in_layers(f"{module}.linear_fc1", [f"{source}.gate_proj", f"{source}.up_proj"], "rows")
        return first | self.in_layers(f"{module}.linear_fc2", [f"{source}.down_proj"], "columns")

    def expert_tensors(self) -> dict[str, Source]:
        return self.mlp_tensors("mlp.experts.local_experts.{}", "mlp.experts.{}")

    def adapt(self, chunks: list["GPTModel"]) -> list["GPTModel"]:
        """Megatron's flags carry only the factor of Llama 3's RoPE, and of YaRN."""
        rope = self.config.rope_parameters
        if rope.get("rope_type") == "llama3":
            exponents = torch.arange(0, self.head_dim, 2, dtype=torch.float32) / self.head_dim
            plain = 1.0 / rope["rope_theta"] ** exponents
            for rotary in (chunk.rotary_pos_emb for chunk in chunks):
                rotary.inv_freq = rotary._apply_scaling(plain, **{name: rope[name] for name in _LLAMA3_ROPE})
        elif rope.get("rope_type") == "yarn":
            for chunk in chunks:
                yarn = rope_of(self.config, 2 * len(chunk.rotary_pos_emb.inv_freq))
                chunk.rotary_pos_emb.inv_freq = yarn.frequencies
                for layer in chunk.decoder.layers:
                    if hasattr(layer.self_attention, "core_attention"):
                        layer.self_attention.core_attention.amplify(yarn.gain, slice(2 * len(yarn.frequencies)))
        return chunks
