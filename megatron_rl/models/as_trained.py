"""The files beside an export's weights, changed so that it prompts and stops as it did in training."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path

from megatron_rl.models.huggingface import HuggingFaceModel
from megatron_rl.models.model_files import GENERATION_CONFIG, MORE_TEMPLATES, TEMPLATE, TOKENIZER_CONFIG, ModelFiles

_PROCESSORS_TEMPLATE = "chat_template.json"


def as_trained(
    model: HuggingFaceModel, tokenizer: str | None, templates: Mapping[str, str | None], stop_tokens: Collection[int]
) -> dict[str, bytes]:
    """`tokenizer` names one other than the model's. `templates` are by environment, with None for the tokenizer's."""
    files = dict(model.companion_files)
    if tokenizer is not None:
        replaced = model.files.tokenizer_contents()
        files = {name: content for name, content in files.items() if name not in replaced}
        files |= ModelFiles(tokenizer).tokenizer_contents()
    used = set(templates.values())
    if len(used) == 1 and (template := used.pop()) is not None:
        files = {n: c for n, c in files.items() if not n.startswith((MORE_TEMPLATES, _PROCESSORS_TEMPLATE))}
        files[TEMPLATE] = template.encode()
        if "chat_template" in (config := json.loads(files.get(TOKENIZER_CONFIG, "{}"))):
            files[TOKENIZER_CONFIG] = _json({key: value for key, value in config.items() if key != "chat_template"})
    elif named := {env_id: template for env_id, template in templates.items() if template is not None}:
        # Once there are files, transformers reads no template from the config.
        default = json.loads(files.get(TOKENIZER_CONFIG, "{}")).get("chat_template")
        files.setdefault(TEMPLATE, (default if isinstance(default, str) else next(iter(named.values()))).encode())
        files |= {f"{MORE_TEMPLATES}/{name.replace('/', '_')}.jinja": text.encode() for name, text in named.items()}
    own = {key: value for key, value in model.raw_config.items() if key.endswith("_token_id")}
    generation = json.loads(files[GENERATION_CONFIG]) if GENERATION_CONFIG in files else own
    listed = generation.get("eos_token_id")
    listed = [listed] if isinstance(listed, int) else listed or []
    if missing := sorted(set(stop_tokens) - set(listed)):
        generation.pop("_from_model_config", None)  # or transformers may make it anew from the model's config
        files[GENERATION_CONFIG] = _json(generation | {"eos_token_id": [*listed, *missing]})
    return files


def write_files(files: Mapping[str, bytes], folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def read_files(folder: Path) -> dict[str, bytes]:
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def _json(content: object) -> bytes:
    return json.dumps(content, indent=2).encode()
