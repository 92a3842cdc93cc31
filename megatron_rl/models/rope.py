"""RoPE's frequencies, from a transformers config."""

from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from megatron_rl.errors import UserError

_KINDS = ("default", "linear", "llama3", "yarn")  # the others change with a sequence's length


class Rope(NamedTuple):
    frequencies: Tensor
    """One for each pair of columns that is rotated."""
    gain: float = 1.0
    """YaRN multiplies the rotated columns of queries and of keys by one factor. This is its square, which the queries
    take alone."""


def kind_of(parameters: dict[str, object]) -> str:
    if (kind := str(parameters.get("rope_type", "default"))) not in _KINDS:
        raise UserError(f"it scales RoPE by {kind}; use a model whose rope_type is one of {', '.join(_KINDS)}")
    if parameters.get("llama_4_scaling_beta"):
        raise UserError("it sets llama_4_scaling_beta, which is not implemented; use a model without it")
    return kind


def rope_of(config: PreTrainedConfig, columns: int, layer_type: str | None = None) -> Rope:
    """`layer_type` is for a config that has settings for each kind of layer."""
    parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    with torch.device("cpu"):
        if (kind := kind_of(parameters)) == "default":
            return Rope(1.0 / parameters["rope_theta"] ** (torch.arange(0, columns, 2, dtype=torch.float32) / columns))
        frequencies, factor = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
    if 2 * len(frequencies) != columns:
        raise UserError(f"its partial_rotary_factor rotates {2 * len(frequencies)} columns, and its heads {columns}")
    return Rope(frequencies, factor**2)


def yarn_flags(config: PreTrainedConfig) -> dict[str, object]:
    """No layer reads this one. In a checkpoint, it says that the flags alone do not describe the model."""
    rope = config.rope_parameters
    factor = rope.get("factor") or config.max_position_embeddings / rope["original_max_position_embeddings"]
    return {"rotary_scaling_factor": float(factor)}
