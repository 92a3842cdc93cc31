"""What the trainer asks of an algorithm. It knows none by name."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from megatron_rl.rollout import Group


@dataclass(frozen=True)
class Tokens:
    """The tokens of one bin that carry a loss. Every tensor is float32 of shape [tokens]."""

    logprobs: Tensor
    """ℓ, from the policy being trained. The only tensor with a gradient."""
    old_logprobs: Tensor
    """From the trainer's weights when the rollouts were collected."""
    generator_logprobs: Tensor
    """From the sampler; NaN where none was recorded."""
    reference_logprobs: Tensor | None
    """None unless the algorithm needs a reference."""
    advantages: Tensor


@dataclass(frozen=True)
class TokenLoss:
    loss: Tensor
    """[tokens]. The trainer sums it and divides by the number of loss tokens in the whole step."""
    metrics: dict[str, Tensor]
    """Each [tokens], reported as its mean."""


class Algorithm(Protocol):
    @property
    def needs_reference(self) -> bool:
        """Whether the loss reads the reference model's log-probs."""

    def advantages(self, group: Group) -> list[float]:
        """One for each rollout. Called once, on the whole group, before anything is sharded."""

    def has_gradient(self, advantage: float) -> bool:
        """False if a response with this advantage adds nothing to the loss and need not be computed."""

    def loss(self, tokens: Tokens) -> TokenLoss: ...
