"""The vision tower of Qwen3-VL and Qwen3.5, which sees an image of any shape as a grid of patches."""

import copy
import functools
import io
import json
from typing import TYPE_CHECKING, Any

import PIL.Image
import torch
import transformers
from torch import Tensor, nn

from megatron_rl.device.machine import current_device
from megatron_rl.errors import UserError
from megatron_rl.jsonl import JsonObject
from megatron_rl.models.vision import ImageSettings, VisionTower
from megatron_rl.rollout import Grid, Image

if TYPE_CHECKING:
    from megatron_rl.models.huggingface import HuggingFaceModel

_IMAGE_PROCESSOR, _PROCESSOR = "preprocessor_config.json", "processor_config.json"
_OTHER_FILES = ("chat_template.json", "video_preprocessor_config.json")
_LARGEST_ASPECT_RATIO = 200  # the processor's own limit
_VL_SECTIONS, _QWEN35_SECTIONS = (24, 20, 20), (11, 11, 10)  # what transformers takes without an mrope_section


class QwenVision(VisionTower):
    """Most runs on these models have only text, so making one reads no file."""

    is_on_demand = True
    chat_template = None  # the tokenizer has the processor's
    mark = "<|vision_start|><|image_pad|><|vision_end|>"
    unused_settings = ("rl_image_splitting", "rl_image_tile_size")

    def __init__(self, model: "HuggingFaceModel", settings: ImageSettings) -> None:
        super().__init__(model, settings)
        self._config = config = transformers.AutoConfig.for_model(**copy.deepcopy(model.raw_config))
        self.placeholder, self.video_placeholder = config.image_token_id, config.video_token_id
        self.frame = (config.vision_start_token_id,), (config.vision_end_token_id,)
        self._is_vl = config.model_type.startswith("qwen3_vl")  # Qwen3.5 passes over the key below
        self.reaches_layers = self._is_vl and bool(config.vision_config.deepstack_visual_indexes)
        self._side = config.vision_config.patch_size * config.vision_config.spatial_merge_size  # of a token's square
        self._size = settings.size
        if self._size is not None and self._size < self._side:
            raise UserError(f"--rl-image-size is {self._size}; give at least the {self._side} pixels of one token")

    def put_in_use(self) -> None:
        _ = self._processor, self._axes
        super().put_in_use()

    def processor_files(self) -> dict[str, bytes]:
        files = self.model.contents(_PROCESSOR, _IMAGE_PROCESSOR, *_OTHER_FILES)
        if self._size is None:
            return files
        return files | {name: json.dumps(own, indent=2).encode() for name, own in self._files.items() if own}

    def grid(self, size: tuple[int, int]) -> Grid:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        if max(size) > _LARGEST_ASPECT_RATIO * min(size):
            limit = f"one side may be at most {_LARGEST_ASPECT_RATIO} times the other"
            raise UserError(f"an image is {size[0]} × {size[1]}, and {limit}; crop it")
        bounds = self._processor.size
        height, width = smart_resize(size[1], size[0], self._side, bounds["shortest_edge"], bounds["longest_edge"])
        return Grid(height // self._side, width // self._side, self._axes)

    def tokens(self, size: tuple[int, int]) -> tuple[int, ...]:
        grid = self.grid(size)
        return (self.placeholder,) * (grid.rows * grid.columns)

    def build(self) -> nn.Module:
        return nn.ModuleDict({"visual": transformers.AutoModel.from_config(self._config).visual})

    @functools.cached_property
    def modules(self) -> nn.Module:
        """No copy stays on the host. The frequencies of the tower's own RoPE are in no file, and stay in float32."""
        with torch.device("meta"):
            modules = self.build()
        names, device = modules.state_dict(prefix="model."), current_device()
        self.filled(modules, {name: self.model.tensor(name).to(device, self.dtype) for name in names})
        visual: Any = modules.visual
        for module in visual.modules():
            if hasattr(module, "inv_freq"):
                visual._init_weights(module.float().to_empty(device=device))
        return modules

    def features(self, image: Image) -> Tensor:
        inputs = self._processor(PIL.Image.open(io.BytesIO(image.data)), return_tensors="pt")
        patches, merged = inputs["image_grid_thw"], self._processor.merge_size
        if image.grid is None or patches.tolist() != [[1, image.grid.rows * merged, image.grid.columns * merged]]:
            raise RuntimeError("the processor cut an image into another grid than it had announced")
        (visual,), device = self.modules.children(), current_device()
        output = visual(inputs["pixel_values"].to(device, self.dtype), grid_thw=patches.to(device), return_dict=True)
        if not self.reaches_layers:
            return output.pooler_output
        return torch.stack([output.pooler_output, *output.deepstack_features], dim=1)

    @functools.cached_property
    def _axes(self) -> tuple[int, ...]:
        """The frequencies go to time, row and column in turn. Once an axis has had its share, time takes its turns."""
        rope, flags = self.model.config.rope_parameters, self.model.flags
        if not rope.get("mrope_interleaved", True):
            raise UserError(f"model {self.model.name} sets mrope_interleaved to false, which is not implemented")
        shares = rope.get("mrope_section", _VL_SECTIONS if self._is_vl else _QWEN35_SECTIONS)
        count = int(flags["kv_channels"] * flags["rotary_percent"]) // 2
        return tuple(number % 3 if number // 3 < shares[number % 3] else 0 for number in range(count))

    @functools.cached_property
    def _files(self) -> dict[str, JsonObject]:
        """With the run's bound on pixels. Older releases of transformers give the image processor a file, and newer
        ones a part of the processor's."""
        files = {name: self.model.json(name) for name in (_PROCESSOR, _IMAGE_PROCESSOR)}
        copies = files[_PROCESSOR].get("image_processor"), files[_IMAGE_PROCESSOR]
        for own in filter(None, copies if self._size else ()):
            most, least = (self._size or 0) ** 2, _image_processor(own).size["shortest_edge"]
            for older in ("min_pixels", "max_pixels"):  # they would outrank the size
                own.pop(older, None)
            own["size"] = {"shortest_edge": min(least, most), "longest_edge": most}
        return files

    @functools.cached_property
    def _processor(self) -> "transformers.Qwen2VLImageProcessorPil":
        """The part for images alone. The whole one needs torchvision for its videos."""
        name, tower = self.model.name, self._config.vision_config
        if not (settings := self._files[_PROCESSOR].get("image_processor") or self._files[_IMAGE_PROCESSOR]):
            raise UserError(f"model {name} has no {_IMAGE_PROCESSOR}, which images need; save its processor beside it")
        processor = _image_processor(settings)
        needed = {"patch_size": tower.patch_size, "temporal_patch_size": tower.temporal_patch_size}
        for key, value in (needed | {"merge_size": tower.spatial_merge_size, "do_resize": True}).items():
            if (own := getattr(processor, key)) != value:
                raise UserError(f"the image processor of {name} has {key} {own}; set it to {value}")
        return processor


def _image_processor(settings: JsonObject) -> "transformers.Qwen2VLImageProcessorPil":
    return transformers.Qwen2VLImageProcessorPil.from_dict(copy.deepcopy(settings))
