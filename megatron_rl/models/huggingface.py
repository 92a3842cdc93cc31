"""A Hugging Face model, in a folder or on the Hub: its config, stop tokens and tensors."""

import dataclasses
import difflib
import functools
import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_rl.digests import digest
from megatron_rl.errors import UserError, describe
from megatron_rl.jsonl import JsonObject
from megatron_rl.models.families import BUILT_IN, by_model_type
from megatron_rl.models.families.base import EMBEDDING, WINDOW_FLAGS, Family, Source
from megatron_rl.models.model_files import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG, ModelFiles
from megatron_rl.models.quantised_files import CONFIG_KEY, Quantisation
from megatron_rl.models.stacked_experts import Stacking
from megatron_rl.models.vision import ImageSettings, VisionTower
from megatron_rl.models.weight_files import (
    HEAD,
    IN_TRANSFORMERS_ORDER,
    INDEX_FILE,
    SCORE_HEAD,
    SINGLE_FILE,
    StartingAdapter,
    Storage,
    WeightFiles,
)
from megatron_rl.storage.state import Identity

_UNTIED = "untie_embeddings_and_output_weights"
_SCORE_BIAS = "score.bias"


class HuggingFaceModel:
    """Making one reads its config alone. Its tensors are those that `from_pretrained` gives, an adapter's included."""

    def __init__(self, name: str, users_family: str | None = None, images: ImageSettings | None = None) -> None:
        """`users_family` is the value of `--rl-model-family`."""
        self.name, self.files, self._images = name, ModelFiles(name), images or ImageSettings()
        raw = self.files.base.json(CONFIG)
        if raw is None:
            if not self.files.base.is_local:
                raise UserError(f"model {self.files.base.name} not found, on the Hub or in its cache; check the name")
            raise UserError(f"model {name} has no {CONFIG}; give a folder written by save_pretrained")
        self.raw_config = {key: value for key, value in raw.items() if key != CONFIG_KEY}
        self.length_limit: int | None = None
        """For a run that began without the model's sliding window, which is the same for sequences that fit in it."""
        model_type, families = raw.get("model_type"), by_model_type(users_family)
        if model_type not in families:
            raise UserError(
                f"model {name} has the unsupported architecture {model_type!r}; use one of {', '.join(families)}, "
                "your own with --rl-model-family, or Megatron's architecture flags with --pretrained-checkpoint"
            )
        try:
            self.quantisation = Quantisation.of(raw)
            self.family = families[model_type](json.loads(json.dumps(self.raw_config), object_hook=_as_float))
            self.config, self._sources = self.family.config, self.family.tensors()
            self.flags: dict[str, Any] = self.family.flags()
            self._has_tied_config, self._embedding = not self.flags[_UNTIED], self._sources[EMBEDDING].names[0]
        except Exception as error:  # transformers' config checks share no base class
            if families[model_type] in BUILT_IN or isinstance(error, UserError):
                raise UserError(f"model {name} has an unsupported config: {error}") from error
            raise UserError(f"--rl-model-family {users_family} {describe(error)}; correct it for {name}") from error
        self._root = self._embedding.partition(".")[0] + "."

    def source(self, name: str, numbers: Sequence[object]) -> Source:
        """The tensors behind Megatron's parameter `name`, with the layer's and expert's `numbers` for its `{}`."""
        if name not in self._sources:
            is_users = type(self.family) not in BUILT_IN
            remedy = "remove the flag that adds it" + (", or add it to the family's tensors" if is_users else "")
            raise UserError(f"the Hugging Face model has no place for {name}; {remedy}")
        general = self._sources[name]
        return dataclasses.replace(general, names=tuple(each.format(*numbers) for each in general.names))

    @functools.cached_property
    def vision(self) -> VisionTower | None:
        """None if it reads only text."""
        return self.family.vision_tower(self, self._images) if self.family.vision_tower else None

    def with_vision_tower(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """The tensors, and then those that they lack of the source's untrained ones: its vision tower, and whatever
        else the family carries. For one rank to call."""
        tower = self.vision.weights if self.vision and not self.vision.is_on_demand else {}
        missing = dict.fromkeys([*tower, *self._carried])
        for name, tensor in tensors:
            missing.pop(name, None)
            yield name, tensor
        for name in missing:
            yield name, tower[name] if name in tower else self.tensor(name)

    def as_stored(
        self, tensors: Iterable[tuple[str, Tensor]], stacks_on: torch.device | str = "cpu"
    ) -> Iterator[tuple[str, Tensor]]:
        """Named and stacked as in the source's files. A layer's experts must all be among the tensors, or none."""
        weights = self._weights
        if self.family.stacking and self.flags["num_experts"]:
            single = {name for name, place in weights.places.items() if place.slot is None}
            tensors = self.family.stacking.stack(tensors, self.flags["num_experts"], single.__contains__, stacks_on)
            tensors = ((name, weights.turned_as_stored(name, tensor)) for name, tensor in tensors)
        return ((weights.renamed.get(name, name), tensor) for name, tensor in tensors)

    @functools.cached_property
    def _carried(self) -> list[str]:
        return list(filter(self.family.carries, self._weights.places))

    @functools.cached_property
    def stop_tokens(self) -> set[int]:
        """The stop tokens of the generation config, or without one those of the model's config."""
        # A wrapper's come before its text model's.
        own = self.raw_config.get("eos_token_id") or getattr(self.config, "eos_token_id", None)
        ids = self.json(GENERATION_CONFIG).get("eos_token_id", own)
        return {ids} if isinstance(ids, int) else set(ids or ())

    @functools.cached_property
    def companion_files(self) -> dict[str, bytes]:
        """What an export carries along: the tokenizer, processor, generation config and the config's own code."""
        copied = self.contents(GENERATION_CONFIG, *self.family.companions)
        processor = self.vision.processor_files() if self.vision else {}
        return copied | self.files.tokenizer_contents() | self.files.base.code(CONFIG) | processor

    @property
    def has_post_norms(self) -> bool:
        """Whether a layer's attention and MLP each have a norm after them too."""
        return any("post_mlp_layernorm" in name for name in self._sources)

    def check_flags(self, known: Collection[str]) -> None:
        """Megatron would pass over an argument that a family has misspelled."""
        if unknown := next((name for name in self.flags if name not in known), None):
            family, close = type(self.family).__name__, difflib.get_close_matches(unknown, known, n=1)
            fix = f"did you mean {close[0]}?" if close else "use a name in Megatron's namespace"
            raise UserError(f"the family {family} sets {unknown!r}, which Megatron lacks; {fix}")

    def check_length(self, length: int) -> None:
        if self.length_limit is not None and length > self.length_limit:
            raise UserError(
                f"the run began without the sliding window of {self.name}, so its sequences cannot reach {length}; "
                f"pass --inference-max-seq-length {self.length_limit}, or start a new run from its export"
            )

    def check_has_weights(self) -> None:
        if self._weights.first_file is None:
            raise UserError(f"model {self.name} has no {SINGLE_FILE}; save it again with save_pretrained")

    def has_score_head(self) -> bool:
        """Whether it is a classifier, such as an exported critic. Refuses a head that is not hidden → 1, unbiased."""
        places, kinds = self._weights.places, self.raw_config.get("architectures") or ()
        if SCORE_HEAD not in places:
            if kind := next((kind for kind in kinds if kind.endswith("Classification")), None):
                raise UserError(f"model {self.name} is a {kind} without {SCORE_HEAD}; give one that has its head")
            return False
        if (labels := len(self._weights.tensor(SCORE_HEAD))) != 1:
            raise UserError(f"the head of {self.name} has {labels} labels; give a model with one")
        if _SCORE_BIAS in places and self._weights.tensor(_SCORE_BIAS).any():
            raise UserError(f"the head of {self.name} has a bias, which is not implemented; remove {_SCORE_BIAS}")
        return True

    def prepare_export(self) -> None:
        """Read now what an export needs of the source, which may be gone by the last step."""
        _ = self.companion_files, self._weights.renamed, self._carried

    def untie_a_head_of_its_own(self) -> None:
        """Whatever the config says, transformers keeps a head that differs from the embedding."""
        _ = self.stop_tokens, self.files.of_tokenizer  # a cache that has the weights is taken to have these
        if self._has_tied_config and self._weights.places:
            is_adapted = self.adapter and any(map(self.adapter.changes, (HEAD, self._embedding)))
            if is_adapted or {HEAD, self._embedding} <= self._weights.places.keys():
                self._tie(torch.equal(self.tensor(HEAD).float(), self.tensor(self._embedding).float()))

    def read_as_before(self, run: Identity) -> str | None:
        """Go on as a run began that an earlier release started. Says how that differs from transformers' reading."""
        differences, fingerprint = [], run.models.get("starting model")
        if self.adapter or (self._weights.first_file == SINGLE_FILE and self.files.base.path(INDEX_FILE)):
            plain = self._weight_files(self.files, INDEX_FILE, SINGLE_FILE)
            if self.fingerprint() != fingerprint and plain.fingerprint() == fingerprint:
                differences.append("without its adapter" if self.adapter else "from the files in its index")
                self._weights, self.adapter = plain, None
        if run.architecture.get(_UNTIED) is False and self._has_tied_config and self.flags[_UNTIED]:
            differences.append(f"without its own {HEAD}")
            self._tie(True)
        if run.architecture.get("window_size", ()) is None and (window := self.flags.get("window_size")):
            self.length_limit = window[0] + 1
            self.flags |= dict.fromkeys(WINDOW_FLAGS)
        if not differences:
            return None
        return f"the run began with {self.name} read {' and '.join(differences)}, and goes on so"

    def tensor(self, name: str) -> Tensor:
        stored, twin = name, {HEAD: self._embedding, self._embedding: HEAD}.get(name)
        if self._has_tied_config and twin and twin in self._weights.places and name not in self._weights.places:
            stored = twin  # a file may hold a tied tensor under either name
        tensor = self._weights.tensor(stored)
        return self.adapter.apply(name, tensor) if self.adapter else tensor

    def tensor_names(self) -> list[str]:
        names = dict.fromkeys([*self._weights.places, self._embedding, HEAD])
        return [name for name in names if name != HEAD or self.flags[_UNTIED]]

    def fingerprint(self) -> str | None:
        """A digest of the weights, or None without any."""
        try:
            own = self._weights.fingerprint() if self._weights.places else None
        except UserError:
            return None  # whatever needs the weights says what is wrong with them
        return digest([own, self.adapter.fingerprint()]) if self.adapter else own

    def file(self, name: str) -> Path | None:
        return self.files.path(name) or self.files.base.path(name)

    def contents(self, *names: str) -> dict[str, bytes]:
        """Of those of these files that it has."""
        return {name: path.read_bytes() for name in names if (path := self.file(name))}

    def json(self, name: str) -> JsonObject:
        """The content of one of its files, which is empty if there is no such file."""
        return (self.files if self.files.path(name) else self.files.base).json(name) or {}

    @functools.cached_property
    def adapter(self) -> StartingAdapter | None:
        if self.files.path(ADAPTER_CONFIG) is None:
            return None
        return StartingAdapter(self.files, self._storage, {*self._weights.places, self._embedding, HEAD})

    @functools.cached_property
    def _weights(self) -> WeightFiles:
        named = self.raw_config.get("transformers_weights")
        return self._weight_files(self.files.base, *([named] if named else IN_TRANSFORMERS_ORDER))

    def _weight_files(self, files: ModelFiles, *candidates: str) -> WeightFiles:
        return WeightFiles(files, candidates, self._storage)

    @property
    def _storage(self) -> Storage:
        family, experts = self.family, self.flags.get("num_experts") or 0
        return Storage(self._root, family.tensor_name, experts, family.stacking or Stacking(), self.quantisation)

    def _tie(self, is_tied: bool) -> None:
        if self.flags[_UNTIED] == is_tied:
            self.flags[_UNTIED], self.config.tie_word_embeddings = not is_tied, is_tied
            self.raw_config = self.raw_config | {"tie_word_embeddings": is_tied}


def open_model(name: str, users_family: str | None = None, images: ImageSettings | None = None) -> HuggingFaceModel:
    """The model as a run uses it, which takes a look at its weights."""
    model = HuggingFaceModel(name, users_family, images)
    model.untie_a_head_of_its_own()
    return model


def family_of(name: str, users_family: str | None) -> type[Family] | None:
    """None if the model is not supported, or `name` holds something else, such as a tokenizer alone."""
    config = ModelFiles(name).base.json(CONFIG) or {}
    return by_model_type(users_family).get(config.get("model_type", ""))


def same_setting(name: str, first: object, second: object) -> bool:
    """Of one of Megatron's arguments. A hybrid is the same model wherever its pattern puts the pipeline's stages."""
    if name == "hybrid_layer_pattern" and isinstance(first, str) and isinstance(second, str):
        return first.replace("|", "") == second.replace("|", "")
    return first == second


def _as_float(value: dict[str, str]) -> object:
    """Transformers writes infinity as {"__float__": "Infinity"}."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value
