"""What a loss is given: one bin's responses, each of them whole under any layout."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from torch import Tensor

type KLEstimator = Literal["k1", "k2", "k3"]

GROUP_TOKENS = "group_tokens"
"""A note that the trainer gives each response: the loss tokens of its group in this step, over all bins and ranks."""


@dataclass(frozen=True)
class Responses:
    """How the bin's loss tokens, one response after another, belong to its responses."""

    owners: Tensor  # [tokens]: each token's response
    lengths: Tensor  # [responses], each at least 1
    notes: dict[str, Tensor] = field(default_factory=dict)
    """`Rollout.notes`: [responses], or for lists [responses, longest] padded with NaN."""
    token_notes: dict[str, Tensor] = field(default_factory=dict)
    """`Rollout.token_notes`: [tokens]."""

    def sum(self, values: Tensor) -> Tensor:
        """[tokens] → [responses]. Index the result with `owners` to go back."""
        totals = values.new_zeros(len(self.lengths)).double()
        return totals.index_add(0, self.owners, values.double()).to(values.dtype)

    def mean(self, values: Tensor) -> Tensor:
        return self.sum(values) / self.lengths


@dataclass(frozen=True)
class Totals:
    """Counts for the whole optimizer step, over all bins and ranks, with the responses that are not computed."""

    responses: int
    tokens: int
    correct_tokens: int = 0
    groups: int = 0


@dataclass(frozen=True)
class Tokens:
    """The tokens that carry a loss. Every tensor is float32 of shape [tokens]."""

    logprobs: Tensor
    """ℓ, from the policy being trained. Only this, `entropy` and `teacher_kl` have a gradient."""
    old_logprobs: Tensor
    """From the trainer's weights when the rollouts were collected."""
    generator_logprobs: Tensor
    """From the sampler; NaN where none was recorded."""
    reference_logprobs: Tensor | None
    """None unless the algorithm asks for them."""
    advantages: Tensor
    responses: Responses
    totals: Totals
    entropy: Tensor | None = None
    """−Σ p·log p over the vocabulary; None unless the algorithm asks for it."""
    teacher_logprobs: Tensor | None = None
    teacher_kl: Tensor | None = None
    """KL(policy ‖ teacher) over the vocabulary. An algorithm that learns from a teacher gets one of the two."""

    def select(self, responses: Tensor, tokens: Tensor) -> Tokens:
        """Some of the responses, by their numbers and the places of all their tokens."""
        import torch

        lengths, whole = self.responses.lengths[responses], self.responses
        chosen = Responses(
            torch.repeat_interleave(lengths, output_size=len(tokens)),
            lengths,
            {name: values[responses] for name, values in whole.notes.items()},
            {name: values[tokens] for name, values in whole.token_notes.items()},
        )
        tensors: dict[str, Any] = {
            name: values[tokens] for name, values in vars(self).items() if torch.is_tensor(values)
        }
        return replace(self, responses=chosen, **tensors)

    def kl(self, estimator: KLEstimator) -> Tensor:
        """0 without a reference."""
        if self.reference_logprobs is None:
            return self.logprobs.new_zeros(self.logprobs.shape)
        gap = self.logprobs - self.reference_logprobs
        if estimator == "k1":
            return gap
        return gap.square() / 2 if estimator == "k2" else (-gap).expm1() + gap


@dataclass(frozen=True)
class TokenLoss:
    loss: Tensor
    """[tokens]. The step's loss is the sum over all bins, divided by `totals.tokens`."""
    metrics: dict[str, Tensor] = field(default_factory=dict)
    """A vector is reported as its mean over all bins, and a scalar as its sum."""
