"""What the trainer asks of an algorithm, in the order that it asks. It knows none by name."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, ClassVar

import numpy as np

from megatron_rl.algorithms.auxiliary import ModelRunner, RewardModel
from megatron_rl.algorithms.filters import GroupFilter
from megatron_rl.algorithms.tokens import TokenLoss, Tokens
from megatron_rl.rollout import Group, Rollout


@dataclass(frozen=True, kw_only=True)
class Algorithm:
    """Flags fill the fields; config/algorithm_flags.py says which. A subclass needs only `advantages` and `loss`."""

    flag_defaults: ClassVar[Mapping[str, Any]] = MappingProxyType({})
    """By argument name, such as {"grpo_kl_beta": 0}. Flags that the user gives win."""
    needs_old_logprobs: ClassVar[bool] = True
    """If false, no pass is spent on them, and a batch's first training pass stands in."""
    is_on_policy: ClassVar[bool] = False
    """True if a collection may get only one optimizer step."""
    warms_up_ahead: ClassVar[bool] = False
    """True to give step s the rate of step s + 1 during warm-up, so that the first is not 0."""

    filter: GroupFilter = field(default_factory=GroupFilter)
    max_new_tokens: int = 1
    """The configured limit on a response."""
    max_length: int = sys.maxsize
    """And on prompt and response together."""
    mask_cut_off: bool = False

    def __init_subclass__(cls, **options: Any) -> None:
        """What a parent knows of its own loss's gradient need not hold for a new one, which is then always computed."""
        super().__init_subclass__(**options)
        owners = (vars(each).keys() & {"loss", "gain", "has_gradient"} for each in cls.__mro__)
        if "has_gradient" not in next(filter(None, owners)):
            cls.has_gradient = Algorithm.has_gradient  # type: ignore[method-assign]

    @property
    def needs_reference(self) -> bool:
        """Whether `loss` reads the reference's log-probs."""
        return False

    @property
    def needs_entropy(self) -> bool:
        return False

    @property
    def reward_model(self) -> RewardModel | None:
        return None

    @property
    def auxiliary_models(self) -> Mapping[str, RewardModel | None]:
        return {"reward_model": self.reward_model}

    def advantages(self, group: Group) -> list[float]:
        """One for each rollout. Called once, on the whole group, before anything is dropped or sharded."""
        raise NotImplementedError

    def keep(self, group: Group, rng: np.random.Generator) -> list[Rollout]:
        """Of a group that passed the filter, those to train on. `rng` is the same whichever rank holds the group."""
        return group.rollouts

    def prepare(self, groups: list[Group], runner: ModelRunner) -> dict[str, float]:
        """Run the reward model, and write on the kept rollouts what `loss` needs. Returns metrics.

        Every rank calls this with the groups that it holds, which may be none, and must use `runner` alike.
        """
        return {}

    def trains_policy(self, step: int) -> bool:
        return True

    def has_gradient(self, rollout: Rollout) -> bool:
        """False if the rollout adds nothing to the loss, and need not be computed. A new `loss` resets this."""
        return True

    def loss(self, tokens: Tokens) -> TokenLoss:
        raise NotImplementedError

    def rate(self, groups: list[Group], runner: ModelRunner) -> list[list[float]]:
        """With a reward model: its score for each held-out rollout. Called like `prepare`."""
        raise NotImplementedError
