"""GLM-4.5: partial RoPE, dense first layers, and then shared experts beside a sigmoid router with a bias."""

import re
from collections.abc import Mapping

from megatron_rl.errors import UserError
from megatron_rl.models.families.base import Source
from megatron_rl.models.families.llama import Llama

_ROUTER_BIAS = "e_score_correction_bias"


class Glm4Moe(Llama):
    model_types: tuple[str, ...] = ("glm4_moe",)
    float32_tensors = (_ROUTER_BIAS,)  # its differences are too fine for bf16
    fixed: Mapping[str, object] = {
        "norm_topk_prob": True,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "moe_layer_freq": 1,
        "sliding_window": None,
    }
    has_partial_rope = True
    adapts_mlps_beside_experts = True

    def flags(self) -> dict[str, object]:
        return super().flags() | {"qk_layernorm": getattr(self.config, "use_qk_norm", False), **self._expert_flags()}

    def bias_flags(self) -> dict[str, object]:
        return {"add_bias_linear": False, "add_qkv_bias": self.config.attention_bias}

    def _expert_flags(self) -> dict[str, object]:
        config, chosen = self.config, self.config.num_experts_per_tok
        if self.config.model_type == "glm4_moe_lite":
            sparse = [int(kind == "sparse") for kind in config.mlp_layer_types]
        else:
            sparse = [int(layer >= config.first_k_dense_replace) for layer in range(config.num_hidden_layers)]
        if not any(sparse):
            return {}
        if chosen == 1:
            raise UserError("its num_experts_per_tok is 1, whose weight Megatron does not normalise; use one with more")
        is_grouped = (config.topk_group or 1) < (config.n_group or 1)
        if is_grouped and chosen // config.topk_group != 2:
            raise UserError(
                f"its topk_group is {config.topk_group} for {chosen} experts a token, so Megatron would not rank a "
                "group by its best two; use a model with two experts a token for each chosen group"
            )
        return {
            "num_experts": config.n_routed_experts,
            "moe_layer_freq": 1 if all(sparse) else sparse,
            "moe_ffn_hidden_size": config.moe_intermediate_size,
            "moe_shared_expert_intermediate_size": config.moe_intermediate_size * config.n_shared_experts or None,
            "moe_router_topk": chosen,
            "moe_router_score_function": "sigmoid",
            "moe_router_enable_expert_bias": True,
            "moe_router_topk_scaling_factor": config.routed_scaling_factor,
            "moe_router_num_groups": config.n_group if is_grouped else None,
            "moe_router_group_topk": config.topk_group if is_grouped else None,
        }

    def tensors(self) -> dict[str, Source]:
        bias = Source((f"{self.layer_prefix}.mlp.gate.{_ROUTER_BIAS}",), "whole")
        return super().tensors() | {
            **self.in_layers("self_attention.q_layernorm", ["self_attn.q_norm"], "whole"),
            **self.in_layers("self_attention.k_layernorm", ["self_attn.k_norm"], "whole"),
            **self.in_layers("mlp.router", ["mlp.gate"], "whole"),
            "decoder.layers.{}.mlp.router.expert_bias": bias,
            **self.expert_tensors(),
            **self.mlp_tensors("mlp.shared_experts", "mlp.shared_experts"),
        }

    def carries(self, name: str) -> bool:
        """The layers after the last predict further tokens."""
        found = re.match(r"model\.layers\.(\d+)\.", name)
        return found is not None and int(found[1]) >= self.config.num_hidden_layers
