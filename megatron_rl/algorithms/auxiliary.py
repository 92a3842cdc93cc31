"""Models beside the policy, such as a reward model or a critic: how an algorithm describes them, and runs them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, Protocol

import numpy as np

from megatron_rl.algorithms.flags import NOT_NEGATIVE, flag
from megatron_rl.algorithms.tokens import Responses, TokenLoss
from megatron_rl.rollout import Group

if TYPE_CHECKING:
    from torch import Tensor

type ResponseLoss = Callable[[Tensor, Responses], Tensor]
"""(the model's output [tokens], its bin) → [responses]. A step minimises the mean over its mini-batch."""

type FitLoss = Callable[[Tensor, Tensor, Responses], TokenLoss]
"""(the model's output, its output before any update, its bin) → a loss and metrics, all of them [tokens].

A token's numbers may read no other token's output. A step minimises the mean over its mini-batch's tokens.
"""

type Outputs = list[list[np.ndarray]]
"""By group and rollout: one float64 for each loss token."""


@dataclass(frozen=True, kw_only=True)
class Optimisation:
    lr: float = flag("--rl-{model}-lr LR", 1e-6, "its peak learning rate", NOT_NEGATIVE)
    min_lr: float | None = flag("--rl-{model}-min-lr LR", None, "the floor of its cosine schedule", NOT_NEGATIVE)
    """None keeps the rate constant after warm-up."""
    warmup: int = flag("--rl-{model}-warmup-iters N", 0, "its warm-up", NOT_NEGATIVE)
    weight_decay: float = flag("--rl-{model}-weight-decay W", 0.0, "its weight decay", NOT_NEGATIVE)
    clip_grad: float = flag("--rl-{model}-clip-grad C", 1.0, "the limit on its gradient's norm", NOT_NEGATIVE)

    def rate(self, step: int, steps: int) -> float:
        """For the policy's step, from 0: a linear warm-up that begins above 0, then a cosine to the floor."""
        if step <= self.warmup:
            return self.lr * min(1, (step + 1) / max(self.warmup, 1))
        floor = self.lr if self.min_lr is None else self.min_lr
        return floor + (self.lr - floor) * (1 + math.cos(math.pi * (step - self.warmup) / (steps - self.warmup))) / 2


def optimizer_flags(model: str, default: Optimisation | None = None) -> Optimisation:
    """A dataclass field that the model's flags fill: for `value_model`, `--rl-value-model-lr` and the others."""
    return field(default_factory=lambda: default or Optimisation(), metadata={"model": model})


@dataclass(frozen=True, kw_only=True)
class AuxiliaryModel:
    output: Literal["logprobs", "scores"]
    """The sampled tokens' log-probs at temperature 1; or a new hidden → 1 head, read where each token is predicted."""
    optimisation: Optimisation | None = None
    """None if it is frozen."""
    batch_size: int | None = None
    """Responses in one of its optimizer steps. None is the whole rollout batch, or in `fit` as for the policy."""
    passes: int | None = None
    """Of `fit` over a rollout batch. None is as many as the policy's."""
    needs_reference: bool = False
    """Whether `prepare` runs the reference too."""


class ModelRunner(Protocol):
    """Passes over groups that many ranks hold. Each result comes back to the rank that holds its group."""

    def run(self, model: str, groups: list[Group]) -> Outputs:
        """Run an auxiliary model, "reference" or "policy", without gradients. Log-probs are at temperature 1."""

    def train(
        self, groups: list[Group], loss: ResponseLoss, model: str = "reward_model"
    ) -> tuple[Outputs, dict[str, float]]:
        """Update that model. Gives each output from before its mini-batch's step, and loss, grad_norm and lr."""

    def fit(
        self, model: str, groups: list[Group], loss: FitLoss, old: Outputs | None = None
    ) -> tuple[Outputs, dict[str, float]]:
        """Update that model in mini-batches and passes, as the policy is updated.

        Gives the outputs from before the first step, and loss, grad_norm, lr and the means of the loss's metrics.
        If `run` has given those outputs already, pass them as `old`, which saves a pass.
        """

    def log_ratios_to_reference(self, groups: list[Group]) -> Outputs:
        """ℓ_old − ℓ_ref, as the loss would see them: at the sampling temperature. ℓ_old is not computed again."""

    def gather[T](self, values: Sequence[T]) -> list[T]:
        """All ranks' values, on every rank. For a few numbers a rollout, never for tokens."""


RewardModel, Workbench = AuxiliaryModel, ModelRunner  # released names


def pair_accuracy(scores: Sequence[float], correct: Sequence[bool], tie: float = 0.5) -> float | None:
    """The share of (right, wrong) pairs that the scores order rightly. None without a pair."""
    right, wrong = ([s for s, c in zip(scores, correct, strict=True) if c == sign] for sign in (True, False))
    return float(np.heaviside(np.subtract.outer(right, wrong), tie).mean()) if right and wrong else None
