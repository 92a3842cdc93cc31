"""A second model beside the policy: how an algorithm describes it, and what it can do with it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
from torch import Tensor

from megatron_rl.algorithms.tokens import Responses
from megatron_rl.rollout import Group

type ResponseLoss = Callable[[Tensor, Responses], Tensor]
"""(the model's output [tokens], its bin) → [responses]. A step descends the mean over its mini-batch."""

type Outputs = list[list[np.ndarray]]
"""By group and rollout: one float64 for each loss token."""


@dataclass(frozen=True, kw_only=True)
class Optimisation:
    lr: float = 1e-6
    min_lr: float | None = None
    """None keeps the rate constant after warm-up."""
    warmup: int = 0
    weight_decay: float = 0.0
    clip_grad: float = 1.0

    def rate(self, step: int, steps: int) -> float:
        """For the policy's step, from 0: a linear warm-up that begins above 0, then a cosine to the floor."""
        if step <= self.warmup:
            return self.lr * min(1, (step + 1) / max(self.warmup, 1))
        floor = self.lr if self.min_lr is None else self.min_lr
        return floor + (self.lr - floor) * (1 + math.cos(math.pi * (step - self.warmup) / (steps - self.warmup))) / 2


@dataclass(frozen=True, kw_only=True)
class AuxiliaryModel:
    output: Literal["logprobs", "scores"]
    """The sampled tokens' log-probs at temperature 1; or a new hidden → 1 head, read where each token is predicted."""
    optimisation: Optimisation | None
    """None if it is never trained."""
    batch_size: int | None = None
    """Responses in one of its optimizer steps. None is the whole collection."""
    needs_reference: bool = False


class ModelRunner(Protocol):
    """Passes over groups that many ranks hold. Each result comes back to the rank that holds its group."""

    def run(self, model: str, groups: list[Group]) -> Outputs:
        """Without gradients. Log-probs are at temperature 1."""

    def train(
        self, groups: list[Group], loss: ResponseLoss, model: str = "reward_model"
    ) -> tuple[Outputs, dict[str, float]]:
        """Update the reward model. Gives each output from before its mini-batch's step, and loss, grad_norm and lr."""

    def gather[T](self, values: Sequence[T]) -> list[T]:
        """All ranks' values, on every rank. For a few numbers a rollout, never for tokens."""


RewardModel, Workbench = AuxiliaryModel, ModelRunner


def pair_accuracy(scores: Sequence[float], correct: Sequence[bool], tie: float = 0.5) -> float | None:
    """The share of (right, wrong) pairs that the scores order rightly. None without a pair."""
    right, wrong = ([s for s, c in zip(scores, correct, strict=True) if c == sign] for sign in (True, False))
    return float(np.heaviside(np.subtract.outer(right, wrong), tie).mean()) if right and wrong else None
