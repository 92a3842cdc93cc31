"""What one stage is asked to do. The command, which imports no torch, hands this to the stage's own process."""

from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
STAGES = {"correctness": "correctness", "profile": "profiles", "trl": "beside_trl"}
"""Each stage's module, the most telling first."""


@dataclass(frozen=True)
class Plan:
    name: str
    output: str
    scratch: str
    """For models and runs. Their logs are copied out before it is removed."""
    deadline: float
    """As `time.time()`."""
    run_seconds: float
    checks: list[str]
    flags: list[str]
    rehearses: bool
