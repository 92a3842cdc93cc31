"""What the checks may ask of this machine. Each lack is a reason to skip, or None."""

from collections.abc import Callable
from dataclasses import dataclass

from megatron_rl.device import machine
from megatron_rl.device.gpu import transformer_engine


@dataclass(frozen=True)
class Machine:
    has_gpu: bool
    graphs_lack: str | None
    transformer_engine_lack: str | None
    fp8_lack: Callable[[str], str | None]
    """For a recipe."""

    @classmethod
    def here(cls) -> "Machine":
        lacks = _reason(machine.gpu_lack()), _reason(transformer_engine.lack())
        return cls(machine.has_gpu(), *lacks, lambda recipe: _reason(transformer_engine.fp8_lack(recipe)))


def _reason(lack: str | None) -> str | None:
    """The user has typed no flag to remove."""
    return lack and lack.removesuffix("; remove it")
