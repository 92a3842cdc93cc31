"""What the trainer asks of an environment."""

from collections.abc import Sequence
from typing import Protocol

from megatron_rl.rollout import Messages, Prompt, Rollout


class Tokenizer(Protocol):
    has_chat_template: bool

    def encode(self, prompt: str | Messages) -> list[int]:
        """Text as it stands, or messages through the chat template, ready for the model's turn."""

    def decode(self, tokens: Sequence[int]) -> str:
        """The text, without special tokens."""


class Agent(Protocol):
    env_id: str

    def train_prompt(self, position: int, seed: int) -> Prompt:
        """The prompt at this place in the endless training order; always the same for the same seed."""

    def eval_prompts(self, limit: int) -> list[Prompt]:
        """The held-out prompts, at most `limit`; empty if there are none."""

    def score(self, prompt: Prompt, rollouts: Sequence[Rollout]) -> None:
        """Fill in the text, the rewards and `correct`."""
