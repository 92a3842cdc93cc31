"""The SmolVLM family: a Llama for Megatron, and a frozen vision tower and connector that stay transformers' own."""

import copy
import dataclasses
import functools
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import transformers
from torch import Tensor
from transformers import AutoConfig

from megatron_rl.errors import UserError
from megatron_rl.models.huggingface import HuggingFaceModel
from megatron_rl.models.model_files import CONFIG, ModelFiles
from megatron_rl.models.vision import SmolVision

_MODEL_TYPES = ("idefics3", "smolvlm")
_IMAGE_PROCESSOR, _PROCESSOR, _TEMPLATE = "preprocessor_config.json", "processor_config.json", "chat_template.json"
_LARGEST_SIZE = 4096  # the processor's own limit


def open_model(name: str, args: Mapping[str, Any] | None = None) -> HuggingFaceModel:
    """`args` may hold the `--rl-image-*` flags."""
    model = open_config(name, args)
    model.untie_a_head_of_its_own()
    return model


def open_config(name: str, args: Mapping[str, Any] | None = None) -> HuggingFaceModel:
    """With no look at the weights."""
    return SmolVLM(name, args) if is_smolvlm(name) else HuggingFaceModel(name)


def is_smolvlm(name: str) -> bool:
    return (ModelFiles(name).base.json(CONFIG) or {}).get("model_type") in _MODEL_TYPES


def vision_of(model: HuggingFaceModel | None) -> SmolVision | None:
    return model.vision if isinstance(model, SmolVLM) else None


def with_tower(model: HuggingFaceModel, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """The tensors, and then any of a vision tower and connector that they lack. For one rank to call."""
    missing = dict(model.vision.weights) if isinstance(model, SmolVLM) else {}
    for name, tensor in tensors:
        missing.pop(name, None)
        yield name, tensor
    yield from missing.items()


class SmolVLM(HuggingFaceModel):
    """`config`, `flags` and `family` are those of its language model."""

    def __init__(self, name: str, args: Mapping[str, Any] | None = None) -> None:
        if not hasattr(transformers, "Idefics3ImageProcessorPil"):
            raise UserError(f"model {name} needs a later transformers; run: pip install --upgrade transformers")
        self._args = args or {}
        super().__init__(name)
        self.raw_config = raw = super()._read_json("config.json") or {}
        for part in (raw.get("text_config") or {}, raw.get("vision_config") or {}):  # an export has one dtype
            for key in ("dtype", "torch_dtype"):
                part.pop(key, None)
        tensors = {
            own: dataclasses.replace(source, names=tuple(map(_in_text_model, source.names)))
            for own, source in self.family.tensors.items()
        }
        self.family = dataclasses.replace(self.family, tensors=tensors)

    @functools.cached_property
    def vision(self) -> SmolVision:
        processor = self._processor_files[_PROCESSOR]
        images = processor.get("image_processor") or self._processor_files[_IMAGE_PROCESSOR]
        jinja = self.file("chat_template.jinja")
        template = jinja.read_text("utf-8") if jinja else (self._read_json(_TEMPLATE) or {}).get("chat_template")
        dtype = "bfloat16" if self._args.get("bf16") else "float16" if self._args.get("fp16") else "float32"
        return SmolVision(self, self._whole, images, processor["image_seq_len"], template, dtype)

    @functools.cached_property
    def companion_files(self) -> dict[str, bytes]:
        """The processor's too, set as in this run, so that the export sees images as it did in training."""
        others = (_TEMPLATE, "video_preprocessor_config.json")
        files = {name: path.read_bytes() for name in others if (path := self.file(name))}
        files |= {name: json.dumps(own, indent=2).encode() for name, own in self._processor_files.items()}
        return super().companion_files | files

    @functools.cached_property
    def _processor_files(self) -> dict[str, dict[str, Any]]:
        """Older releases of transformers give the image processor a file, and newer ones a part of the processor's."""
        files = {_PROCESSOR: self._read_json(_PROCESSOR) or {}}
        if own := self._read_json(_IMAGE_PROCESSOR):
            files[_IMAGE_PROCESSOR] = own
        places = [place for place in (files[_PROCESSOR].get("image_processor"), own) if place]
        if not places:
            raise UserError(f"model {self.name} has no {_IMAGE_PROCESSOR}; save its processor beside it")
        changes, tile = self._image_settings(places[0])
        for place in places:
            place.update(changes)
        files[_PROCESSOR]["image_seq_len"] = (tile // self._pixels_a_token) ** 2
        return files

    @property
    def _pixels_a_token(self) -> int:
        return self._whole.vision_config.patch_size * self._whole.scale_factor

    def _image_settings(self, own: dict[str, Any]) -> tuple[dict[str, Any], int]:
        trained, step = self._whole.vision_config.image_size, self._pixels_a_token
        tile = self._args.get("rl_image_tile_size") or own.get("max_image_size", {}).get("longest_edge", trained)
        size = self._args.get("rl_image_size") or own.get("size", {}).get("longest_edge", 4 * tile)
        splits = self._args.get("rl_image_splitting")
        splits = own.get("do_image_splitting", True) if splits is None else splits
        if tile % step or not 0 < tile <= trained:
            raise UserError(
                f"--rl-image-tile-size is {tile}; for {self.name} give a multiple of {step}, up to {trained}"
            )
        if not 0 < size <= _LARGEST_SIZE or (splits and size % tile):
            raise UserError(
                f"--rl-image-size is {size}; give a multiple of the tile's {tile} pixels, up to {_LARGEST_SIZE}"
            )
        edges = {"size": {"longest_edge": size}, "max_image_size": {"longest_edge": tile}}
        return edges | {"do_image_splitting": splits}, tile

    def _read_json(self, name: str) -> dict[str, Any] | None:
        """The base class reads the language model's config in place of the whole one."""
        content = super()._read_json(name)
        if name != "config.json" or content is None:
            return content
        try:
            self._whole = whole = AutoConfig.for_model(**copy.deepcopy(content))
        except Exception as error:  # transformers' config checks share no base class
            raise UserError(f"model {self.name} has an unsupported config: {error}") from error
        return whole.text_config.to_dict() | {
            "tie_word_embeddings": whole.tie_word_embeddings,
            "quantization_config": content.get("quantization_config"),
        }


def _in_text_model(name: str) -> str:
    return name.replace("model.", "model.text_model.", 1)
