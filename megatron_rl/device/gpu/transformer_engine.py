"""What this machine's Transformer Engine offers. A lack reads on from a flag's name, and ends with the remedy."""

import functools
import importlib
import importlib.util
import sys

from packaging.version import Version

from megatron_rl.device import machine
from megatron_rl.device.machine import NO_GPU, has_gpu

OLDEST = "2.8"
_INSTALL = "use NVIDIA's PyTorch container, or run: pip install --no-build-isolation 'transformer-engine[pytorch]'"
_RECIPE_CHECKS = {"mxfp8": "is_mxfp8_available", "blockwise": "is_fp8_block_scaling_available"}
_LEAST_CAPABILITY = {"mxfp8": (10, 0), "blockwise": (9, 0)}


def lack() -> str | None:
    """Why Transformer Engine's layers cannot run here."""
    if machine.assumed:
        return None
    if not has_gpu():
        return f"{NO_GPU}; remove it"
    if failure := _import_failure():
        return f"needs Transformer Engine, which {failure}; {_INSTALL}"
    installed = importlib.import_module("transformer_engine").__version__
    if Version(installed).release < Version(OLDEST).release:
        return f"needs Transformer Engine {OLDEST} or later, and this is {installed}; {_INSTALL}"
    return None


def fp8_lack(recipe: str) -> str | None:
    if lacking := lack():
        return lacking
    if machine.assumed:
        least = _LEAST_CAPABILITY.get(recipe, (8, 9))
        return None if machine.capability() >= least else f"cannot run the {recipe} recipe on this GPU; remove it"
    state = importlib.import_module("transformer_engine.pytorch.fp8").FP8GlobalStateManager
    for check, remedy in (
        ("is_fp8_available", "remove it"),
        (_RECIPE_CHECKS.get(recipe), "use --fp8-recipe tensorwise"),
    ):
        is_available, reason = getattr(state, check)() if check else (True, "")
        if not is_available:
            return f"cannot run with the {recipe} recipe on this GPU ({reason.rstrip('.')}); {remedy}"
    return None


def adam_name() -> str:
    """Megatron takes the first of these that it can import, whichever layers are in use."""
    package = importlib.import_module("megatron.core.optimizer").Adam.__module__.partition(".")[0]
    fused = {"transformer_engine": "Transformer Engine's FusedAdam", "apex": "Apex's FusedAdam"}
    return fused.get(package, "torch's fused AdamW")


def hide_if_broken() -> None:
    """Call before importing Megatron, which would fail with it, even for a run on local layers."""
    if is_installed() and _import_failure():
        for name in [name for name in sys.modules if name.startswith("transformer_engine.")]:
            del sys.modules[name]
        sys.modules["transformer_engine"] = None  # type: ignore[assignment]


@functools.cache
def is_installed() -> bool:
    return importlib.util.find_spec("transformer_engine") is not None


@functools.cache
def _import_failure() -> str | None:
    if not is_installed():
        return "is not installed"
    try:
        importlib.import_module("transformer_engine.pytorch")
    except Exception as error:  # it loads several native libraries, and each fails in its own way
        return f"is installed but does not load ({str(error).strip()[:200]})"
    return None
