"""What the rollout manager asks of a source of rollouts."""

from typing import Protocol

from megatron_rl.rollout import Group
from megatron_rl.storage.state import Backlog


class RolloutSource(Protocol):
    """Every rank calls every method."""

    @property
    def is_live(self) -> bool:
        """Whether it generates and scores its rollouts now. Only then is it asked to replace filtered groups."""

    def sample(self, number: int, round: int, iteration: int, backlog: Backlog) -> tuple[list[Group], Backlog]:
        """This rank's scored groups of rollout batch `number`, and the backlog of prompts once those are taken.

        Rounds after the first replace filtered groups. Their groups are numbered on from the last round's.
        """

    def take_metrics(self) -> dict[str, float]:
        """The source's own metrics since the last call."""
