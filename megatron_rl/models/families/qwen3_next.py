"""Qwen3-Next: a Qwen3.5 with experts, whose gated delta layers store their projections by key head."""

import torch

from megatron_rl.models.families.base import Source
from megatron_rl.models.families.qwen3_5 import Qwen35MoeText, Qwen35Text


class Qwen3Next(Qwen35MoeText):
    model_types = ("qwen3_next",)
    fixed = Qwen35Text.fixed
    stacking = None

    def delta_projection(self) -> dict[str, Source]:
        heads, parts = self.config.linear_num_key_heads, [self.delta_sizes[:4], self.delta_sizes[4:]]

        def by_part(sizes: tuple[int, ...]) -> torch.Tensor:
            by_head = torch.arange(sum(sizes)).view(heads, -1)
            return torch.cat([part.flatten() for part in by_head.split([size // heads for size in sizes], dim=1)])

        sources = ["linear_attn.in_proj_qkvz", "linear_attn.in_proj_ba"]
        return self.in_layers("self_attention.in_proj", sources, "rows", parts, dict(enumerate(map(by_part, parts))))
