"""Writing a Hugging Face folder, one weight file at a time, from any number of ranks."""

import contextlib
import json
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Protocol

import torch
from safetensors.torch import save_file
from torch import Tensor

from megatron_rl.jsonl import JsonObject
from megatron_rl.models.huggingface import HuggingFaceModel
from megatron_rl.models.model_files import (
    GENERATION_CONFIG,
    MORE_TEMPLATES,
    TEMPLATE,
    TOKENIZER_CONFIG,
    TOKENIZER_FILES,
    ModelFiles,
)
from megatron_rl.models.weight_files import INDEX_FILE, SCORE_HEAD, SINGLE_FILE
from megatron_rl.storage.files import partial_path, publish

_PROCESSORS_TEMPLATE = "chat_template.json"
_FILE_BYTES = 10**9
_DTYPE_KEYS = {"dtype", "torch_dtype"}


class Gather(Protocol):
    def __call__[T](self, value: T, /) -> list[T]:
        """Every rank's value."""


def write_export(
    model: HuggingFaceModel,
    tensors: Iterable[tuple[str, Tensor]],
    folder: Path,
    dtype: torch.dtype,
    rank: int = 0,
    gather: Gather = lambda value: [value],
) -> None:
    """Each rank writes the tensors it yields. `folder` appears only once it is whole, and replaces any there."""
    write_in_parts(model, [model.with_vision_tower(tensors) if rank == 0 else tensors], folder, dtype, rank, gather)


def write_in_parts(
    model: HuggingFaceModel,
    parts: Iterable[Iterable[tuple[str, Tensor]]],
    folder: Path,
    dtype: torch.dtype,
    rank: int,
    gather: Gather,
) -> None:
    """An export of exactly these tensors. All ranks' files of one part are numbered before any of the next."""
    with folder_appearing_whole(folder, is_in_charge=rank == 0) as partial:
        gather(None)
        written: list[tuple[int, Path, dict[str, int]]] = []
        for place, part in enumerate(parts):
            for batch in _batches(model.as_stored(part), dtype, model.family.float32_tensors):
                path = partial / f"{rank}-{len(written)}.safetensors"
                save_tensors(batch, path)
                written.append((place, path, {name: tensor.nbytes for name, tensor in batch.items()}))
                batch.clear()
        in_order = sorted((file for own in gather(written) for file in own), key=lambda file: file[0])
        files = [(path, sizes) for _, path, sizes in in_order]
        if rank == 0:
            _name_files(files, partial)
            _copy_configs(model, partial, dtype, any(SCORE_HEAD in sizes for _, sizes in files))


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    """With the mode that the umask gives a new file. safetensors makes one that only its owner can read."""
    path.touch()
    mode = path.stat().st_mode
    save_file(tensors, path, metadata={"format": "pt"})
    path.chmod(mode)


@contextlib.contextmanager
def folder_appearing_whole(folder: Path, is_in_charge: bool = True) -> Iterator[Path]:
    partial = partial_path(folder)
    if is_in_charge:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
    yield partial
    if is_in_charge:
        shutil.rmtree(folder, ignore_errors=True)
        publish(partial, folder)


def _batches(
    tensors: Iterable[tuple[str, Tensor]], dtype: torch.dtype, in_float32: tuple[str, ...]
) -> Iterator[dict[str, Tensor]]:
    batch: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        batch[name] = tensor.to("cpu", torch.float32 if name.endswith(in_float32) else dtype, copy=True).contiguous()
        size += batch[name].nbytes
        if size >= _FILE_BYTES:
            yield batch
            batch, size = {}, 0
    if batch:
        yield batch


def _name_files(files: list[tuple[Path, dict[str, int]]], folder: Path) -> None:
    if len(files) == 1:
        files[0][0].rename(folder / SINGLE_FILE)
        return
    weight_map: dict[str, str] = {}
    for number, (path, sizes) in enumerate(files, 1):
        final = path.rename(folder / f"model-{number:05d}-of-{len(files):05d}.safetensors")
        weight_map |= dict.fromkeys(sizes, final.name)
    index = {"metadata": {"total_size": sum(sum(sizes.values()) for _, sizes in files)}, "weight_map": weight_map}
    (folder / INDEX_FILE).write_text(json.dumps(index, indent=2, sort_keys=True))


def _copy_configs(model: HuggingFaceModel, folder: Path, dtype: torch.dtype, has_score_head: bool) -> None:
    """The source's own files, so that whatever could read the source can read the export."""
    write_files(model.companion_files, folder)
    dtype_keys = _DTYPE_KEYS & model.raw_config.keys() or {"dtype"}
    config = model.raw_config | dict.fromkeys(dtype_keys, str(dtype).removeprefix("torch."))
    for name in ("text_config", "vision_config"):  # an export has one dtype
        if isinstance(part := config.get(name), dict):
            config[name] = {key: value for key, value in part.items() if key not in _DTYPE_KEYS}
    config.pop("transformers_weights", None)  # it names a file of the source
    (folder / "config.json").write_text(json.dumps(_as_classifier(config) if has_score_head else config, indent=2))


def _as_classifier(config: JsonObject) -> JsonObject:
    """One label for each token. Where transformers has no class for that, the nearest one that it has."""
    from transformers.models.auto import modeling_auto  # a run without such a model is spared the import

    tables = (
        modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
        modeling_auto.MODEL_MAPPING_NAMES,
    )
    classes = [table[config["model_type"]] for table in tables if config["model_type"] in table]
    head = {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}, "token_classification_bias": False}
    kept = {key: value for key, value in config.items() if key != "num_labels"}
    return kept | head | {"architectures": classes[:1], "classifier_dropout": 0.0}


def with_the_policys_tokenizer(own: Mapping[str, bytes], policys: Mapping[str, bytes]) -> dict[str, bytes]:
    """The files beside an auxiliary model's weights. It has only ever read the policy's tokens, in its template."""

    def is_for_prompts(name: str) -> bool:
        return name in (*TOKENIZER_FILES, GENERATION_CONFIG) or name.startswith((MORE_TEMPLATES, _PROCESSORS_TEMPLATE))

    taken = {name: content for name, content in policys.items() if is_for_prompts(name) or name.endswith(".py")}
    return taken | {name: content for name, content in own.items() if not is_for_prompts(name)}


def as_trained(
    model: HuggingFaceModel, tokenizer: str | None, templates: Mapping[str, str | None], stop_tokens: Collection[int]
) -> dict[str, bytes]:
    """The files beside an export's weights, changed so that it prompts and stops as it did in training.

    `tokenizer` names one other than the model's. `templates` are by environment, with None for the tokenizer's.
    """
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
