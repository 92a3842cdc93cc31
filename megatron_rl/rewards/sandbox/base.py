"""What every sandbox takes and gives."""

from dataclasses import dataclass
from typing import Literal, Protocol

from megatron_rl.errors import UserError


def require_within(name: str, value: float, least: float, most: float) -> None:
    if not least <= value <= most:
        raise UserError(f"{name} is {value}; it must be from {least:,} to {most:,}")


@dataclass(frozen=True)
class Limits:
    seconds: float = 10.0
    """On the wall clock, from the start of the program's interpreter."""
    memory_mb: int = 1024
    """The address space of each process."""
    output_bytes: int = 2**20
    """For each of standard output and standard error."""

    def __post_init__(self) -> None:
        require_within("seconds", self.seconds, 0.1, 3600)
        require_within("memory_mb", self.memory_mb, 64, 2**20)


@dataclass(frozen=True)
class Outcome:
    """What a program did. All of it is the program's own doing: a sandbox that fails raises `Outage`."""

    status: int | None
    """None if a limit stopped it."""
    stdout: str
    stderr: str
    seconds: float
    exceeded: Literal["time", "output"] | None = None


class Sandbox(Protocol):
    def run(self, program: str, stdin: str, limits: Limits) -> Outcome:
        """Run Python source as a script, and wait for its end. Several threads may call this at once."""

    def check(self, limits: Limits) -> None:
        """Raise `UserError` unless a small program runs within these limits."""


def encoded(text: str) -> bytes:
    """Half a character, which a model can write, must not break the sandbox."""
    return text.encode(errors="replace")
