"""What a model family declares: how its config becomes Megatron's flags, and where each of its tensors goes."""

import abc
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig

from megatron_rl.errors import UserError
from megatron_rl.models.stacked_experts import Stacking
from megatron_rl.models.vision import VisionTower

if TYPE_CHECKING:
    from megatron.core.models.gpt import GPTModel
    from megatron.core.transformer import TransformerConfig

type Split = Literal["whole", "vocabulary", "rows", "columns", "qkv"]

EMBEDDING = "embedding.word_embeddings.weight"
WINDOW_FLAGS = ("window_size", "window_attn_skip_freq")
_FIXED_FOR_ALL = {"is_causal": True, "per_layer_config": None}


@dataclass(frozen=True)
class Source:
    """The Hugging Face tensors that make one Megatron parameter. The same table serves import and export."""

    names: tuple[str, ...]
    split: Split
    """How tensor parallelism cuts it. `rows` cuts each tensor and stacks the pieces; `qkv` first interleaves queries,
    keys and values by query group."""
    parts: Sequence[Sequence[int]] = ()
    """If the tensors are themselves fused, the number of rows in each part of each. A part is cut like a tensor."""
    orders: Mapping[int, Tensor] = field(default_factory=dict)
    """By a tensor's place in `names`, the order in which its rows are taken, before all of the above."""


class Family(abc.ABC):
    """One is made for each model that is opened. To refuse a config, raise `UserError` from `flags`."""

    model_types: tuple[str, ...] = ()
    """The values of `model_type`, in config.json, that it reads."""
    layer_prefix = "model.layers.{}"
    """What the names of a layer's tensors begin with."""
    float32_tensors: tuple[str, ...] = ()
    """Tensors whose names end like this are exported in float32, whatever the others' dtype."""
    vision_tower: type[VisionTower] | None = None
    companions: tuple[str, ...] = ()
    """Further files that an export has as they are."""
    stacking: Stacking | None = None
    """Set if its releases keep a layer's experts in one tensor. Exports then do so too."""
    adapts_mlps_beside_experts = False
    """Whether LoRA's `all-linear` takes in the dense MLPs and shared experts of a model with experts."""
    fixed: Mapping[str, object] = {}
    """Config keys that change the arithmetic, each with the one value that is implemented."""
    small_sizes: Mapping[str, object] = {}
    """For `megatron-rl rehearse`: small values for any sizes in its config that no built-in family has."""

    def __init__(self, raw_config: dict[str, object]) -> None:
        self.config: PreTrainedConfig = AutoConfig.for_model(**raw_config)
        """The language model's."""
        self.check_fixed(raw_config)

    def check_fixed(self, raw_config: Mapping[str, object]) -> None:
        """As written: transformers drops some of these keys, and passes over others that vLLM reads."""
        for key, wanted in {**_FIXED_FOR_ALL, **self.fixed}.items():
            if ((value := raw_config.get(key, wanted)) or None) != (wanted or None):
                raise UserError(f"its {key} is {value!s:.80}, which is not implemented; use a model with {wanted}")

    def flags(self) -> dict[str, object]:
        """Megatron's arguments, by their names in its namespace. Those left out keep the run's values."""
        config = self.config
        return {
            "num_layers": config.num_hidden_layers,
            "hybrid_layer_pattern": None,
            "hidden_size": config.hidden_size,
            "ffn_hidden_size": getattr(config, "intermediate_size", None) or config.moe_intermediate_size,
            "num_attention_heads": config.num_attention_heads,
            "group_query_attention": True,
            "num_query_groups": getattr(config, "num_key_value_heads", config.num_attention_heads),
            "kv_channels": self.head_dim,
            "normalization": "RMSNorm",
            "qk_layernorm": False,
            "vocab_size": config.vocab_size,
            "num_experts": None,
            "untie_embeddings_and_output_weights": not config.tie_word_embeddings,
            **self.window_flags(),
        }

    def window_flags(self) -> dict[str, object]:
        """From `sliding_window`, which holds for every layer unless there are `layer_types`."""
        if not (window := getattr(self.config, "sliding_window", None)):
            return {}
        slides = [1] * self.config.num_hidden_layers
        if getattr(self.config, "layer_types", None):
            slides = self.layers_of_type("sliding_attention")
        # Megatron counts the keys before the query's own.
        return {"window_size": (window - 1, 0), "window_attn_skip_freq": slides} if any(slides) else {}

    def layers_of_type(self, kind: str) -> list[int]:
        """1 for each layer of this one of the `layer_types`, and 0 for full attention."""
        if others := set(self.config.layer_types) - {kind, "full_attention"}:
            raise UserError(f"its layer_types has {min(others)}, which is not implemented for this model_type")
        return [int(each == kind) for each in self.config.layer_types]

    @abc.abstractmethod
    def tensors(self) -> dict[str, Source]:
        """By Megatron's parameter name. `{}` stands for the layer's number, and then the expert's."""

    def configure(self, config: "TransformerConfig") -> None:  # noqa: B027
        """Set in Megatron's config whatever has no flag. The model is built afterwards."""

    def adapt(self, chunks: list["GPTModel"]) -> list["GPTModel"]:
        """Set on Megatron's new model chunks whatever its flags cannot say. The weights are loaded afterwards."""
        return chunks

    def lora_targets(self) -> list[str]:
        """The short names of the modules that `all-linear` stands for. The routed experts are never among them."""
        has_mlps = self.adapts_mlps_beside_experts or not self.flags()["num_experts"]
        return self.linear_modules("self_attention") + (self.linear_modules("mlp") if has_mlps else [])

    def tensor_name(self, stored: str) -> str:
        """What `tensors` calls one that has this name in the files. An export keeps the files' names."""
        return stored

    def carries(self, name: str) -> bool:
        """Whether a tensor is not trained, and goes into an export as it is."""
        return False

    def module_name(self, stored: str) -> str:
        """What transformers, and so peft, calls a module that has this name in the weight files."""
        return stored

    @property
    def head_dim(self) -> int:
        return getattr(self.config, "head_dim", None) or self.config.hidden_size // self.config.num_attention_heads

    def in_layers(
        self,
        module: str,
        sources: list[str],
        split: Split,
        parts: Sequence[Sequence[int]] = (),
        orders: Mapping[int, Tensor] | None = None,
    ) -> dict[str, Source]:
        """The entries of `tensors` for the weight and bias of one of Megatron's modules, in every layer."""
        weights = tuple(f"{self.layer_prefix}.{source}.weight" for source in sources)
        biases = tuple(f"{self.layer_prefix}.{source}.bias" for source in sources)
        return {
            f"decoder.layers.{{}}.{module}.weight": Source(weights, split, parts, orders or {}),
            # A module that is cut by columns adds its bias once.
            f"decoder.layers.{{}}.{module}.bias": Source(
                biases, "whole" if split == "columns" else split, parts, orders or {}
            ),
        }

    def linear_modules(self, block: str) -> list[str]:
        """The short names, such as `q_proj`, of the linear modules in Megatron's `self_attention` or `mlp`."""
        is_linear = re.compile(rf"\.{block}\.(.*\.)?(linear_\w+|in_proj|out_proj)\.").search
        sources = [source for name, source in self.tensors().items() if is_linear(name)]
        return list(dict.fromkeys(name.split(".")[-2] for source in sources for name in source.names))
