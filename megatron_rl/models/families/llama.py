"""Llama: pre-norm attention with RoPE, and a SwiGLU MLP. Most other families differ from it in a few lines."""

from typing import TYPE_CHECKING

import torch

from megatron_rl.errors import UserError
from megatron_rl.models.families.base import EMBEDDING, Family, Source

if TYPE_CHECKING:
    from megatron.core.models.gpt import GPTModel

_LLAMA3_ROPE = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


class Llama(Family):
    model_types: tuple[str, ...] = ("llama",)

    def flags(self) -> dict[str, object]:
        config = self.config
        if config.hidden_act != "silu":
            raise UserError(f"its activation is {config.hidden_act}; use a model with silu")
        has_bias = getattr(config, "attention_bias", False)
        if has_bias != getattr(config, "mlp_bias", False):
            raise UserError("it has biases in attention or in the MLP alone; use a model with both or neither")
        return super().flags() | {
            "layernorm_epsilon": config.rms_norm_eps,
            "swiglu": True,
            "squared_relu": False,
            "add_bias_linear": has_bias,
            "add_qkv_bias": has_bias,
            **self.rope_flags(),
        }

    def rope_flags(self) -> dict[str, object]:
        rope = self.config.rope_parameters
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

    def tensors(self) -> dict[str, Source]:
        return {
            EMBEDDING: Source(("model.embed_tokens.weight",), "vocabulary"),
            **self.in_layers("input_layernorm", ["input_layernorm"], "whole"),
            **self.in_layers("self_attention.linear_qkv", [f"self_attn.{x}_proj" for x in "qkv"], "qkv"),
            **self.in_layers("self_attention.linear_proj", ["self_attn.o_proj"], "columns"),
            **self.in_layers("pre_mlp_layernorm", ["post_attention_layernorm"], "whole"),
            **self.in_layers("mlp.linear_fc1", ["mlp.gate_proj", "mlp.up_proj"], "rows"),
            **self.in_layers("mlp.linear_fc2", ["mlp.down_proj"], "columns"),
            "decoder.final_layernorm.weight": Source(("model.norm.weight",), "whole"),
            "output_layer.weight": Source(("lm_head.weight",), "vocabulary"),
        }

    def adapt(self, chunks: list["GPTModel"]) -> list["GPTModel"]:
        """Megatron's flags carry only the factor of Llama 3's four RoPE settings."""
        rope = self.config.rope_parameters
        if rope.get("rope_type") == "llama3":
            exponents = torch.arange(0, self.head_dim, 2, dtype=torch.float32) / self.head_dim
            plain = 1.0 / rope["rope_theta"] ** exponents
            for rotary in (chunk.rotary_pos_emb for chunk in chunks):
                rotary.inv_freq = rotary._apply_scaling(plain, **{name: rope[name] for name in _LLAMA3_ROPE})
        return chunks
