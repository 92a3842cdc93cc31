"""A model's tensors, and any peft adapter's, from whichever of its files transformers would read."""

import functools
import math
import pickle
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from megatron_rl.digests import digest
from megatron_rl.errors import UserError
from megatron_rl.models import peft_experts
from megatron_rl.models.model_files import ADAPTER_CONFIG, ModelFiles
from megatron_rl.models.quantised_files import Quantisation, dequantised, pair_with_scales
from megatron_rl.models.stacked_experts import Slot, Stacking, slots_in

SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
IN_TRANSFORMERS_ORDER = (SINGLE_FILE, INDEX_FILE, "pytorch_model.bin", "pytorch_model.bin.index.json")
HEAD, SCORE_HEAD = "lm_head.weight", "score.weight"
_TENSORS_FOR_A_FINGERPRINT = 64
_LANGUAGE_ROOT = "model.language_model."
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_ADAPTER_NAME = re.compile(
    r"(.+?)(?:\.base_layer)?\.(weight|bias|lora_[AB]\.weight|lora_embedding_[AB]|lora_magnitude_vector)"
)
_NOT_A_SUM = ("alora_invocation_tokens", "layer_replication", "use_qalora", "arrow_config")
_CHANGES_THE_BASE = re.compile("pissa|olora|corda|loftq|lora_ga")


class _Place(NamedTuple):
    name: str
    scales: str | None
    """Both as stored."""
    slot: Slot | None = None


@dataclass(frozen=True)
class Storage:
    """How a model's files differ from one plain tensor under each of its names."""

    root: str = ""
    """What all names but the head's start with."""
    rename: Callable[[str], str] = str
    experts: int = 0
    stacking: Stacking = Stacking()  # noqa: RUF009
    quantisation: Quantisation | None = None


class WeightFiles:
    """Under the names that the family uses. Each file is fetched when a tensor in it is asked for."""

    def __init__(self, files: ModelFiles, candidates: tuple[str, ...], storage: Storage | None = None) -> None:
        """The first of `candidates` that exists is read."""
        self._files, self._storage = files, storage or Storage()
        self.first_file = next(filter(files.path, candidates), None)
        self._pickled: tuple[str, dict[str, Tensor]] = ("", {})

    @functools.cached_property
    def places(self) -> dict[str, _Place]:
        storage, places = self._storage, dict[str, _Place]()
        stored = {storage.rename(name): _Place(*pair) for name, pair in pair_with_scales(self._file_of).items()}
        has_root = any(name.startswith(storage.root) for name in stored)
        for name, place in stored.items():
            # A base model is saved without the root, and transformers' own modules call every root "model".
            own = name if has_root or name in (HEAD, SCORE_HEAD) else storage.root + name.removeprefix("model.")
            slots = slots_in(own, storage.experts)
            places |= {single: place._replace(slot=slot) for single, slot in slots.items()} or {own: place}
        return places

    @functools.cached_property
    def renamed(self) -> dict[str, str]:
        """The stored name of each tensor that the family calls otherwise."""
        names = ((self._storage.rename(name), name) for name in pair_with_scales(self._file_of))
        return {own: name for own, name in names if own != name}

    def tensor(self, name: str, rows: int | None = None) -> Tensor:
        """With `rows`, no more than its first."""
        if (place := self.places.get(name)) is None:
            raise UserError(f"model {self._files.name} lacks the tensor {name}; its config and weights must match")
        stacking, quantisation = self._storage.stacking, self._storage.quantisation
        part = place.slot.expert if place.slot else slice(rows) if rows and not place.scales else None
        values, scales = self._read(place.name, part), self._read(place.scales, part) if place.scales else None
        try:
            tensor = dequantised(values, scales, quantisation)
        except UserError as error:
            raise UserError(f"model {self._files.name}: {place.name} {error}; use its files as released") from None
        if place.slot is not None:
            if values.dtype == torch.uint8:  # MXFP4 keeps its blocks along the inputs, however the others lie
                stacking = replace(stacking, is_transposed=False)
            tensor = stacking.take(tensor, place.slot.half)
        return tensor[:rows] if tensor.ndim else tensor

    def turned_as_stored(self, name: str, tensor: Tensor) -> Tensor:
        """A stacked tensor of experts, the way round that these files have it."""
        place = self.places.get(next(iter(slots_in(name, 1)), ""))
        if self._storage.stacking.hidden_size is None or place is None or place.slot is None:
            return tensor
        return tensor if self._read(place.name, 0).shape == tensor.shape[1:] else tensor.mT

    def _read(self, stored: str, part: int | slice | None) -> Tensor:
        file = self._file_of[stored]
        try:
            if file.endswith(".bin"):
                tensor = self._unpickled(file)[stored]
                return tensor if part is None or not tensor.ndim else tensor[part]
            with safe_open(self._path(file), framework="pt") as opened:
                is_whole = part is None or not opened.get_slice(stored).get_shape()
                return opened.get_tensor(stored) if is_whole else opened.get_slice(stored)[part]
        except (SafetensorError, KeyError, IndexError) as error:
            raise self._damaged(f"{stored} from ", file, error) from error

    @functools.cached_property
    def _file_of(self) -> dict[str, str]:
        if self.first_file is None:
            return {}
        if self.first_file.endswith(".json"):
            return (self._files.json(self.first_file) or {}).get("weight_map") or {}
        return dict.fromkeys(self._names_in(self.first_file), self.first_file)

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


