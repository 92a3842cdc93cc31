"""A language model inside a larger one, such as a vision-language model, whose config has it as `text_config`."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING

from transformers import AutoConfig

from megatron_rl.errors import UserError
from megatron_rl.models.families.base import Family, Source

if TYPE_CHECKING:
    from megatron.core.models.gpt import GPTModel
    from megatron.core.transformer import TransformerConfig


class Wrapper(Family):
    language_models: Mapping[str, type[Family]] = {}
    """By the `model_type` of the `text_config`."""
    language_root = "model.language_model."
    """It takes the place of `model.` in the names of the language model's tensors."""

    def __init__(self, raw_config: dict[str, object]) -> None:
        written = raw_config.get("text_config")
        written = dict(written) if isinstance(written, dict) else {}
        whole = AutoConfig.for_model(**raw_config)
        text = whole.text_config.to_dict() | {"tie_word_embeddings": whole.tie_word_embeddings}
        if (kind := text["model_type"]) not in self.language_models:
            raise UserError(f"its language model is a {kind}; use one of {', '.join(self.language_models)}")
        self.language = self.language_models[kind](text)
        self.language.check_fixed(written)
        self.config, self.float32_tensors = self.language.config, self.language.float32_tensors
        self.stacking = self.language.stacking

    def flags(self) -> dict[str, object]:
        return self.language.flags()

    def tensors(self) -> dict[str, Source]:
        return {
            own: dataclasses.replace(
                source, names=tuple(name.replace("model.", self.language_root, 1) for name in source.names)
            )
            for own, source in self.language.tensors().items()
        }

    def configure(self, config: "TransformerConfig") -> None:
        self.language.configure(config)

    def adapt(self, chunks: list["GPTModel"]) -> list["GPTModel"]:
        return self.language.adapt(chunks)

    def lora_targets(self) -> list[str]:
        return self.language.lora_targets()

    def carries(self, name: str) -> bool:
        return not name.startswith((self.language_root, "lm_head."))
