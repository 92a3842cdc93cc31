"""Qwen3-MoE: a Qwen3 with experts in some or all of its layers."""

from megatron_rl.models.families.base import Source
from megatron_rl.models.families.qwen3 import Qwen3


class Qwen3Moe(Qwen3):
    model_types = ("qwen3_moe",)

    def flags(self) -> dict[str, object]:
        config = self.config
        sparse = [
            int(layer not in config.mlp_only_layers and (layer + 1) % config.decoder_sparse_step == 0)
            for layer in range(config.num_hidden_layers)
        ]
        return super().flags() | {
            "num_experts": config.num_experts,
            "moe_layer_freq": 1 if all(sparse) else sparse,
            "moe_ffn_hidden_size": config.moe_intermediate_size,
            "moe_router_topk": config.num_experts_per_tok,
            "moe_router_score_function": "softmax",
            # A softmax over the chosen experts alone is the full softmax, renormalised over them.
            "moe_router_pre_softmax": not config.norm_topk_prob,
        }

    def tensors(self) -> dict[str, Source]:
        expert, source = "mlp.experts.local_experts.{}", "mlp.experts.{}"
        return super().tensors() | {
            **self.in_layers("mlp.router", ["mlp.gate"], "whole"),
            **self.in_layers(f"{expert}.linear_fc1", [f"{source}.gate_proj", f"{source}.up_proj"], "rows"),
            **self.in_layers(f"{expert}.linear_fc2", [f"{source}.down_proj"], "columns"),
        }
