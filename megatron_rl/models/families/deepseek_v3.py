"""DeepSeek-V3, Kimi-K2 and GLM-4.7-Flash: GLM-4.5's experts, with latent attention."""

import math
from typing import TYPE_CHECKING

from megatron_rl.errors import UserError
from megatron_rl.models.families.base import Source
from megatron_rl.models.families.glm4_moe import Glm4Moe
from megatron_rl.models.rope import rope_of

if TYPE_CHECKING:
    from megatron.core.models.gpt import GPTModel
    from megatron.core.transformer import TransformerConfig


class DeepseekV3(Glm4Moe):
    model_types = ("deepseek_v3", "kimi_k2", "glm4_moe_lite")
    fixed = {**Glm4Moe.fixed, "attention_bias": False, "partial_rotary_factor": 1.0}
    has_partial_rope = False

    def __init__(self, raw_config: dict[str, object]) -> None:
        # Kimi-K2's own code is DeepSeek's under another name.
        super().__init__(
            raw_config | {"model_type": "deepseek_v3"} if raw_config["model_type"] == "kimi_k2" else raw_config
        )

    @property
    def head_dim(self) -> int:
        return self.config.qk_nope_head_dim + self.config.qk_rope_head_dim

    def flags(self) -> dict[str, object]:
        config = self.config
        if config.num_key_value_heads != config.num_attention_heads:
            raise UserError("its num_key_value_heads is not its num_attention_heads, as latent attention needs")
        return super().flags() | {
            "multi_latent_attention": True,
            "cache_mla_latents": True,
            "group_query_attention": False,
            "q_lora_rank": config.q_lora_rank,
            "kv_lora_rank": config.kv_lora_rank,
            "qk_head_dim": config.qk_nope_head_dim,
            "qk_pos_emb_head_dim": config.qk_rope_head_dim,
            "v_head_dim": config.v_head_dim,
            "attention_latent_norm_epsilon": 1e-6,  # in transformers, whatever rms_norm_eps is
        }

    def tensors(self) -> dict[str, Source]:
        shared = {name: source for name, source in super().tensors().items() if ".self_attention." not in name}
        if self.config.q_lora_rank is None:
            queries = self.in_layers("self_attention.linear_q_proj", ["self_attn.q_proj"], "rows")
        else:
            queries = {
                **self.in_layers("self_attention.linear_q_down_proj", ["self_attn.q_a_proj"], "whole"),
                **self.in_layers("self_attention.q_layernorm", ["self_attn.q_a_layernorm"], "whole"),
                **self.in_layers("self_attention.linear_q_up_proj", ["self_attn.q_b_proj"], "rows"),
            }
        return shared | {
            **queries,
            **self.in_layers("self_attention.linear_kv_down_proj", ["self_attn.kv_a_proj_with_mqa"], "whole"),
            **self.in_layers("self_attention.kv_layernorm", ["self_attn.kv_a_layernorm"], "whole"),
            **self.in_layers("self_attention.linear_kv_up_proj", ["self_attn.kv_b_proj"], "rows"),
            **self.in_layers("self_attention.linear_proj", ["self_attn.o_proj"], "columns"),
        }

    def configure(self, config: "TransformerConfig") -> None:
        rope, sharpening = self.config.rope_parameters, 1.0
        if rope.get("rope_type", "default") != "default" and rope["factor"] > 1:
            sharpening += 0.1 * (rope.get("mscale_all_dim") or 0) * math.log(rope["factor"])
        config.softmax_scale = sharpening**2 / math.sqrt(self.head_dim)

    def adapt(self, chunks: list["GPTModel"]) -> list["GPTModel"]:
        rope = rope_of(self.config, self.config.qk_rope_head_dim)
        for layer in (layer for chunk in chunks for layer in chunk.decoder.layers):
            layer.self_attention.set_rope(rope, bool(self.config.rope_interleave))
        return chunks
