"""A weighted mix of environments, and which prompts each rollout batch gets."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from megatron_rl.envs.agent import Agent
from megatron_rl.errors import UserError
from megatron_rl.rollout import Prompt
from megatron_rl.storage.state import PromptId


@dataclass(frozen=True)
class Entry:
    agent: Agent
    weight: float
    """0 for an environment that is only evaluated."""
    arguments: dict[str, object] = field(default_factory=dict)
    """Its `agent_args`, as written."""
    teacher: tuple[str, ...] = ()
    """For distillation: a model, or the addresses of servers that hold one."""


class Mix:
    """Prompts depend on the seed and on how many were drawn before, and on nothing else."""

    def __init__(
        self, entries: Sequence[Entry], prompts_per_rollout_batch: int, seed: int, beside: "Mix | None" = None
    ) -> None:
        """`beside` is another mix that is drawn from for each rollout batch too, and is stored with this one."""
        self.entries, self._beside = entries, beside
        self._offsets: dict[str, int] = {}
        self.agents = {entry.agent.env_id: entry.agent for entry in entries}
        self.prompts_per_rollout_batch, self._seed = prompts_per_rollout_batch, seed
        training = [entry for entry in entries if entry.weight > 0]
        shares = largest_remainder([entry.weight for entry in training], prompts_per_rollout_batch)
        self.shares = {entry.agent.env_id: share for entry, share in zip(training, shares, strict=True)}
        for env_id, share in self.shares.items():
            if share == 0:
                raise UserError(
                    f"environment {env_id} would get none of the {prompts_per_rollout_batch} prompts of a step; "
                    "raise its weight or --grpo-prompts-per-step"
                )

    def prompt_id(self, rollout_batch: int, index: int) -> PromptId:
        """A rollout batch's `index`-th group: its environment, and its place in that one's endless order."""
        for env_id, share in self.shares.items():
            if index < share:
                return env_id, self._offsets.get(env_id, 0) + rollout_batch * share + index
            index -= share
        raise IndexError(index)

    def prompt_ids(self, rollout_batch: int) -> list[PromptId]:
        return [self.prompt_id(rollout_batch, index) for index in range(self.prompts_per_rollout_batch)]

    def seed_of(self, round: int) -> int:
        """Each later round of sampling has a shuffle of its own."""
        return self._seed + (round << 32)

    def prompt(self, prompt_id: PromptId, round: int = 0) -> Prompt:
        env_id, position = prompt_id
        return self.agents[env_id].train_prompt(position, self.seed_of(round))

    def drawn_before(self, rollout_batch: int) -> dict[str, int]:
        own = {env_id: self._offsets.get(env_id, 0) + rollout_batch * share for env_id, share in self.shares.items()}
        return own | (self._beside.drawn_before(rollout_batch) if self._beside else {})

    def continue_at(self, rollout_batch: int, drawn: dict[str, int]) -> None:
        """Earlier rollout batches, perhaps of another size, took `drawn` prompts."""
        self._offsets = {env_id: drawn.get(env_id, 0) - rollout_batch * share for env_id, share in self.shares.items()}
        if self._beside is not None:
            self._beside.continue_at(rollout_batch, drawn)

    def eval_prompts(self, limit: int) -> list[Prompt]:
        return [prompt for agent in self.agents.values() for prompt in agent.eval_prompts(limit)]


def has_fixed_rows(agent: Agent) -> bool:
    """Whether `epoch_order` tells its prompts' rows. A parent's cannot speak for a subclass's own `train_prompt`."""
    methods = (vars(each).keys() & {"train_prompt", "epoch_order"} for each in type(agent).__mro__)
    return "epoch_order" in next(filter(None, methods)) and agent.epoch_order(0, 0) is not None


def largest_remainder(weights: Sequence[float], total: int) -> list[int]:
    exact = [total * weight / sum(weights) for weight in weights]
    shares = [int(share) for share in exact]
    for index in sorted(range(len(exact)), key=lambda i: shares[i] - exact[i])[: total - sum(shares)]:
        shares[index] += 1
    return shares
