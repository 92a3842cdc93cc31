"""The files of a model, in a folder or on the Hub. A file is absent only if the folder or the Hub says so."""

import functools
import json
import re
from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError

from megatron_rl.endpoints import raise_if_outage
from megatron_rl.errors import Outage, UserError
from megatron_rl.jsonl import JsonObject

CONFIG, ADAPTER_CONFIG, GENERATION_CONFIG = "config.json", "adapter_config.json", "generation_config.json"
TOKENIZER_CONFIG, TEMPLATE, MORE_TEMPLATES = "tokenizer_config.json", "chat_template.jinja", "additional_chat_templates"
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
TOKENIZER_FILES = (
    *VOCABULARIES,
    TOKENIZER_CONFIG,
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    TEMPLATE,
)
_FIX = "give a model's folder or its name on the Hugging Face Hub"


class ModelFiles:
    def __init__(self, name: str) -> None:
        self.name, folder = name, Path(name)
        self.is_local = folder.is_dir()
        is_a_path = folder.exists() or folder.is_absolute() or name.startswith(".") or len(folder.parts) > 2
        if is_a_path and not self.is_local:
            raise UserError(f"model {name} not found: there is no such folder; {_FIX}")

    def path(self, file: str) -> Path | None:
        if self.is_local:
            return path if (path := Path(self.name) / file).is_file() else None
        return _download(self.name, file)

    def json(self, file: str) -> JsonObject | None:
        if (path := self.path(file)) is None:
            return None
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise UserError(f"{path} is not a JSON object ({error}); correct it or download it again") from error

    @functools.cached_property
    def base(self) -> "ModelFiles":
        """Where the config and the whole weights are: here, or in the model that an adapter names.

        As in transformers, a folder's own config outranks its adapter, and that of a repository does not.
        """
        if (self.is_local and self.path(CONFIG)) or (adapter := self.json(ADAPTER_CONFIG)) is None:
            return self
        try:
            return ModelFiles(str(adapter.get("base_model_name_or_path") or "."))
        except UserError as error:
            raise UserError(f"{self.name} is an adapter for another model, and {error} in {ADAPTER_CONFIG}") from None

    @functools.cached_property
    def of_tokenizer(self) -> "ModelFiles":
        """Fetches them all, since transformers would take a file that it cannot fetch for one that does not exist."""
        for files in (self, self.base):
            found = [file for file in TOKENIZER_FILES if files.path(file)]
            if set(found) & set(VOCABULARIES):
                return files
        return self.base

    def tokenizer_contents(self) -> dict[str, bytes]:
        """Call it once the tokenizer is loaded, which fetches the templates that have no fixed names."""
        files = self.of_tokenizer
        paths = {file: path for file in TOKENIZER_FILES if (path := files.path(file))}
        for folder in {path.parent for path in paths.values()}:
            paths |= {f"{MORE_TEMPLATES}/{path.name}": path for path in folder.glob(f"{MORE_TEMPLATES}/*.jinja")}
        return {file: path.read_bytes() for file, path in paths.items()} | files.code(TOKENIZER_CONFIG)

    def code(self, config: str) -> dict[str, bytes]:
        """The modules that a config's `auto_map` names, and those that they import. They are copied, never run."""
        classes = json.dumps((self.json(config) or {}).get("auto_map"))
        modules, found = re.findall(r'"(\w+)\.\w+"', classes), dict[str, bytes]()
        while modules:
            if (file := f"{modules.pop()}.py") not in found and (path := self.path(file)):
                found[file] = path.read_bytes()
                modules += re.findall(r"^\s*from \.(?: import )?(\w+)", found[file].decode(errors="replace"), re.M)
        return found


@functools.cache
def _download(repository: str, file: str) -> Path | None:
    try:
        return Path(hf_hub_download(repository, file))
    except Exception as error:  # the Hub's client passes on its HTTP library's errors
        try:
            raise_if_outage(error, f"{file} of {repository}")
        except Outage as outage:
            if not _is_known_to_be_absent(repository, file, has_network="answered" in str(outage)):
                raise
            return None
        if isinstance(error, EntryNotFoundError):
            return None
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise UserError(f"model {repository} not found ({cause}); {_FIX}") from error


def _is_known_to_be_absent(repository: str, file: str, has_network: bool) -> bool:
    """The cache remembers a 404. And nodes with no network rely on a model that was downloaded whole."""
    if try_to_load_from_cache(repository, file) is not None:
        return True
    config = try_to_load_from_cache(repository, CONFIG)
    is_weights = file.endswith((".safetensors", ".bin")) and "-of-" in file
    return (
        not (has_network or is_weights) and isinstance(config, str) and any(Path(config).parent.glob("*.safetensors"))
    )
