"""The toy task. It reads no dataset, so it needs none of the packages for that."""

import random

from megatron_rl.envs import Agent
from megatron_rl.rollout import Prompt


class RandomPrompts(Agent):
    vocabulary: int
    longest: int
    shortest: int = 1
    rows: int | None = None
    """The prompts repeat after so many."""

    def train_prompt(self, position: int, seed: int) -> Prompt:
        row = position % self.rows if self.rows else position
        return self.prompt(random_text(row, self.vocabulary, self.shortest, self.longest), row=row)


def random_text(row: int, vocabulary: int, shortest: int, longest: int) -> str:
    rng = random.Random(row)
    return " ".join(f"t{token}" for token in rng.choices(range(vocabulary), k=rng.randint(shortest, longest)))


def even_share(completion_ids: list[list[int]]) -> list[float]:
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]
