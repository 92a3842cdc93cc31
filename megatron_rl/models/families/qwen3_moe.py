"""Qwen3-MoE: a Qwen3 with experts in some or all of its layers."""

from transformers import PreTrainedConfig

from megatron_rl.models.families.base import Source
from megatron_rl.models.families.qwen3 import Qwen3


class Qwen3Moe(Qwen3):
    model_types: tuple[str, ...] = ("qwen3_moe",)

    def flags(self) -> dict[str, object]:
        return super().flags() | expert_flags(self.config)

    def tensors(self) -> dict[str, Source]:
        return super().tensors() | self.in_layers("mlp.router", ["mlp.gate"], "whole") | self.expert_tensors()


def expert_flags(config: PreTrainedConfig) -> dict[str, object]:
    """Qwen3.5's config has none of the keys that have defaults here."""
    dense, step = getattr(config, "mlp_only_layers", ()), getattr(config, "decoder_sparse_step", 1)
    sparse = [int(layer not in dense and (layer + 1) % step == 0) for layer in range(config.num_hidden_layers)]
    return {
        "num_experts": config.num_experts,
        "moe_layer_freq": 1 if all(sparse) else sparse,
        "moe_ffn_hidden_size": config.moe_intermediate_size,
        "moe_router_topk": config.num_experts_per_tok,
        "moe_router_score_function": "softmax",
        # A softmax over the chosen experts alone is the full softmax, renormalised over them.
        "moe_router_pre_softmax": not getattr(config, "norm_topk_prob", True),
    }
