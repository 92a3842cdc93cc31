"""A peft LoRA adapter that comes with the starting model. It is merged into each tensor as that is read."""

import math
import re
from collections.abc import Collection

import torch
from torch import Tensor

from megatron_rl.digests import digest
from megatron_rl.errors import UserError
from megatron_rl.models.model_files import ADAPTER_CONFIG, ModelFiles
from megatron_rl.models.weight_files import WeightFiles

_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_NAME = re.compile(r"(.+?)(?:\.base_layer)?\.(weight|bias|lora_[AB]\.weight|lora_embedding_[AB]|lora_magnitude_vector)")
_NOT_A_SUM = ("alora_invocation_tokens", "layer_replication", "target_parameters", "use_qalora", "arrow_config")
_CHANGES_THE_BASE = re.compile("pissa|olora|corda|loftq|lora_ga")


class StartingAdapter:
    def __init__(self, files: ModelFiles, root: str, tensors: Collection[str]) -> None:
        """`tensors` are the names of the model's own, and `root` is what they start with."""
        self._files, self._config = files, files.json(ADAPTER_CONFIG) or {}
        if (kind := self._config.get("peft_type")) != "LORA":
            raise self._refusal(f"is of type {kind}")
        if key := next(filter(self._config.get, _NOT_A_SUM), None):
            raise self._refusal(f"sets {key}")
        if _CHANGES_THE_BASE.match(str(self._config.get("init_lora_weights"))):
            raise self._refusal(f"was initialised with {self._config['init_lora_weights']}")
        self._weights = WeightFiles(files, _FILES)
        if not self._weights.places:
            raise UserError(f"model {files.name} has {ADAPTER_CONFIG} but no {_FILES[0]}; add one, or remove the other")
        self._parts: dict[str, dict[str, str]] = {}
        """By module, the stored name of each of its parts."""
        for stored in self._weights.places:
            found = _NAME.fullmatch(re.sub(r"^model\.", root, stored.removeprefix("base_model.model.")))
            if found is None or f"{found[1]}.{'bias' if found[2] == 'bias' else 'weight'}" not in tensors:
                raise self._refusal(f"has {stored}")
            self._parts.setdefault(found[1], {})[found[2]] = stored

    def changes(self, name: str) -> bool:
        return name.rpartition(".")[0] in self._parts

    def apply(self, name: str, base: Tensor) -> Tensor:
        module, _, kind = name.rpartition(".")
        parts = {part: self._weights.tensor(stored).float() for part, stored in self._parts.get(module, {}).items()}
        weight = parts.get(kind, base)  # a module that was trained whole
        down, up = (parts.get(f"lora_{x}.weight", parts.get(f"lora_embedding_{x}")) for x in "AB")
        if kind != "weight" or (down is None and up is None):
            return weight
        try:
            assert down is not None and up is not None
            is_embedding = "lora_embedding_A" in parts
            merged = (weight.T if is_embedding else weight).float() + self._scale(module, len(down)) * up @ down
        except (AssertionError, RuntimeError):
            raise UserError(f"the adapter in {self._files.name} does not fit {name}; it is another model's") from None
        if (magnitude := parts.get("lora_magnitude_vector")) is not None:  # DoRA
            merged = merged * (magnitude.flatten() / torch.linalg.norm(merged, dim=1))[:, None]
        return merged.T if is_embedding else merged

    def fingerprint(self) -> str:
        return digest([self._weights.fingerprint(), [self._scale(module, 2) for module in sorted(self._parts)]])

    def _scale(self, module: str, rank: int) -> float:
        patterns = (self._config.get("alpha_pattern") or {}).items()
        own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
        alpha = next(own, self._config.get("lora_alpha", 8))
        return alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)

    def _refusal(self, cause: str) -> UserError:
        return UserError(
            f"the adapter in {self._files.name} {cause}, which cannot be merged here; merge it with peft's "
            "merge_and_unload, and pass the result"
        )
