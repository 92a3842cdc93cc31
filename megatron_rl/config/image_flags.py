"""The flags for how a vision-language model sees images."""

import argparse
from typing import Any

from megatron_rl.cli.command import positive

IMAGES: dict[str, dict[str, Any]] = {
    "--rl-image-size": {
        "metavar": "PIXELS",
        "type": positive,
        "help": "an image's longer side is scaled to this (default: the processor's)",
    },
    "--rl-image-splitting": {
        "action": argparse.BooleanOptionalAction,
        "help": "whether it is then cut into tiles, or seen as one (default: the processor's)",
    },
    "--rl-image-tile-size": {
        "metavar": "PIXELS",
        "type": positive,
        "help": "a tile's side; below the tower's own it is quicker and sees worse (default: the processor's)",
    },
}
IMAGE_SETTINGS = [flag[2:].replace("-", "_") for flag in IMAGES]
