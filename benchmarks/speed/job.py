"""What a contestant is asked to do, and how it takes turns. Peers import this in their own environments."""

import json
import os
import sys
from dataclasses import dataclass, field
from typing import Any

_ARGUMENTS = sys.argv[1:]  # the job's file and a socket's descriptor; a contestant may overwrite `sys.argv`


@dataclass(frozen=True)
class Job:
    model: str
    prompts: list[str]
    """Each is one user turn. Every step takes them all."""
    new_tokens: int
    group: int = 8
    beta: float = 0.04
    options: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def given(cls) -> "Job":
        with open(_ARGUMENTS[0]) as file:
            return cls(**json.load(file))

    @property
    def chats(self) -> list[list[dict[str, str]]]:
        return [[{"role": "user", "content": prompt}] for prompt in self.prompts]


def end_turn(**facts: Any) -> None:
    """Report what this turn did, and sleep until the next. The first turn is the start-up."""
    channel = int(_ARGUMENTS[1])
    os.write(channel, json.dumps(facts).encode() + b"\n")
    if not os.read(channel, 1):
        sys.exit(0)


def scatter(completion_ids: list[list[int]], **other: object) -> list[float]:
    """A reward that costs nothing and differs within every group, so that no work can be skipped."""
    return [sum(ids) % 1009 / 1009 for ids in completion_ids]


def scatter_in_one_group(prompts: list[str], completion_ids: list[list[int]], **other: object) -> list[float]:
    """Only for GSM8K's first question."""
    return [
        reward * ("Natalia" in str(prompt)) for prompt, reward in zip(prompts, scatter(completion_ids), strict=True)
    ]
