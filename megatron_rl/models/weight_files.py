"""A model's tensors, and any peft adapter's, from whichever of its files transformers would read."""

import functools
import math
import pickle
import re
from collections.abc import Collection
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from megatron_rl.digests import digest
from megatron_rl.errors import UserError
from megatron_rl.models.model_files import ADAPTER_CONFIG, ModelFiles

SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
IN_TRANSFORMERS_ORDER = (SINGLE_FILE, INDEX_FILE, "pytorch_model.bin", "pytorch_model.bin.index.json")
HEAD = "lm_head.weight"
_TENSORS_FOR_A_FINGERPRINT = 64
_STACKED_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up_proj|up_proj|down_proj)")
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_ADAPTER_NAME = re.compile(
    r"(.+?)(?:\.base_layer)?\.(weight|bias|lora_[AB]\.weight|lora_embedding_[AB]|lora_magnitude_vector)"
)
_NOT_A_SUM = ("alora_invocation_tokens", "layer_replication", "target_parameters", "use_qalora", "arrow_config")
_CHANGES_THE_BASE = re.compile("pissa|olora|corda|loftq|lora_ga")


class _Place(NamedTuple):
    file: str
    name: str
    expert: int | None = None
    half: int | None = None


class WeightFiles:
    """Under the names that releases use. Each file is fetched when a tensor in it is asked for."""

    def __init__(self, files: ModelFiles, candidates: tuple[str, ...], root: str = "", experts: int = 0) -> None:
        """The first of `candidates` that exists is read. `root` is what all names but the head's start with."""
        self._files, self._root, self._experts = files, root, experts
        self.first_file = next(filter(files.path, candidates), None)
        self._pickled: tuple[str, dict[str, Tensor]] = ("", {})

    @functools.cached_property
    def places(self) -> dict[str, _Place]:
        if self.first_file is None:
            return {}
        if self.first_file.endswith(".json"):
            stored = (self._files.json(self.first_file) or {}).get("weight_map") or {}
        else:
            stored = dict.fromkeys(self._names_in(self.first_file), self.first_file)
        has_root = any(name.startswith(self._root) for name in stored)
        places = {}
        for name, file in stored.items():
            # A base model is saved without the root, and transformers' own modules call every root "model".
            own = name if has_root or name == HEAD else self._root + name.removeprefix("model.")
            if stacked := _STACKED_EXPERTS.fullmatch(own):
                halves = {"gate_proj": 0, "up_proj": 1} if stacked[2] == "gate_up_proj" else {stacked[2]: None}
                for expert, (part, half) in ((e, each) for e in range(self._experts) for each in halves.items()):
                    places[f"{stacked[1]}.{expert}.{part}.weight"] = _Place(file, name, expert, half)
            else:
                places[own] = _Place(file, name)
        return places

    def tensor(self, name: str, rows: int | None = None) -> Tensor:
        """With `rows`, no more than its first."""
        if (place := self.places.get(name)) is None:
            raise UserError(f"model {self._files.name} lacks the tensor {name}; its config and weights must match")
        try:
            if place.file.endswith(".bin"):
                return _part(self._unpickled(place.file)[place.name], place, rows)
            with safe_open(self._path(place.file), framework="pt") as file:
                is_whole = place.expert is None and (rows is None or not file.get_slice(place.name).get_shape())
                return file.get_tensor(place.name) if is_whole else _part(file.get_slice(place.name), place, rows)
        except (SafetensorError, KeyError, IndexError) as error:
            raise self._damaged(f"{name} from ", place.file, error) from error

    def fingerprint(self) -> str:
        """A digest of the first numbers of tensors from all over the model, however its files are cut."""
        names = sorted(self.places)[:: -(-len(self.places) // _TENSORS_FOR_A_FINGERPRINT) or 1]
        return digest([self.tensor(name, rows=2).flatten()[:1024].float().numpy().tobytes() for name in names])

    def _names_in(self, file: str) -> list[str]:
        if file.endswith(".bin"):
            return list(self._unpickled(file))
        try:
            with safe_open(self._path(file), framework="pt") as opened:
                return list(opened.keys())
        except SafetensorError as error:
            raise self._damaged("", file, error) from error

    def _unpickled(self, file: str) -> dict[str, Tensor]:
        if self._pickled[0] != file:
            try:
                self._pickled = file, torch.load(self._path(file), "cpu", weights_only=True, mmap=True)
            except (RuntimeError, OSError, pickle.UnpicklingError) as error:
                raise self._damaged("", file, error) from error
        return self._pickled[1]

    def _path(self, file: str) -> str:
        if (path := self._files.path(file)) is None:
            raise UserError(f"model {self._files.name} lacks its weight file {file}; copy or download it again")
        return str(path)

    def _damaged(self, what: str, file: str, error: Exception) -> UserError:
        return UserError(f"cannot read {what}{self._path(file)} ({error!s:.200}); copy or download it again")


def _part(stored: Tensor, place: _Place, rows: int | None) -> Tensor:
    if place.expert is not None:
        stored = stored[place.expert] if place.half is None else stored[place.expert].chunk(2)[place.half]
    return stored if rows is None and isinstance(stored, Tensor) else stored[:rows]


class StartingAdapter:
    """A LoRA adapter that comes with the starting model. It is merged into each tensor as that is read."""

    def __init__(self, files: ModelFiles, root: str, tensors: Collection[str]) -> None:
        """`tensors` are the names of the model's own, and `root` is what they start with."""
        self._files, self._config = files, files.json(ADAPTER_CONFIG) or {}
        if (kind := self._config.get("peft_type")) != "LORA":
            raise self._refusal(f"is of type {kind}")
        if key := next(filter(self._config.get, _NOT_A_SUM), None):
            raise self._refusal(f"sets {key}")
        if _CHANGES_THE_BASE.match(str(self._config.get("init_lora_weights"))):
            raise self._refusal(f"was initialised with {self._config['init_lora_weights']}")
        self._weights = WeightFiles(files, _ADAPTER_FILES)
        if not self._weights.places:
            raise UserError(
                f"model {files.name} has {ADAPTER_CONFIG} but no {_ADAPTER_FILES[0]}; add one, or remove the other"
            )
        self._parts: dict[str, dict[str, str]] = {}
        """By module, the stored name of each of its parts."""
        for stored in self._weights.places:
            found = _ADAPTER_NAME.fullmatch(re.sub(r"^model\.", root, stored.removeprefix("base_model.model.")))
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
