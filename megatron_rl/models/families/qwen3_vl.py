"""Qwen3-VL: a Qwen3, with or without experts, under Qwen's vision tower."""

from collections.abc import Mapping

from megatron_rl.models.families.qwen3 import Qwen3
from megatron_rl.models.families.qwen3_moe import Qwen3Moe
from megatron_rl.models.families.qwen_vision import QwenVision
from megatron_rl.models.families.wrapper import Wrapper
from megatron_rl.models.stacked_experts import Stacking


class _Text(Qwen3):
    fixed: Mapping[str, object] = {"sliding_window": None}


class _MoeText(Qwen3Moe):
    fixed: Mapping[str, object] = {**_Text.fixed, "norm_topk_prob": True}

    def __init__(self, raw_config: dict[str, object]) -> None:
        super().__init__(raw_config)
        self.stacking = Stacking(hidden_size=self.config.hidden_size)  # releases are transposed, and later saves not


class Qwen3VL(Wrapper):
    model_types = ("qwen3_vl", "qwen3_vl_moe")
    vision_tower = QwenVision
    language_models = {"qwen3_vl_text": _Text, "qwen3_vl_moe_text": _MoeText}
