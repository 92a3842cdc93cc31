"""A Hugging Face model, in a folder or on the Hub: its config, stop tokens and tensors."""

import functools
import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import AutoConfig
from transformers.utils import cached_file

from megatron_rl.digests import digest
from megatron_rl.errors import UserError
from megatron_rl.models.families import FAMILIES

SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
_TENSORS_FOR_A_FINGERPRINT = 64
_COMPANIONS = (
    *("generation_config.json", "tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json"),
    *("merges.txt", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
)


class HuggingFaceModel:
    """Opening one reads its config alone. Each weight file is fetched when a tensor in it is asked for."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._files: dict[str, Path | None] = {}
        raw = self._read_json("config.json")
        if raw is None:
            raise UserError(f"model {name} has no config.json; give a folder written by save_pretrained")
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

    @functools.cached_property
    def stop_tokens(self) -> set[int]:
        """Those of the generation config, or without one those of the model's config."""
        ids = (self._read_json("generation_config.json") or {}).get("eos_token_id", self.config.eos_token_id)
        return {ids} if isinstance(ids, int) else set(ids or ())

    @functools.cached_property
    def companion_files(self) -> dict[str, bytes]:
        """The tokenizer and the generation config, which an export carries along."""
        return {name: path.read_bytes() for name in _COMPANIONS if (path := self.file(name))}

    def check_length(self, length: int) -> None:
        """Attention here has no sliding window, which is the same thing for sequences that fit inside it."""
        window = getattr(self.config, "sliding_window", None)
        if window is not None and length > window:
            raise UserError(
                f"model {self.name} has a sliding window of {window} tokens, and sequences may reach {length}; "
                f"pass --inference-max-seq-length {window}"
            )

    def check_has_weights(self) -> None:
        if self._weight_map is None and self.file(SINGLE_FILE) is None:
            raise UserError(f"model {self.name} has no {SINGLE_FILE}; save it again with save_pretrained")

    def tensor(self, name: str) -> Tensor:
        shard = SINGLE_FILE if self._weight_map is None else self._weight_map.get(name)
        if shard is None:
            raise UserError(f"model {self.name} lacks the tensor {name}; its config and weights must match")
        if (path := self.file(shard)) is None:
            raise UserError(f"model {self.name} lacks its weight file {shard}; copy or download it again")
        try:
            with safe_open(path, framework="pt") as file:
                return file.get_tensor(name)
        except SafetensorError as error:
            raise UserError(f"cannot read {name} from {path} ({error}); copy or download it again") from error

    def tensor_names(self) -> dict[str, str]:
        """Each with its file."""
        if self._weight_map is not None:
            return self._weight_map
        with safe_open(self.file(SINGLE_FILE) or "", framework="pt") as file:
            return dict.fromkeys(file.keys(), SINGLE_FILE)

    def fingerprint(self) -> str | None:
        """Of the first numbers of tensors from all over the model, however its files are cut. None without weights."""
        try:
            shards, samples = self.tensor_names(), []
            for name in sorted(shards)[:: -(-len(shards) // _TENSORS_FOR_A_FINGERPRINT) or 1]:
                with safe_open(self.file(shards[name]) or "", framework="pt") as file:
                    part = file.get_slice(name)
                    samples.append((part[:2] if part.get_shape() else part[...]).flatten()[:1024].float())
        except (OSError, SafetensorError):
            return None  # whatever needs the weights says what is wrong with them
        return digest([sample.numpy().tobytes() for sample in samples])

    def file(self, name: str) -> Path | None:
        if name not in self._files:
            self._files[name] = self._fetch(name)
        return self._files[name]

    @functools.cached_property
    def _weight_map(self) -> dict[str, str] | None:
        return (self._read_json(INDEX_FILE) or {}).get("weight_map")

    def _fetch(self, name: str) -> Path | None:
        folder = Path(self.name)
        if folder.is_dir():
            return folder / name if (folder / name).is_file() else None
        fix = "give a model's folder or its name on the Hugging Face Hub"
        if folder.exists() or folder.is_absolute() or self.name.startswith(".") or len(folder.parts) > 2:
            raise UserError(f"model {self.name} not found: there is no such folder; {fix}")
        try:
            path = cached_file(self.name, name, _raise_exceptions_for_missing_entries=name == "config.json")
        except (OSError, ValueError) as error:
            cause = str(error).strip().splitlines()[0]
            raise UserError(f"model {self.name} not found ({cause}); {fix}") from error
        return None if path is None else Path(path)

    def _read_json(self, name: str) -> dict[str, Any] | None:
        if (path := self.file(name)) is None:
            return None
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise UserError(f"{path} is not a JSON object ({error}); correct it or download it again") from error


def _as_float(value: dict[str, Any]) -> Any:
    """Transformers writes infinity as {"__float__": "Infinity"}."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value
