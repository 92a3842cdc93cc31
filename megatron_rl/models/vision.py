"""From an image to its tokens and their embeddings, by a frozen vision tower. A family supplies the particulars."""

import abc
import dataclasses
import functools
import io
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self

import PIL.Image
import torch
from torch import Tensor, nn

from megatron_rl.device.machine import current_device
from megatron_rl.envs.images import MARK
from megatron_rl.errors import UserError
from megatron_rl.rollout import Grid, Image

if TYPE_CHECKING:
    from megatron_rl.models.huggingface import HuggingFaceModel

_CACHE_BYTES = 2**28
_TENSORS_COMPARED = 16


@dataclasses.dataclass(frozen=True)
class ImageSettings:
    """The `--rl-image-*` flags. None leaves a setting to the model's processor."""

    size: int | None = None
    splitting: bool | None = None
    tile_size: int | None = None
    dtype: torch.dtype = torch.float32

    @classmethod
    def of(cls, flags: Mapping[str, Any]) -> Self:
        """From the flags of a run, of a checkpoint, or of a command that has only some of them."""
        dtype = torch.bfloat16 if flags.get("bf16") else torch.float16 if flags.get("fp16") else torch.float32
        return cls(flags.get("rl_image_size"), flags.get("rl_image_splitting"), flags.get("rl_image_tile_size"), dtype)


class VisionTower(abc.ABC):
    """It is the environments' `Vision`. Its modules are built only on the ranks that hold groups."""

    placeholder: int
    chat_template: str | None
    has_whole_tiles = True
    """Whether it sees tiles of the size that it was trained on, which is the only one that vLLM takes."""
    mark = MARK
    frame: tuple[tuple[int, ...], tuple[int, ...]] = ((), ())
    video_placeholder: int | None = None
    unused_settings: tuple[str, ...] = ()
    is_on_demand = False
    """If so, nothing of it is read or checked until a run meets an image, and its family carries its tensors."""
    reaches_layers = False
    """Whether some of its features are added to the outputs of layers."""
    _has_met_an_image = False
    _check: Callable[[], None] | None = None

    def __init__(self, model: "HuggingFaceModel", settings: ImageSettings) -> None:
        self.model, self.dtype = model, settings.dtype
        self._recent: OrderedDict[str, Tensor] = OrderedDict()
        self._recent_bytes = 0

    @abc.abstractmethod
    def tokens(self, size: tuple[int, int]) -> tuple[int, ...]:
        """What stands in a prompt for an image of this width and height."""

    @abc.abstractmethod
    def build(self) -> nn.Module:
        """Transformers' modules, whose tensors the weight files have under `model.`."""

    @abc.abstractmethod
    def features(self, image: Image) -> Tensor:
        """[the placeholders among its tokens, hidden size], by `modules`."""

    @abc.abstractmethod
    def processor_files(self) -> dict[str, bytes]:
        """Set as in this run, so that an export sees images as it did in training."""

    def grid(self, size: tuple[int, int]) -> Grid | None:
        """Of an image of this width and height. None if its tokens take positions as text does."""
        return None

    @property
    def is_in_use(self) -> bool:
        return self._has_met_an_image or not self.is_on_demand

    def once_in_use(self, check: Callable[[], None]) -> None:
        """`check` refuses what does not go with images."""
        if self.is_in_use:
            check()
        else:
            self._check = check

    def put_in_use(self) -> None:
        if self._check is not None and not self._has_met_an_image:
            self._check()
        self._has_met_an_image = True

    def place(self, image: Image) -> Image:
        if image.tokens:
            return image
        self.put_in_use()
        size = PIL.Image.open(io.BytesIO(image.data)).size
        return dataclasses.replace(image, tokens=self.tokens(size), placeholder=self.placeholder, grid=self.grid(size))

    @torch.no_grad()
    def encode(self, image: Image) -> Image:
        """Each image goes through the tower alone, so its features do not depend on what else is in a step."""
        if image.features is not None:
            return image
        image = self.place(image)
        if image.digest not in self._recent:
            self._recent[image.digest] = self.features(image).cpu()
            self._recent_bytes += self._recent[image.digest].nbytes
        self._recent.move_to_end(image.digest)
        features = self._recent[image.digest]
        while self._recent_bytes > _CACHE_BYTES:
            self._recent_bytes -= self._recent.popitem(last=False)[1].nbytes
        return dataclasses.replace(image, features=features)

    def is_in(self, other: "HuggingFaceModel") -> bool:
        """By tensors from all over it, the connector's first. One model may have been saved in a narrower dtype."""
        names = self.weight_names
        if other.vision is None or other.vision.weight_names != names:
            return False
        compared = names[:: -(len(names) // _TENSORS_COMPARED or 1)]
        pairs = ((self.model.tensor(name), other.tensor(name)) for name in compared)
        return all(torch.equal(a.to(b.dtype), b) or torch.equal(a, b.to(a.dtype)) for a, b in pairs)

    @functools.cached_property
    def weights(self) -> dict[str, Tensor]:
        """As the source has them, under their names there."""
        return {name: self.model.tensor(name) for name in self.weight_names}

    @property
    def weight_names(self) -> list[str]:
        with torch.device("meta"):
            return list(self.build().state_dict(prefix="model."))

    @functools.cached_property
    def modules(self) -> nn.Module:
        with torch.device("meta"):
            modules = self.build()
        return self.filled(modules, self.weights).to(current_device(), self.dtype)

    def filled(self, modules: nn.Module, stored: Mapping[str, Tensor]) -> nn.Module:
        """What `build` made, frozen, with these tensors in place of its own."""
        weights = {name.removeprefix("model."): tensor for name, tensor in stored.items()}
        try:
            modules.load_state_dict(weights, assign=True)
        except RuntimeError as error:
            raise UserError(f"model {self.model.name}: {error!s:.300}; its config and weights must match") from error
        return modules.requires_grad_(False).eval()
