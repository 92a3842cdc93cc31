"""Model families, one file each. `--rl-model-family file.py:Class` adds one from outside the package."""

from pathlib import Path

from megatron_rl.errors import UserError, located
from megatron_rl.loading import load_object
from megatron_rl.models.families.base import Family, Source
from megatron_rl.models.families.deepseek_v3 import DeepseekV3
from megatron_rl.models.families.gemma3 import Gemma3, Gemma3Text
from megatron_rl.models.families.glm4_moe import Glm4Moe
from megatron_rl.models.families.gpt_oss import GptOss
from megatron_rl.models.families.llama import Llama
from megatron_rl.models.families.mistral import Mistral
from megatron_rl.models.families.nemotron_h import NemotronH
from megatron_rl.models.families.qwen2 import Qwen2
from megatron_rl.models.families.qwen3 import Qwen3
from megatron_rl.models.families.qwen3_5 import Qwen35, Qwen35MoeText, Qwen35Text
from megatron_rl.models.families.qwen3_moe import Qwen3Moe
from megatron_rl.models.families.qwen3_next import Qwen3Next
from megatron_rl.models.families.qwen3_vl import Qwen3VL
from megatron_rl.models.families.smolvlm import SmolVLM

__all__ = ["Family", "Llama", "Mistral", "NemotronH", "Qwen2", "Qwen3", "Qwen3Moe", "SmolVLM", "Source"]

BUILT_IN: list[type[Family]] = [
    *(Llama, Mistral, NemotronH, Qwen2, Qwen3, Qwen3Moe, Qwen3Next, Qwen35, Qwen35Text, Qwen35MoeText),
    *(GptOss, Gemma3, Gemma3Text, Glm4Moe, DeepseekV3, SmolVLM, Qwen3VL),
]


def by_model_type(users_family: str | None = None) -> dict[str, type[Family]]:
    """The user's family, given by its import path, outranks a built-in one."""
    families = [*BUILT_IN, load_family(users_family)] if users_family else BUILT_IN
    return {model_type: family for family in families for model_type in family.model_types}


def load_family(name: str) -> type[Family]:
    with located("--rl-model-family"):
        family = load_object(name, Path.cwd())
        if not (isinstance(family, type) and issubclass(family, Family)):
            raise UserError(f"{name} is no family; subclass Family or Llama, from megatron_rl.models.families")
        if isinstance(family.model_types, str) or not family.model_types:
            raise UserError(f'{name} lists no model_types; set them as in model_types = ("my_model",)')
    return family
