"""What keeps the page of a long run small."""

from dataclasses import dataclass

ALL_STEPS = range(2**53)  # what a script can count exactly


@dataclass(frozen=True)
class Limits:
    """How much of each run the page holds."""

    steps: range = ALL_STEPS
    points: int = 300
    files: int = 8
    groups: int = 8
    responses: int = 16
    characters: int = 2000
