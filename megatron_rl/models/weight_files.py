"""A model's tensors, from whichever of its files transformers would read, under the names that releases use."""

import functools
import pickle
import re
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from megatron_rl.digests import digest
from megatron_rl.errors import UserError
from megatron_rl.models.model_files import ModelFiles

SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
IN_TRANSFORMERS_ORDER = (SINGLE_FILE, INDEX_FILE, "pytorch_model.bin", "pytorch_model.bin.index.json")
HEAD = "lm_head.weight"
_TENSORS_FOR_A_FINGERPRINT = 64
_STACKED_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up_proj|up_proj|down_proj)")


class _Place(NamedTuple):
    file: str
    name: str
    expert: int | None = None
    half: int | None = None


class WeightFiles:
    """Each file is fetched when a tensor in it is asked for."""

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
