"""Qwen2 and Qwen2.5: a Llama with biases on queries, keys and values."""

from megatron_rl.models.families.llama import Llama


class Qwen2(Llama):
    model_types: tuple[str, ...] = ("qwen2",)

    def flags(self) -> dict[str, object]:
        return super().flags() | {"add_qkv_bias": True}
