"""The toy task. It reads no dataset, so it needs none of the packages for that."""

import random

from megatron_rl.envs import Agent
from megatron_rl.rollout import Prompt


class RandomPrompts(Agent):
    vocabulary: int
    longest: int

    def train_prompt(self, position: int, seed: int) -> Prompt:
        rng = random.Random(position)
        tokens = rng.choices(range(self.vocabulary), k=rng.randint(1, self.longest))
        return self.prompt(" ".join(f"t{token}" for token in tokens), row=position)


def even_share(completion_ids: list[list[int]]) -> list[float]:
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]
