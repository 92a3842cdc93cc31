"""From an image to its tokens and their embeddings, by transformers' processor, vision tower and connector."""

import dataclasses
import functools
import io
from collections import OrderedDict
from typing import Any

import PIL.Image
import torch
import transformers
from torch import Tensor

from megatron_rl.device.machine import current_device
from megatron_rl.envs.images import MARK
from megatron_rl.errors import UserError
from megatron_rl.models.huggingface import HuggingFaceModel
from megatron_rl.rollout import Image

_TILES_AT_ONCE = 8
_CACHE_BYTES = 2**28


class SmolVision:
    """The tower is built on the ranks that come to need it, which are those that hold groups."""

    def __init__(
        self,
        model: HuggingFaceModel,
        config: Any,
        image_settings: dict[str, Any],
        tokens_a_tile: int,
        chat_template: str | None,
        dtype: str,
    ) -> None:
        self._model, self._config, self._dtype = model, config, getattr(torch, dtype)
        self.placeholder: int = config.image_token_id
        self.chat_template, self.image_settings, self._tokens_a_tile = chat_template, image_settings, tokens_a_tile
        self._tokens_by_grid: dict[tuple[int, int], tuple[int, ...]] = {}
        self._recent: OrderedDict[str, Tensor] = OrderedDict()
        self._recent_bytes = 0

    @property
    def has_whole_tiles(self) -> bool:
        return self.image_settings["max_image_size"]["longest_edge"] == self._config.vision_config.image_size

    def tokens(self, size: tuple[int, int]) -> tuple[int, ...]:
        """They depend on the grid of tiles alone, so the processor is asked once for each."""
        _, *grid = self._processor.image_processor.get_number_of_image_patches(size[1], size[0], {})
        if (key := (grid[0], grid[1])) not in self._tokens_by_grid:
            blank = self._process(PIL.Image.new("RGB", size))
            self._tokens_by_grid[key] = tuple(blank["input_ids"][0].tolist())
        return self._tokens_by_grid[key]

    def place(self, image: Image) -> Image:
        if image.tokens:
            return image
        size = PIL.Image.open(io.BytesIO(image.data)).size
        return dataclasses.replace(image, tokens=self.tokens(size), placeholder=self.placeholder)

    def encode(self, image: Image) -> Image:
        """Each image goes through the tower alone, so its features do not depend on what else is in a step."""
        if image.features is not None:
            return image
        image = self.place(image)
        if image.digest not in self._recent:
            self._recent[image.digest] = self._features(image)
            self._recent_bytes += self._recent[image.digest].nbytes
        self._recent.move_to_end(image.digest)
        features = self._recent[image.digest]
        while self._recent_bytes > _CACHE_BYTES:
            self._recent_bytes -= self._recent.popitem(last=False)[1].nbytes
        return dataclasses.replace(image, features=features)

    @functools.cached_property
    def weights(self) -> dict[str, Tensor]:
        """As the source has them, under their names there."""
        return {name: self._model.tensor(name) for name in self.weight_names}

    @property
    def weight_names(self) -> list[str]:
        return list(self._empty_tower().state_dict(prefix="model."))

    @torch.no_grad()
    def _features(self, image: Image) -> Tensor:
        inputs, tower = self._process(PIL.Image.open(io.BytesIO(image.data))), self._tower
        if tuple(inputs["input_ids"][0].tolist()) != image.tokens:
            raise RuntimeError("the processor cut an image into other tiles than it had announced")
        # Every tile is a full square, so none needs a mask.
        batches = inputs["pixel_values"][0].to(current_device(), self._dtype).split(_TILES_AT_ONCE)
        parts = [tower["connector"](tower["vision_model"](tiles).last_hidden_state) for tiles in batches]
        return torch.cat(parts).flatten(0, 1).cpu()

    def _process(self, picture: PIL.Image.Image) -> Any:
        return self._processor(text=MARK, images=[picture], add_special_tokens=False, return_tensors="pt")

    @functools.cached_property
    def _processor(self) -> Any:
        """SmolVLM2's own class treats images alike, but needs torchvision and num2words for its videos."""
        tokenizer = transformers.AutoTokenizer.from_pretrained(self._model.name, trust_remote_code=False)
        if tokenizer.convert_tokens_to_ids(MARK) != self.placeholder:
            raise UserError(f"the tokenizer of {self._model.name} lacks the config's {MARK} token; use the model's own")
        images = transformers.Idefics3ImageProcessorPil.from_dict(self.image_settings)
        return transformers.Idefics3Processor(images, tokenizer, image_seq_len=self._tokens_a_tile)

    @functools.cached_property
    def _tower(self) -> torch.nn.ModuleDict:
        tower = self._empty_tower()
        weights = {name.removeprefix("model."): tensor for name, tensor in self.weights.items()}
        try:
            tower.load_state_dict(weights, assign=True)
        except RuntimeError as error:
            raise UserError(f"model {self._model.name}: {error!s:.300}; its config and weights must match") from error
        return tower.to(current_device(), self._dtype).requires_grad_(False).eval()

    def _empty_tower(self) -> torch.nn.ModuleDict:
        with torch.device("meta"):
            whole = transformers.AutoModel.from_config(self._config)
        return torch.nn.ModuleDict({"vision_model": whole.vision_model, "connector": whole.connector})
