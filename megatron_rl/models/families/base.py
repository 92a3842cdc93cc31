"""What a model family declares: how its config becomes Megatron's flags, and where each of its tensors goes."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from transformers import AutoConfig, PreTrainedConfig

from megatron_rl.models.vision import VisionTower

if TYPE_CHECKING:
    from megatron.core.models.gpt import GPTModel

type Split = Literal["whole", "vocabulary", "rows", "columns", "qkv"]

EMBEDDING = "embedding.word_embeddings.weight"


@dataclass(frozen=True)
class Source:
    """The Hugging Face tensors that make one Megatron parameter. The same table serves import and export."""

    names: tuple[str, ...]
    split: Split
    """How tensor parallelism cuts it. `rows` cuts each tensor and stacks the pieces; `qkv` first interleaves queries,
    keys and values by query group."""
    parts: Sequence[Sequence[int]] = ()
    """If the tensors are themselves fused, the number of rows in each part of each. A part is cut like a tensor."""


class Family(abc.ABC):
    """One is made for each model that is opened. To refuse a config, raise `UserError` from `flags`."""

    model_types: tuple[str, ...] = ()
    """The values of `model_type`, in config.json, that it reads."""
    layer_prefix = "model.layers.{}"
    """What the names of a layer's tensors begin with."""
    float32_tensors: tuple[str, ...] = ()
    """Tensors whose names end like this are exported in float32, whatever the others' dtype."""
    vision_tower: type[VisionTower] | None = None

    def __init__(self, raw_config: dict[str, object]) -> None:
        self.config: PreTrainedConfig = AutoConfig.for_model(**raw_config)
        """The language model's."""

    def flags(self) -> dict[str, object]:
        """Megatron's arguments, by their names in its namespace. Those left out keep the run's values."""
        config = self.config
        return {
            "num_layers": config.num_hidden_layers,
            "hybrid_layer_pattern": None,
            "hidden_size": config.hidden_size,
            "ffn_hidden_size": config.intermediate_size,
            "num_attention_heads": config.num_attention_heads,
            "group_query_attention": True,
            "num_query_groups": getattr(config, "num_key_value_heads", config.num_attention_heads),
            "kv_channels": self.head_dim,
            "normalization": "RMSNorm",
            "qk_layernorm": False,
            "vocab_size": config.vocab_size,
            "num_experts": None,
            "untie_embeddings_and_output_weights": not config.tie_word_embeddings,
        }

    @abc.abstractmethod
    def tensors(self) -> dict[str, Source]:
        """By Megatron's parameter name. `{}` stands for the layer's number, and then the expert's."""

    def adapt(self, chunks: list["GPTModel"]) -> list["GPTModel"]:
        """Set on Megatron's new model chunks whatever its flags cannot say. The weights are loaded afterwards."""
        return chunks

    def lora_targets(self) -> list[str]:
        """The short names of the modules that can take adapters. In a model with experts, only attention's can."""
        attention = self.linear_modules("self_attention")
        return attention if self.flags()["num_experts"] else attention + self.linear_modules("mlp")

    def module_name(self, stored: str) -> str:
        """What transformers, and so peft, calls a module that has this name in the weight files."""
        return stored

    @property
    def head_dim(self) -> int:
        return getattr(self.config, "head_dim", None) or self.config.hidden_size // self.config.num_attention_heads

    def in_layers(
        self, module: str, sources: list[str], split: Split, parts: Sequence[Sequence[int]] = ()
    ) -> dict[str, Source]:
        """The entries of `tensors` for the weight and bias of one of Megatron's modules, in every layer."""
        weights = tuple(f"{self.layer_prefix}.{source}.weight" for source in sources)
        biases = tuple(f"{self.layer_prefix}.{source}.bias" for source in sources)
        return {
            f"decoder.layers.{{}}.{module}.weight": Source(weights, split, parts),
            # A module that is cut by columns adds its bias once.
            f"decoder.layers.{{}}.{module}.bias": Source(biases, "whole" if split == "columns" else split, parts),
        }

    def linear_modules(self, block: str) -> list[str]:
        """The short names, such as `q_proj`, of the linear modules in Megatron's `self_attention` or `mlp`."""
        sources = [source for name, source in self.tensors().items() if f".{block}." in name and ".linear_" in name]
        return list(dict.fromkeys(name.split(".")[-2] for source in sources for name in source.names))