class StartingAdapter:
    """A LoRA adapter that comes with the starting model. It is merged into each tensor as that is read."""

    def __init__(self, files: ModelFiles, storage: Storage, tensors: Collection[str]) -> None:
        """`tensors` are the names of the model's own."""
        self._files, self._config, self._storage = files, files.json(ADAPTER_CONFIG) or {}, storage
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
        # AutoModelForCausalLM takes the language model out of a larger one, so its adapter has shorter names.
        is_of_the_text = any(name.startswith("base_model.model.model.layers.") for name in self._weights.places)
        is_wrapped = any(name.startswith(_LANGUAGE_ROOT) for name in tensors)
        self._root = _LANGUAGE_ROOT if is_wrapped and is_of_the_text else storage.root
        in_the_model = (
            re.sub(r"^model\.", self._root, each.removeprefix("base_model.model.")) for each in self._weights.places
        )
        names = dict(zip(in_the_model, self._weights.places, strict=True))
        self._slots: dict[str, tuple[str, Slot]] = {}
        """By the name of an expert's weight, that of the stacked tensor that has an adapter, and its place there."""
        self._stacked_parts = functools.lru_cache(2)(self._read_parts)  # a layer's experts are read one after another
        self._take_stacked(names, tensors)
        for name, stored in names.items():
            found = _ADAPTER_NAME.fullmatch(name)
            if found is None or f"{found[1]}.{'bias' if found[2] == 'bias' else 'weight'}" not in tensors:
                raise self._refusal(f"has {stored}")
            self._parts.setdefault(found[1], {})[found[2]] = stored

    def _take_stacked(self, names: dict[str, str], tensors: Collection[str]) -> None:
        """Moves the adapters of stacked experts out of `names`, which has the stored name of each part."""
        targets = self._config.get("target_parameters") or ()
        if other := next((each for each in targets if not peft_experts.TARGET.fullmatch(each)), None):
            raise self._refusal(f"has {other} in its target_parameters")
        endings = tuple("." + re.sub(r"^model\.", self._root, each) for each in targets)
        for experts in {
            name.removesuffix(".lora_A.weight") for name in names if name.endswith(".experts.lora_A.weight")
        }:
            first = "gate_up_proj" if f"{experts}.0.gate_proj.weight" in tensors else "up_proj"
            chosen = [f"{experts}.{part}" for part in (first, "down_proj") if f".{experts}.{part}".endswith(endings)]
            for stacked, wrapper in peft_experts.wrappers(experts, chosen).items():
                slots = slots_in(stacked, self._storage.experts)
                parts = [part for part in ("lora_A.weight", "lora_B.weight") if f"{wrapper}.{part}" in names]
                if slots and all(name in tensors for name in slots):
                    self._parts[stacked] = {part: names.pop(f"{wrapper}.{part}") for part in parts}
                    self._slots |= {name: (stacked, slot) for name, slot in slots.items()}

    def _read_parts(self, module: str) -> dict[str, Tensor]:
        return {part: self._weights.tensor(stored).float() for part, stored in self._parts.get(module, {}).items()}

    def _apply_to_expert(self, name: str, base: Tensor) -> Tensor:
        stacked, slot = self._slots[name]
        parts, stacking = self._stacked_parts(stacked), replace(self._storage.stacking, is_transposed=False)
        try:
            pair = parts["lora_A.weight"], parts["lora_B.weight"]
            down, up = peft_experts.of_one_expert(*pair, slot.expert, self._storage.experts)
            return base.float() + self._scale(stacked, len(down)) * stacking.take(up, slot.half) @ down
        except (KeyError, RuntimeError):
            raise self._misfit(name) from None

    def changes(self, name: str) -> bool:
        return name.rpartition(".")[0] in self._parts

    def apply(self, name: str, base: Tensor) -> Tensor:
        if name in self._slots:
            return self._apply_to_expert(name, base)
        module, _, kind = name.rpartition(".")
        parts = self._read_parts(module)
        weight = parts.get(kind, base)  # a module that was trained whole
        down, up = (parts.get(f"lora_{x}.weight", parts.get(f"lora_embedding_{x}")) for x in "AB")
        if kind != "weight" or (down is None and up is None):
            return weight
        try:
            assert down is not None and up is not None
            is_embedding = "lora_embedding_A" in parts
            merged = (weight.T if is_embedding else weight).float() + self._scale(module, len(down)) * up @ down
        except (AssertionError, RuntimeError):
            raise self._misfit(name) from None
        if (magnitude := parts.get("lora_magnitude_vector")) is not None:  # DoRA
            merged = merged * (magnitude.flatten() / torch.linalg.norm(merged, dim=1))[:, None]
        return merged.T if is_embedding else merged

    def fingerprint(self) -> str:
        return digest([self._weights.fingerprint(), [self._scale(module, 2) for module in sorted(self._parts)]])

    def _scale(self, module: str, rank: int) -> float:
        patterns = (self._config.get("alpha_pattern") or {}).items()
        names = module, module.replace(self._root, "model.", 1)
        own = (alpha for key, alpha in patterns if any(re.fullmatch(rf"(.*\.)?({key})", name) for name in names))
        alpha = next(own, self._config.get("lora_alpha", 8))
        return alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)

    def _misfit(self, name: str) -> UserError:
        return UserError(f"the adapter in {self._files.name} does not fit {name}; it is another model's")

    def _refusal(self, cause: str) -> UserError:
        return UserError(
            f"the adapter in {self._files.name} {cause}, which cannot be merged here; merge it with peft's "
            "merge_and_unload, and pass the result"
        )
