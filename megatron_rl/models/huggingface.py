"""A Hugging Face model, in a folder or on the Hub: its config, stop tokens and tensors."""

import functools
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig

from megatron_rl.digests import digest
from megatron_rl.errors import UserError
from megatron_rl.models.families import FAMILIES
from megatron_rl.models.model_files import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG, ModelFiles
from megatron_rl.models.starting_adapter import StartingAdapter
from megatron_rl.models.weight_files import HEAD, IN_TRANSFORMERS_ORDER, INDEX_FILE, SINGLE_FILE, WeightFiles
from megatron_rl.storage.state import Identity

_UNTIED = "untie_embeddings_and_output_weights"


class HuggingFaceModel:
    """Opening one reads its config alone. Its tensors are those that `from_pretrained` gives, an adapter's included."""

    def __init__(self, name: str) -> None:
        self.name, self.files = name, ModelFiles(name)
        raw = self._read_json(CONFIG)
        if raw is None:
            if not self.files.base.is_local:
                raise UserError(f"model {self.files.base.name} not found, on the Hub or in its cache; check the name")
            raise UserError(f"model {name} has no {CONFIG}; give a folder written by save_pretrained")
        self.raw_config = raw
        model_type = raw.get("model_type")
        if model_type not in FAMILIES:
            raise UserError(
                f"model {name} has the unsupported architecture {model_type!r}; use one of "
                f"{', '.join(FAMILIES)}, or Megatron's architecture flags with --pretrained-checkpoint"
            )
        if raw.get("quantization_config"):
            raise UserError(f"model {name} is quantised, which is not supported; use its unquantised release")
        self.family = FAMILIES[model_type]
        try:
            self.config = AutoConfig.for_model(**json.loads(json.dumps(raw), object_hook=_as_float))
            self.flags = self.family.flags(self.config)
        except Exception as error:  # transformers' config checks share no base class
            raise UserError(f"model {name} has an unsupported config: {error}") from error
        self._has_tied_config = not self.flags[_UNTIED]

    @functools.cached_property
    def stop_tokens(self) -> set[int]:
        """Those of the generation config, or without one those of the model's config."""
        ids = (self._read_json(GENERATION_CONFIG) or {}).get("eos_token_id", self.config.eos_token_id)
        return {ids} if isinstance(ids, int) else set(ids or ())

    @functools.cached_property
    def companion_files(self) -> dict[str, bytes]:
        """The tokenizer, the generation config and the config's own code, which an export carries along."""
        generation = {GENERATION_CONFIG: path.read_bytes()} if (path := self.file(GENERATION_CONFIG)) else {}
        return generation | self.files.tokenizer_contents() | self.files.base.code(CONFIG)

    def check_length(self, length: int) -> None:
        """Attention here has no sliding window, which is the same thing for sequences that fit inside it."""
        window = getattr(self.config, "sliding_window", None)
        if window is not None and length > window:
            raise UserError(
                f"model {self.name} has a sliding window of {window} tokens, and sequences may reach {length}; "
                f"pass --inference-max-seq-length {window}"
            )

    def check_has_weights(self) -> None:
        if self._weights.first_file is None:
            raise UserError(f"model {self.name} has no {SINGLE_FILE}; save it again with save_pretrained")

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
        return (
            f"the run began with {self.name} read {' and '.join(differences)}, and goes on so" if differences else None
        )

    def tensor(self, name: str) -> Tensor:
        stored, pair = name, {HEAD: self._embedding, self._embedding: HEAD}
        if (
            self._has_tied_config
            and name in pair
            and name not in self._weights.places
            and pair[name] in self._weights.places
        ):
            stored = pair[name]  # a file may hold a tied tensor under either name
        tensor = self._weights.tensor(stored)
        return self.adapter.apply(name, tensor) if self.adapter else tensor

    def tensor_names(self) -> list[str]:
        names = dict.fromkeys([*self._weights.places, self._embedding, HEAD])
        return [name for name in names if name != HEAD or self.flags[_UNTIED]]

    def fingerprint(self) -> str | None:
        """None without weights."""
        try:
            own = self._weights.fingerprint() if self._weights.places else None
        except UserError:
            return None  # whatever needs the weights says what is wrong with them
        return digest([own, self.adapter.fingerprint()]) if self.adapter else own

    def file(self, name: str) -> Path | None:
        return self.files.path(name) or self.files.base.path(name)

    @functools.cached_property
    def adapter(self) -> StartingAdapter | None:
        if self.files.path(ADAPTER_CONFIG) is None:
            return None
        return StartingAdapter(self.files, self._root, {*self._weights.places, self._embedding, HEAD})

    @functools.cached_property
    def _weights(self) -> WeightFiles:
        named = self.raw_config.get("transformers_weights")
        return self._weight_files(self.files.base, *([named] if named else IN_TRANSFORMERS_ORDER))

    def _weight_files(self, files: ModelFiles, *candidates: str) -> WeightFiles:
        return WeightFiles(files, candidates, self._root, self.flags.get("num_experts") or 0)

    @property
    def _embedding(self) -> str:
        return self.family.tensors["embedding.word_embeddings.weight"].names[0]

    @property
    def _root(self) -> str:
        return self._embedding.partition(".")[0] + "."

    def _tie(self, is_tied: bool) -> None:
        if self.flags[_UNTIED] == is_tied:
            self.flags[_UNTIED], self.config.tie_word_embeddings = not is_tied, is_tied
            self.raw_config = self.raw_config | {"tie_word_embeddings": is_tied}

    def _read_json(self, name: str) -> dict[str, Any] | None:
        return (self.files if name != CONFIG and self.files.path(name) else self.files.base).json(name)


def _as_float(value: dict[str, Any]) -> Any:
    """Transformers writes infinity as {"__float__": "Infinity"}."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value
