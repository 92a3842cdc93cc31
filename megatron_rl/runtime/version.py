"""The one Megatron release whose internals the hooks and patches rely on."""

import importlib.util
from importlib import metadata

from megatron_rl.errors import UserError

MEGATRON_VERSION = "0.21"


def check_megatron_version() -> None:
    """Every command calls this before it imports Megatron."""
    try:
        found = metadata.version("megatron-core")
    except metadata.PackageNotFoundError:
        found = "none"
    if found.split(".")[:2] != MEGATRON_VERSION.split("."):
        raise UserError(
            f"megatron_rl needs megatron-core {MEGATRON_VERSION}, and found {found}; "
            f"run: pip install 'megatron-core=={MEGATRON_VERSION}.*'"
        )
    if importlib.util.find_spec("transformer_engine") is not None:
        from megatron_rl.device.gpu.transformer_engine import hide_if_broken  # it imports torch, which --help must not

        hide_if_broken()
