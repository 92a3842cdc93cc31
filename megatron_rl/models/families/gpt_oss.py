"""gpt-oss: attention sinks, a window in every other layer, YaRN, and experts with biases and a clamped activation."""

from megatron_rl.models.families.base import Source
from megatron_rl.models.families.llama import Llama
from megatron_rl.models.stacked_experts import Stacking


class GptOss(Llama):
    model_types = ("gpt_oss",)
    fixed = {"swiglu_alpha": 1.702, "attention_bias": True}
    stacking = Stacking(is_transposed=True, is_interleaved=True)

    def flags(self) -> dict[str, object]:
        config = self.config
        return super().flags() | {
            "softmax_type": "learnable",
            "swiglu": False,
            "quick_geglu": True,  # x·sigmoid(1.702 x)
            "bias_gelu_fusion": False,  # Megatron's fused form clamps before it adds the bias
            "glu_linear_offset": 1.0,
            "activation_func_clamp_value": getattr(config, "swiglu_limit", 7.0),
            "num_experts": config.num_local_experts,
            "moe_layer_freq": 1,
            "moe_ffn_hidden_size": config.intermediate_size,
            "moe_router_topk": config.num_experts_per_tok,
            "moe_router_score_function": "softmax",
            "moe_router_pre_softmax": False,
        }

    def bias_flags(self) -> dict[str, object]:
        return {"add_bias_linear": True, "add_qkv_bias": True}

    def tensors(self) -> dict[str, Source]:
        sinks = Source((f"{self.layer_prefix}.self_attn.sinks",), "rows")
        return super().tensors() | {
            "decoder.layers.{}.self_attention.core_attention.softmax_offset": sinks,
            **self.in_layers("mlp.router", ["mlp.router"], "whole"),
            **self.expert_tensors(),
        }
