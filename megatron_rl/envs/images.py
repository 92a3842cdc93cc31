"""A row's images: reading and checking their files, and marking their places in its prompt."""

import base64
import contextlib
import io
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

import PIL.Image
import PIL.ImageOps

from megatron_rl.errors import UserError
from megatron_rl.rollout import Image, Messages

MARK, VIDEO_MARK = "<image>", "<video>"
NO_VIDEO = "video is not supported; remove it, or give some of its frames as images"
MAX_BYTES, MAX_PIXELS = 2**26, 2**26
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_ORIENTATION = 0x0112


class Vision(Protocol):
    """What a model does with images."""

    placeholder: int
    """The token whose embeddings an image replaces."""
    chat_template: str | None
    """The processor's, which need not be the tokenizer's."""
    mark: str
    """What its chat template writes for an image. That text has one placeholder."""
    frame: tuple[tuple[int, ...], tuple[int, ...]]
    """The mark's tokens before and after that placeholder."""
    video_placeholder: int | None
    unused_settings: tuple[str, ...]
    """The image flags that mean nothing to it, by their names in the namespace."""

    @property
    def is_in_use(self) -> bool:
        """False while a run is spared all work for images, as it has met none."""

    def put_in_use(self) -> None:
        """Raises if the model's files or the run's flags do not allow images."""

    def tokens(self, size: tuple[int, int]) -> tuple[int, ...]:
        """What stands in a prompt for an image of this width and height."""

    def place(self, image: Image) -> Image:
        """The image with its `tokens` and `placeholder`."""

    def encode(self, image: Image) -> Image:
        """A placed image with its `features`."""


def required(vision: Vision | None) -> Vision:
    if vision is None:
        raise UserError("it has an image, and the model reads only text; use a vision model, or remove the images")
    return vision


def read_images(cell: object, folder: Path) -> tuple[Image, ...]:
    """`cell` is one image, a list of them, or empty. Paths start from `folder`."""
    images = []
    for name, data in _files(cell, folder):
        with _opened(name, data) as picture:
            picture.load()
            images.append(Image.of(data if _is_plain(picture) else _as_png(picture)))
    return tuple(images)


def check_images(cell: object, folder: Path) -> list[tuple[str, tuple[int, int]]]:
    """Each image's digest and size as stored. This finds damage at a fraction of the cost of decoding."""
    found = []
    for name, data in _files(cell, folder):
        with _opened(name, data) as picture:
            found.append((Image.of(data).digest, picture.size))
            picture.draft(None, (1, 1))
            if picture.format == "PNG":
                picture.verify()
            else:
                picture.load()
    return found


def marked(content: str | Messages, count: int) -> str | Messages:
    """The prompt with a mark for each image. If it has none, they go before the user's first words, as in TRL."""
    texts = [content] if isinstance(content, str) else [message["content"] or "" for message in content]
    marks = sum(text.count(MARK) for text in texts)
    if marks == count:
        return content
    if marks:
        raise UserError(f"the prompt marks {marks} images and there are {count}; give one {MARK} for each, or none")
    if isinstance(content, str):
        return MARK * count + content
    first = next((place for place, message in enumerate(content) if message["role"] == "user"), 0)
    return [m | {"content": MARK * count + texts[place]} if place == first else m for place, m in enumerate(content)]


def in_own_marks(content: str | Messages, count: int, mark: str) -> str | Messages:
    """With the model's `mark` for the first `count` of ours. To such a model, any others are text."""
    if isinstance(content, str):
        return content.replace(MARK, mark, count)
    messages = []
    for message in content:
        text = "" if message["role"] == "system" else message["content"] or ""
        found = min(count, text.count(MARK))
        messages.append(message | {"content": text.replace(MARK, mark, found)} if found else message)
        count -= found
    return messages


def refuse_video(tokens: Sequence[int], vision: Vision) -> None:
    if vision.video_placeholder is not None and vision.video_placeholder in tokens:
        raise UserError(f"the prompt marks a video, and {NO_VIDEO}")


def _files(cell: object, folder: Path) -> Iterator[tuple[str, bytes]]:
    values = cell if isinstance(cell, list | tuple) else [] if cell is None or cell == "" else [cell]
    for number, value in enumerate(values, 1):
        name = f"image {number}"
        if isinstance(value, dict):  # the `datasets` library's, or verl's
            value = value.get("bytes") or value.get("image") or value.get("path") or value
        if isinstance(value, PIL.Image.Image):
            with _explained(name):
                value = _as_png(_within_limit(name, value))
        elif isinstance(value, str) and value.startswith("data:"):
            with _explained(name):
                value = base64.b64decode(value.partition(",")[2])
        elif isinstance(value, str | Path):
            if "://" in (text := str(value).removeprefix("file://")):
                raise UserError(
                    f"{name} is the address {text:.100}, and none is fetched; download it, and give its path"
                )
            name, value = f"the image {folder / text}", _read(folder, text)
        if not isinstance(value, bytes):
            raise UserError(f"{name} is {value!r:.60}; give a path, a file's bytes or a PIL image")
        if len(value) > MAX_BYTES:
            raise UserError(f"{name} is larger than {MAX_BYTES >> 20} MiB; scale it down")
        yield name, value


def _read(folder: Path, name: str) -> bytes:
    cause = "there is no such file"
    try:
        if (path := folder / Path(name).expanduser()).is_file():
            with path.open("rb") as file:
                return file.read(min(path.stat().st_size, MAX_BYTES) + 1)
    except (OSError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or str(error)
    raise UserError(f"cannot read the image {name:.200} ({cause}); give its path from {folder}")


@contextlib.contextmanager
def _opened(name: str, data: bytes) -> Iterator[PIL.Image.Image]:
    with _explained(name), PIL.Image.open(io.BytesIO(data), formats=_FORMATS) as picture:
        yield _within_limit(name, picture)


def _within_limit(name: str, picture: PIL.Image.Image) -> PIL.Image.Image:
    if picture.width * picture.height > MAX_PIXELS:
        raise PIL.Image.DecompressionBombError(name)
    return picture


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore", category=PIL.Image.DecompressionBombWarning):
            yield
    except PIL.Image.DecompressionBombError:
        raise UserError(f"{name} has more than {MAX_PIXELS:,} pixels; scale it down") from None
    except PIL.UnidentifiedImageError:
        raise UserError(f"{name} is damaged, or none of {', '.join(_FORMATS)}; replace it") from None
    except Exception as error:  # each of Pillow's decoders has its own
        raise UserError(f"{name} is damaged ({error!s:.100}); replace it") from error


def _is_plain(picture: PIL.Image.Image) -> bool:
    """Whether any reader, vLLM's too, takes the same pixels from the file."""
    is_opaque = picture.mode == "RGB" and "transparency" not in picture.info
    return is_opaque and picture.format in ("PNG", "JPEG") and picture.getexif().get(_ORIENTATION, 1) == 1


def _as_png(picture: PIL.Image.Image) -> bytes:
    """The picture upright, and on white where it is transparent."""
    upright = PIL.ImageOps.exif_transpose(picture)
    if upright.mode.startswith("I;16"):  # converting would cut off all above 255
        upright = upright.convert("I").point(lambda value: value / 257)
    flat, file = PIL.Image.new("RGB", upright.size, "white"), io.BytesIO()
    flat.paste(layer := upright.convert("RGBA"), mask=layer)
    flat.save(file, "PNG", compress_level=1)
    return file.getvalue()
