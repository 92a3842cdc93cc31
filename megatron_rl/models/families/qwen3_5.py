"""Qwen3.5, whose config 3.6 and 3.8 share: gated delta layers between gated attention, with or without experts."""

import re
from collections.abc import Mapping

import torch

from megatron_rl.errors import UserError
from megatron_rl.models.families.base import Source
from megatron_rl.models.families.qwen3 import Qwen3
from megatron_rl.models.families.qwen3_moe import expert_flags
from megatron_rl.models.families.qwen_vision import QwenVision
from megatron_rl.models.families.wrapper import Wrapper
from megatron_rl.models.stacked_experts import Stacking

_SIZES = ("conv_kernel_dim", "key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads")


class Qwen35Text(Qwen3):
    model_types: tuple[str, ...] = ("qwen3_5_text",)
    fixed: Mapping[str, object] = {"attn_output_gate": True, "sliding_window": None}
    has_partial_rope = True  # for text, its three axes of position are equal, which makes it plain RoPE

    def flags(self) -> dict[str, object]:
        config, recurrent = self.config, self.layers_of_type("linear_attention")
        if config.linear_num_value_heads % config.linear_num_key_heads:
            raise UserError("its linear_num_key_heads does not divide its linear_num_value_heads")
        if (gate := getattr(config, "output_gate_type", None)) not in (None, "silu", "swish"):  # vLLM reads it
            raise UserError(f"its output_gate_type is {gate}, which is not implemented; use a model with swish")
        return super().flags() | {
            "layernorm_zero_centered_gamma": True,
            "attention_output_gate": True,
            "linear_attention_freq": recurrent if any(recurrent) else None,
            **{f"linear_{size}": getattr(config, f"linear_{size}") for size in _SIZES},
        }

    def tensors(self) -> dict[str, Source]:
        config, delta = self.config, f"{self.layer_prefix}.linear_attn"
        # Each head's gate follows its query. Megatron wants a group's queries, and then their gates.
        rows = torch.arange(2 * config.num_attention_heads * self.head_dim)
        order = rows.view(config.num_key_value_heads, -1, 2, self.head_dim).transpose(1, 2).flatten()
        projections = [f"self_attn.{x}_proj" for x in "qkv"]
        return super().tensors() | {
            **self.in_layers("self_attention.linear_qkv", projections, "qkv", orders={0: order}),
            **self.delta_projection(),
            **self.in_layers("self_attention.conv1d", ["linear_attn.conv1d"], "rows", [self.delta_sizes[:3]]),
            "decoder.layers.{}.self_attention.dt_bias": Source((f"{delta}.dt_bias",), "rows"),
            "decoder.layers.{}.self_attention.A_log": Source((f"{delta}.A_log",), "rows"),
            "decoder.layers.{}.self_attention.out_norm.scale": Source((f"{delta}.norm.weight",), "whole"),
            **self.in_layers("self_attention.out_proj", ["linear_attn.out_proj"], "columns"),
        }

    @property
    def delta_sizes(self) -> tuple[int, ...]:
        """The rows of the queries, keys, values, output gate, write strength and decay."""
        config, heads = self.config, self.config.linear_num_value_heads
        keys, values = config.linear_num_key_heads * config.linear_key_head_dim, heads * config.linear_value_head_dim
        return keys, keys, values, values, heads, heads

    def delta_projection(self) -> dict[str, Source]:
        sizes, sources = self.delta_sizes, [f"linear_attn.in_proj_{part}" for part in ("qkv", "z", "b", "a")]
        return self.in_layers("self_attention.in_proj", sources, "rows", [sizes[:3], sizes[3:4], sizes[4:5], sizes[5:]])

    def tensor_name(self, stored: str) -> str:
        return re.sub(r"^model\.language_model\.", "model.", stored)

    def carries(self, name: str) -> bool:
        return name.startswith(("mtp.", "model.visual."))


class Qwen35MoeText(Qwen35Text):
    model_types: tuple[str, ...] = ("qwen3_5_moe_text",)
    fixed: Mapping[str, object] = {
        **Qwen35Text.fixed,
        "mlp_only_layers": None,
        "decoder_sparse_step": 1,
        "norm_topk_prob": True,
    }
    stacking: Stacking | None = Stacking()
    adapts_mlps_beside_experts = True

    def flags(self) -> dict[str, object]:
        shared = self.config.shared_expert_intermediate_size
        return super().flags() | {
            **expert_flags(self.config),
            "moe_shared_expert_intermediate_size": shared,
            "moe_shared_expert_gate": True,
        }

    def tensors(self) -> dict[str, Source]:
        gate = Source((f"{self.layer_prefix}.mlp.shared_expert_gate.weight",), "whole")
        return super().tensors() | {
            **self.in_layers("mlp.router", ["mlp.gate"], "whole"),
            **self.expert_tensors(),
            **self.mlp_tensors("mlp.shared_experts", "mlp.shared_expert"),
            "decoder.layers.{}.mlp.shared_experts.gate_weight": gate,
        }


class Qwen35(Wrapper):
    """As released, with a vision tower."""

    model_types = ("qwen3_5", "qwen3_5_moe")
    vision_tower = QwenVision
    language_models = {"qwen3_5_text": Qwen35Text, "qwen3_5_moe_text": Qwen35MoeText}
