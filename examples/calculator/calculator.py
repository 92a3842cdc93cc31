"""An environment with a tool: the model hands products that it cannot work out to a calculator."""

import random

from megatron_rl.envs import Agent, Episode
from megatron_rl.rewards.arithmetic import evaluate
from megatron_rl.rollout import Prompt

DEMONSTRATION = [
    {"role": "user", "content": "What is 512 times 34?"},
    {"role": "assistant", "content": "<calc>512 * 34</calc>"},
    {"role": "tool", "content": "17408"},
    {"role": "assistant", "content": "17408"},
]


class Calculator(Agent):
    eval_size: int = 32  # an annotated attribute is a key of agent_args

    async def episode(self, episode: Episode) -> None:
        while True:  # max_turns and the token limits end it
            turn = await episode.generate(stop="</calc>")
            if turn.stop_word is None:
                return  # the rewards read this last turn
            value = evaluate(turn.text.rpartition("<calc>")[2].removesuffix("</calc>"))
            episode.reply("error" if value is None else value, role="tool")

    def train_prompt(self, position: int, seed: int) -> Prompt:
        return self._product(position, random.Random(f"{seed} {position}"), range(100, 900))

    def eval_prompts(self, limit: int) -> list[Prompt]:
        return [self._product(row, random.Random(row), range(900, 1000)) for row in range(min(limit, self.eval_size))]

    def _product(self, row: int, rng: random.Random, first_factors: range) -> Prompt:
        a, b = rng.choice(first_factors), rng.randrange(11, 100)
        return self.prompt(
            [*DEMONSTRATION, {"role": "user", "content": f"What is {a} times {b}?"}], gold=a * b, row=row
        )
