"""Nemotron-H: a hybrid, in which each layer is one of Mamba-2, attention, an MLP and experts."""

import math
import re

from megatron_rl.errors import UserError
from megatron_rl.models.families.base import EMBEDDING, Family, Source

_ROUTER_BIAS = "e_score_correction_bias"
_FIXED_IN_MEGATRON = {
    "mlp_hidden_act": "relu2",
    "mamba_hidden_act": "silu",
    "conv_kernel": 4,
    "use_conv_bias": True,
    "use_bias": False,
    "mlp_bias": False,
    "layer_norm_epsilon": 1e-5,
    "time_step_limit": [0.0, math.inf],
}
_FIXED_FOR_EXPERTS = {"n_group": 1, "norm_topk_prob": True, "moe_latent_size": None}


class NemotronH(Family):
    model_types = ("nemotron_h",)
    layer_prefix = "backbone.layers.{}"
    float32_tensors = (_ROUTER_BIAS,)  # its differences are too fine for bf16

    def flags(self) -> dict[str, object]:
        config, pattern = self.config, self.config.hybrid_override_pattern
        for name, wanted in (_FIXED_IN_MEGATRON | (_FIXED_FOR_EXPERTS if "E" in pattern else {})).items():
            value = getattr(config, name)
            if (list(value) if isinstance(value, tuple) else value) != wanted:
                raise UserError(f"its {name} is {value}; use a model with {wanted}")
        return super().flags() | {
            "num_layers": len(pattern),
            "hybrid_layer_pattern": pattern,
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
            **(self._expert_flags() if "E" in pattern else {}),
        }

    def _expert_flags(self) -> dict[str, object]:
        config = self.config
        if config.num_experts_per_tok == 1:
            raise UserError("it weights a token's single expert by 1, and Megatron by its score; use a model with more")
        return {
            "num_experts": config.n_routed_experts,
            "moe_layer_freq": [int(layer == "E") for layer in config.hybrid_override_pattern],
            "moe_ffn_hidden_size": config.moe_intermediate_size,
            "moe_shared_expert_intermediate_size": config.moe_shared_expert_intermediate_size,
            "moe_router_topk": config.num_experts_per_tok,
            "moe_router_score_function": "sigmoid",
            "moe_router_enable_expert_bias": True,
            "moe_router_topk_scaling_factor": config.routed_scaling_factor,
        }

    def tensors(self) -> dict[str, Source]:
        heads, mixer = self.config.mamba_num_heads, f"{self.layer_prefix}.mixer"
        inner, keys = heads * self.config.mamba_head_dim, self.config.n_groups * self.config.ssm_state_size
        x_b_c = (inner, keys, keys)
        return {
            EMBEDDING: Source(("backbone.embeddings.weight",), "vocabulary"),
            **self.in_layers("norm", ["norm"], "whole"),
            **self.in_layers("mixer.in_proj", ["mixer.in_proj"], "rows", [(inner, *x_b_c, heads)]),  # z, x, B, C, dt
            "decoder.layers.{}.mixer.conv1d_weight": Source((f"{mixer}.conv1d.weight",), "rows", [x_b_c]),
            "decoder.layers.{}.mixer.conv1d_bias": Source((f"{mixer}.conv1d.bias",), "rows", [x_b_c]),
            "decoder.layers.{}.mixer.dt_bias": Source((f"{mixer}.dt_bias",), "rows"),
            "decoder.layers.{}.mixer.A_log": Source((f"{mixer}.A_log",), "rows"),
            "decoder.layers.{}.mixer.D": Source((f"{mixer}.D",), "rows"),
            **self.in_layers("mixer.norm", ["mixer.norm"], "rows"),
            **self.in_layers("mixer.out_proj", ["mixer.out_proj"], "columns"),
            **self.in_layers("input_layernorm", ["norm"], "whole"),
            **self.in_layers("self_attention.linear_qkv", [f"mixer.{x}_proj" for x in "qkv"], "qkv"),
            **self.in_layers("self_attention.linear_proj", ["mixer.o_proj"], "columns"),
            **self.in_layers("pre_mlp_layernorm", ["norm"], "whole"),
            **self._mlp("mlp", "mixer"),
            **self._mlp("mlp.experts.local_experts.{}", "mixer.experts.{}"),
            **self._mlp("mlp.shared_experts", "mixer.shared_experts"),
            **self.in_layers("mlp.router", ["mixer.gate"], "whole"),
            "decoder.layers.{}.mlp.router.expert_bias": Source((f"{mixer}.gate.{_ROUTER_BIAS}",), "whole"),
            "decoder.final_norm.weight": Source(("backbone.norm_f.weight",), "whole"),
            "output_layer.weight": Source(("lm_head.weight",), "vocabulary"),
        }

    def _mlp(self, module: str, source: str) -> dict[str, Source]:
        up = self.in_layers(f"{module}.linear_fc1", [f"{source}.up_proj"], "rows")
        return up | self.in_layers(f"{module}.linear_fc2", [f"{source}.down_proj"], "columns")

    def module_name(self, stored: str) -> str:
        return re.sub(r"^backbone\.", "model.", stored)
