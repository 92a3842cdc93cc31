"""SmolVLM: a language model for Megatron, and a frozen vision tower and connector that stay transformers' own."""

import copy
import functools
import io
import json
from typing import TYPE_CHECKING

import PIL.Image
import torch
import transformers
from torch import Tensor, nn

from megatron_rl.device.machine import current_device
from megatron_rl.envs.images import MARK
from megatron_rl.errors import UserError
from megatron_rl.models.families.llama import Llama
from megatron_rl.models.families.mistral import Mistral
from megatron_rl.models.families.qwen2 import Qwen2
from megatron_rl.models.families.qwen3 import Qwen3
from megatron_rl.models.families.qwen3_moe import Qwen3Moe
from megatron_rl.models.families.wrapper import Wrapper
from megatron_rl.models.model_files import TEMPLATE
from megatron_rl.models.vision import ImageSettings, VisionTower
from megatron_rl.rollout import Image

if TYPE_CHECKING:
    from megatron_rl.models.huggingface import HuggingFaceModel

_LANGUAGE_MODELS = {family.model_types[0]: family for family in (Llama, Mistral, Qwen2, Qwen3, Qwen3Moe)}
_IMAGE_PROCESSOR, _PROCESSOR, _TEMPLATE = "preprocessor_config.json", "processor_config.json", "chat_template.json"
_LARGEST_SIZE = 4096  # the processor's own limit
_TILES_AT_ONCE = 8


class SmolVision(VisionTower):
    def __init__(self, model: "HuggingFaceModel", settings: ImageSettings) -> None:
        if not hasattr(transformers, "Idefics3ImageProcessorPil"):
            raise UserError(f"model {model.name} needs a later transformers; run: pip install --upgrade transformers")
        super().__init__(model, settings)
        self._config = transformers.AutoConfig.for_model(**copy.deepcopy(model.raw_config))
        self.placeholder = self._config.image_token_id
        jinja = model.file(TEMPLATE)
        self.chat_template = jinja.read_text("utf-8") if jinja else model.json(_TEMPLATE).get("chat_template")
        self._pixels_a_token = self._config.vision_config.patch_size * self._config.scale_factor
        self._tokens_by_grid: dict[tuple[int, int], tuple[int, ...]] = {}

        # Older releases of transformers give the image processor a file, and newer ones a part of the processor's.
        self._files = {name: model.json(name) for name in (_PROCESSOR, _IMAGE_PROCESSOR)}
        copies = [self._files[_PROCESSOR].get("image_processor") or {}, self._files[_IMAGE_PROCESSOR]]
        if not any(copies):
            raise UserError(f"model {model.name} has no {_IMAGE_PROCESSOR}; save its processor beside it")
        self._image_processor = copies[0] or copies[1]
        tile, size, splits = self._checked(settings)
        for each in filter(None, copies):
            each.update(size={"longest_edge": size}, max_image_size={"longest_edge": tile}, do_image_splitting=splits)
        self._files[_PROCESSOR]["image_seq_len"] = self._tokens_a_tile = (tile // self._pixels_a_token) ** 2
        self.has_whole_tiles = tile == self._config.vision_config.image_size

    def _checked(self, settings: ImageSettings) -> tuple[int, int, bool]:
        """A tile's side, an image's longer side, and whether images are split. The processor's are the defaults."""
        own, trained, step = self._image_processor, self._config.vision_config.image_size, self._pixels_a_token
        tile = settings.tile_size or own.get("max_image_size", {}).get("longest_edge", trained)
        size = settings.size or own.get("size", {}).get("longest_edge", 4 * tile)
        splits = own.get("do_image_splitting", True) if settings.splitting is None else settings.splitting
        if tile % step or not 0 < tile <= trained:
            raise UserError(
                f"--rl-image-tile-size is {tile}; for {self.model.name} give a multiple of {step}, up to {trained}"
            )
        if not 0 < size <= _LARGEST_SIZE or (splits and size % tile):
            raise UserError(
                f"--rl-image-size is {size}; give a multiple of the tile's {tile} pixels, up to {_LARGEST_SIZE}"
            )
        return tile, size, splits

    def processor_files(self) -> dict[str, bytes]:
        files = self.model.contents(_TEMPLATE, "video_preprocessor_config.json")
        return files | {name: json.dumps(own, indent=2).encode() for name, own in self._files.items() if own}

    def tokens(self, size: tuple[int, int]) -> tuple[int, ...]:
        """They depend on the grid of tiles alone, so the processor is asked once for each."""
        _, rows, columns = self._processor.image_processor.get_number_of_image_patches(size[1], size[0], {})
        if (rows, columns) not in self._tokens_by_grid:
            blank = self._process(PIL.Image.new("RGB", size))
            self._tokens_by_grid[rows, columns] = tuple(blank["input_ids"][0].tolist())
        return self._tokens_by_grid[rows, columns]

    def build(self) -> nn.Module:
        whole = transformers.AutoModel.from_config(self._config)
        return nn.ModuleDict({"vision_model": whole.vision_model, "connector": whole.connector})

    def features(self, image: Image) -> Tensor:
        inputs = self._process(PIL.Image.open(io.BytesIO(image.data)))
        if tuple(inputs["input_ids"][0].tolist()) != image.tokens:
            raise RuntimeError("the processor cut an image into other tiles than it had announced")
        # Every tile is a full square, so none needs a mask.
        batches = inputs["pixel_values"][0].to(current_device(), self.dtype).split(_TILES_AT_ONCE)
        encoder, connector = self.modules.children()
        return torch.cat([connector(encoder(tiles).last_hidden_state) for tiles in batches]).flatten(0, 1)

    def _process(self, picture: PIL.Image.Image) -> "transformers.BatchFeature":
        return self._processor(text=MARK, images=[picture], add_special_tokens=False, return_tensors="pt")

    @functools.cached_property
    def _processor(self) -> "transformers.Idefics3Processor":
        """SmolVLM2's own class treats images alike, but needs torchvision and num2words for its videos."""
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.model.name, trust_remote_code=False)
        if tokenizer.convert_tokens_to_ids(MARK) != self.placeholder:
            raise UserError(f"the tokenizer of {self.model.name} lacks the config's {MARK} token; use the model's own")
        images = transformers.Idefics3ImageProcessorPil.from_dict(self._image_processor)
        return transformers.Idefics3Processor(images, tokenizer, image_seq_len=self._tokens_a_tile)


class SmolVLM(Wrapper):
    model_types = ("idefics3", "smolvlm")
    vision_tower = SmolVision
    language_models = _LANGUAGE_MODELS
    language_root = "model.text_model."

    def carries(self, name: str) -> bool:
        return False  # the tower names its own
