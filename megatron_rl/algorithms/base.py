"""What the trainer asks of an algorithm, in the order that it asks. It knows none by name."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar, Literal

import numpy as np

from megatron_rl.algorithms.auxiliary import AuxiliaryModel, ModelRunner
from megatron_rl.algorithms.filters import GroupFilter
from megatron_rl.algorithms.flags import FlagValues, RunPlan, flag
from megatron_rl.algorithms.tokens import TokenLoss, Tokens
from megatron_rl.errors import UserError
from megatron_rl.rollout import Group, Rollout


@dataclass(frozen=True, kw_only=True)
class Algorithm:
    """A subclass needs only `advantages` and `loss`. Its fields are its settings, and `flag` gives one a flag."""

    presets: ClassVar[Mapping[str, FlagValues]] = {}
    """A built-in class's names for `--rl-algorithm`, each with its defaults. A subclass starts from the first."""
    flag_defaults: ClassVar[FlagValues] = {}
    """A subclass's own defaults, such as {"grpo_kl_beta": 0}. Flags that the user gives win."""
    learns_from: ClassVar[Literal["rewards", "teacher", "demonstrations"]] = "rewards"
    """With a teacher, `loss` gets its log-probs, and rewards are optional. Demonstrations are read, and not sampled."""
    needs_old_logprobs: ClassVar[bool] = True
    """If false, no pass is spent on them, and a batch's first training pass stands in."""
    is_on_policy: ClassVar[bool] = False
    """True if a rollout batch may get only one optimizer step."""
    warms_up_ahead: ClassVar[bool] = False
    """True to give step s the rate of step s + 1 during warm-up, so that the first is not 0."""
    second_epoch_warning: ClassVar[str | None] = None
    """Printed if the run is long enough to repeat its prompts."""
    frozen_policy_advice: ClassVar[str] = "raise --train-iters"
    """Printed if `trains_policy` is false in every step."""

    filter: GroupFilter = field(default_factory=GroupFilter)
    max_new_tokens: int = 1
    """The run's limit on a response."""
    max_length: int = sys.maxsize
    """The run's limit on prompt and response together."""
    mask_cut_off: bool = flag("--rl-mask-cut-off", False, "cut-off responses carry no loss")

    def __init_subclass__(cls, **options: object) -> None:
        """What a parent knows of its own loss's gradient need not hold for a new one, which is then always computed."""
        super().__init_subclass__(**options)
        owners = (vars(each).keys() & {"loss", "gain", "has_gradient"} for each in cls.__mro__)
        if "has_gradient" not in next(filter(None, owners)):
            cls.has_gradient = Algorithm.has_gradient  # type: ignore[method-assign]

    # Before the run starts.

    def dependent_defaults(self) -> FlagValues:
        """Defaults that follow from the other flags. The algorithm is then built again, with them."""
        return {"rl_filter_groups": "reward"} if self.filter.same_reward else {}

    def check_settings(self, run: RunPlan) -> None:
        """Raise `UserError` for settings that contradict each other, and warn of those that have no effect."""
        self.filter.check_settings(run)
        if run.group_size == 1 and run.trains:
            if self.filter.constant != "none" or self.reward_model:
                raise UserError("with --grpo-group-size 1 every group is constant, and would be filtered out; raise it")
            if self.needs_groups and not any(self.auxiliary_models.values()):  # a critic or a teacher needs no group
                run.warn("with --grpo-group-size 1 every advantage is 0, so rewards teach nothing")
        if self.is_on_policy and run.steps_per_rollout_batch > 1:
            raise UserError(
                f"--rl-algorithm {run.algorithm_name} takes one step a rollout batch; remove --grpo-iterations and "
                "--global-batch-size"
            )
        if self.reward_model and run.evaluates and type(self).rate is Algorithm.rate:
            raise UserError(f"--rl-algorithm {run.algorithm_name} has a reward model but no rate method; define it")
        if run.steps and not any(map(self.trains_policy, range(run.steps))):
            run.warn(f"the policy is frozen in all {run.steps} steps; {self.frozen_policy_advice}")

    @property
    def needs_reference(self) -> bool:
        """Whether `loss` reads the reference's log-probs."""
        return False

    @property
    def penalises_rewards(self) -> bool:
        """Whether `prepare` calls `runner.log_ratios_to_reference`."""
        return False

    @property
    def needs_groups(self) -> bool:
        """False if it learns also where a group's rewards are equal, as in a group of one."""
        return self.learns_from == "rewards"

    @property
    def needs_entropy(self) -> bool:
        return False

    @property
    def needs_teacher_kl(self) -> bool:
        """Whether `loss` reads the KL to the teacher over the whole vocabulary, in place of its log-probs."""
        return False

    @property
    def is_token_wise(self) -> bool:
        """True if a token's loss and metrics read no other token's log-probs. A rollout that is too large for one bin
        then needs no forward pass before the step."""
        return False

    @property
    def reward_model(self) -> AuxiliaryModel | None:
        """An auxiliary model that `rate` measures on held-out prompts."""
        return None

    @property
    def auxiliary_models(self) -> Mapping[str, AuxiliaryModel | None]:
        """The models beside the policy and the reference. `value_model` starts from `--rl-value-model`.

        The names end in `_model`, and are the same under all settings: None stands for one that this run lacks.
        """
        return {"reward_model": self.reward_model}

    # For each rollout batch.

    def advantages(self, group: Group) -> list[float]:
        """One for each rollout. Called once, on the whole group, before anything is dropped or sharded."""
        raise NotImplementedError

    def keep(self, group: Group, rng: np.random.Generator) -> list[Rollout]:
        """Of a group that passed the filter, those to train on. `rng` is the same whichever rank holds the group."""
        return group.rollouts

    def prepare(self, groups: list[Group], runner: ModelRunner) -> dict[str, float]:
        """Run or train models, and write on the kept rollouts what `loss` needs. Returns metrics.

        Every rank calls this with the groups that it holds, which may be none, and must use `runner` alike.
        """
        return {}

    # For each optimizer step.

    def trains_policy(self, step: int) -> bool:
        return True

    def has_gradient(self, rollout: Rollout) -> bool:
        """False if the rollout adds nothing to the loss, and need not be computed. A new `loss` resets this."""
        return True

    def loss(self, tokens: Tokens) -> TokenLoss:
        raise NotImplementedError

    # For each evaluation.

    def rate(self, groups: list[Group], runner: ModelRunner) -> list[list[float]]:
        """With a reward model: its score for each held-out rollout. Called like `prepare`."""
        raise NotImplementedError
