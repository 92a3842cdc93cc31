"""Qwen3: a Llama with a norm on each head's queries and keys."""

from megatron_rl.models.families.base import Source
from megatron_rl.models.families.llama import Llama


class Qwen3(Llama):
    model_types: tuple[str, ...] = ("qwen3",)

    def flags(self) -> dict[str, object]:
        return super().flags() | {"qk_layernorm": True}

    def tensors(self) -> dict[str, Source]:
        return super().tensors() | {
            **self.in_layers("self_attention.q_layernorm", ["self_attn.q_norm"], "whole"),
            **self.in_layers("self_attention.k_layernorm", ["self_attn.k_norm"], "whole"),
        }
