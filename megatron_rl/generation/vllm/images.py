"""A prompt with images, as vLLM's token route takes it: the files, and one placeholder for each."""

import base64
from collections.abc import Sequence
from typing import Any

from megatron_rl.errors import UserError
from megatron_rl.rollout import Image

ROUTE = "/inference/v1/generate"


def prompt_with_images(tokens: list[int], images: Sequence[Image]) -> dict[str, Any]:
    """The server expands the first placeholders, so any that the policy sampled stay tokens."""
    short, rest = [], tokens
    for image in images:
        start = rest.index(image.placeholder) - image.tokens.index(image.placeholder)
        short += [*rest[:start], image.placeholder]
        rest = rest[start + len(image.tokens) :]
    parts = [{"type": "image_url", "url": _data_url(image.data)} for image in images]
    return {"token_ids": short + rest, "content_parts": parts, "return_token_ids": True}


def check_expansion(url: str, theirs: list[int], ours: list[int]) -> None:
    if theirs != ours:
        raise UserError(
            f"{url} makes {len(theirs)} tokens of a prompt with images, which differ from the trainer's {len(ours)}; "
            "give it the run's size and do_image_splitting in --mm-processor-kwargs"
        )


def _data_url(data: bytes) -> str:
    return f"data:image/{'png' if data[1:4] == b'PNG' else 'jpeg'};base64,{base64.b64encode(data).decode()}"
