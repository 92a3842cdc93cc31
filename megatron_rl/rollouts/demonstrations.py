"""Rollouts that are read from datasets of conversations."""

from dataclasses import dataclass

from megatron_rl.envs import SFTAgent
from megatron_rl.envs.mix import Mix
from megatron_rl.rollout import Group, Prompt
from megatron_rl.runtime.heartbeat import HEARTBEAT
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.storage.state import Backlog


@dataclass(frozen=True)
class Demonstrations:
    mix: Mix
    """Of `SFTAgent`s alone."""
    held_out: list[Prompt]


class DemonstrationSource:
    """A conversation is a group of one. All ranks share the tokenising, since bins are dealt out afterwards anyway."""

    is_live = False

    def __init__(self, settings: Demonstrations, ranks: Ranks) -> None:
        self._mix, self._held_out, self._ranks, self._skipped = settings.mix, settings.held_out, ranks, 0
        self.trains, self.has_held_out = bool(settings.mix.shares), bool(settings.held_out)

    def read(self, number: int) -> list[Group]:
        """This rank's share of rollout batch `number`."""
        mix = self._mix
        prompts = {
            place: mix.prompt(mix.prompt_id(number, place)) for place in self._share_of(mix.prompts_per_rollout_batch)
        }
        self._skipped = sum(prompt.skipped for prompt in prompts.values())
        return [self._group(place, prompt) for place, prompt in prompts.items()]

    def read_held_out(self) -> list[Group]:
        return [self._group(place, self._held_out[place]) for place in self._share_of(len(self._held_out))]

    def sample(self, number: int, round: int, iteration: int, backlog: Backlog) -> tuple[list[Group], Backlog]:
        return self.read(number), backlog

    def take_metrics(self) -> dict[str, float]:
        return {"rl/overlong_prompts_skipped": sum(self._ranks.gather(self._skipped))}

    def _share_of(self, count: int) -> range:
        return range(self._ranks.rank, count, self._ranks.size)

    def _group(self, place: int, prompt: Prompt) -> Group:
        HEARTBEAT.beat()
        agent = self._mix.agents[prompt.env_id]
        assert isinstance(agent, SFTAgent)
        return Group(place, [agent.demonstration(prompt)])
