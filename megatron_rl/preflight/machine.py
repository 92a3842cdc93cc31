"""What the checks may ask of this machine. Each lack is a reason to skip, or None."""

from collections.abc import Callable
from dataclasses import dataclass

from megatron_rl.device import machine, transformer_engine


@dataclass(frozen=True)
class Machine:
    has_gpu: bool
    graphs_lack: str | None
    transformer_engine_lack: str | None
    fp8_lack: Callable[[str], str | None]
    """For a recipe."""

    @classmethod
    def here(cls) -> "Machine":
        graphs_lack = None if machine.has_gpu() else "needs a GPU, and this machine has none"
        return cls(machine.has_gpu(), graphs_lack, transformer_engine.lack(), transformer_engine.fp8_lack)
