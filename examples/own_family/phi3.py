"""Phi-3 and Phi-4, which the package does not ship: --rl-model-family examples/own_family/phi3.py:Phi3"""

from megatron_rl.models.families import Llama, Source


class Phi3(Llama):
    """A Llama whose projections are stored fused, and whose RoPE may turn only a part of each head."""

    model_types = ("phi3",)

    def flags(self) -> dict[str, object]:
        return super().flags() | {"rotary_percent": self.config.rope_parameters["partial_rotary_factor"]}

    def tensors(self) -> dict[str, Source]:
        queries = self.config.num_attention_heads * self.head_dim
        keys = self.config.num_key_value_heads * self.head_dim
        mlp = self.config.intermediate_size
        return super().tensors() | {
            **self.in_layers("self_attention.linear_qkv", ["self_attn.qkv_proj"], "qkv", parts=[(queries, keys, keys)]),
            **self.in_layers("mlp.linear_fc1", ["mlp.gate_up_proj"], "rows", parts=[(mlp, mlp)]),
        }
