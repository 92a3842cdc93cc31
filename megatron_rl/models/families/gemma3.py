"""Gemma 3, for text: norms after attention and the MLP too, windows with a RoPE of their own, scaled embeddings."""

import copy
import functools
import re
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_rl.models.families.base import Source
from megatron_rl.models.families.qwen3 import Qwen3
from megatron_rl.models.families.wrapper import Wrapper
from megatron_rl.models.rope import kind_of, rope_of

if TYPE_CHECKING:
    from megatron.core.models.gpt import GPTModel
    from megatron.core.transformer import TransformerConfig

type _Output = tuple[Tensor, None]
"""Of attention or the MLP, which have no bias left to add."""


class Gemma3Text(Qwen3):
    model_types = ("gemma3_text",)
    activation = "gelu_pytorch_tanh"
    fixed = {
        "hidden_activation": activation,
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
        "use_bidirectional_attention": False,
    }

    def flags(self) -> dict[str, object]:
        # --swiglu stands for a gated MLP, and `configure` gives it its activation.
        return super().flags() | {"layernorm_zero_centered_gamma": True}

    def rope_flags(self) -> dict[str, object]:
        for layer_type in set(self.config.layer_types):
            kind_of(self.config.rope_parameters[layer_type])
        return {
            "position_embedding_type": "rope",
            "rotary_base": self.config.rope_parameters[self.config.layer_types[-1]]["rope_theta"],
            "rotary_percent": 1.0,
            "rotary_interleaved": False,
            "rotary_seq_len_interpolation_factor": None,
            "use_rope_scaling": False,
        }

    def tensors(self) -> dict[str, Source]:
        return super().tensors() | {
            **self.in_layers("post_self_attn_layernorm", ["post_attention_layernorm"], "whole"),
            **self.in_layers("pre_mlp_layernorm", ["pre_feedforward_layernorm"], "whole"),
            **self.in_layers("post_mlp_layernorm", ["post_feedforward_layernorm"], "whole"),
        }

    def configure(self, config: "TransformerConfig") -> None:
        config.softmax_scale = self.config.query_pre_attn_scalar**-0.5
        # Only Megatron's fused form is the approximation by tanh.
        config.activation_func, config.bias_activation_fusion = F.gelu, True

    def adapt(self, chunks: list["GPTModel"]) -> list["GPTModel"]:
        from megatron_rl.models.spec import norm_for  # it imports Megatron

        for chunk in chunks:
            if chunk.pre_process:
                # Transformers rounds the factor to the model's dtype.
                factor = torch.tensor(self.config.hidden_size**0.5, dtype=chunk.config.params_dtype, device="cpu")
                chunk.embedding.word_embeddings.register_forward_hook(functools.partial(_scaled, factor.item()))
            self._give_each_layer_its_rope(chunk)
            for layer in chunk.decoder.layers:
                like = layer.self_attention.q_layernorm.weight
                for name, block in (("self_attn", layer.self_attention), ("mlp", layer.mlp)):
                    norm = norm_for(chunk.config)(chunk.config, self.config.hidden_size, self.config.rms_norm_eps)
                    layer.add_module(f"post_{name}_layernorm", norm.to(like.device, like.dtype))
                    block.register_forward_hook(functools.partial(_normed, norm))
        return chunks

    def _give_each_layer_its_rope(self, chunk: "GPTModel") -> None:
        for layer_type in set(self.config.layer_types):
            rope, table = rope_of(self.config, self.head_dim, layer_type), copy.copy(chunk.rotary_pos_emb)
            table.inv_freq = rope.frequencies
            for layer in chunk.decoder.layers:
                if self.config.layer_types[layer.layer_number - 1] == layer_type:
                    layer.self_attention.own_angles = functools.partial(table, packed_seq=True)
                    layer.self_attention.core_attention.amplify(rope.gain, slice(None))

    def tensor_name(self, stored: str) -> str:
        return re.sub(r"^language_model\.", "", stored)


class Gemma3(Wrapper):
    """From 4B on, as released. Its vision tower is carried along, and sees nothing."""

    model_types = ("gemma3",)
    language_models = {"gemma3_text": Gemma3Text}
    companions = ("preprocessor_config.json", "processor_config.json")  # vLLM does not start without them

    def tensor_name(self, stored: str) -> str:
        name = re.sub(r"^language_model\.(?=lm_head)", "", stored)
        return re.sub(r"^language_model\.model\.", self.language_root, name)


def _scaled(factor: float, embedding: nn.Module, tokens: object, output: Tensor) -> Tensor:
    return output * factor


def _normed(norm: nn.Module, block: nn.Module, inputs: object, output: _Output) -> _Output:
    return norm(output[0]), None
