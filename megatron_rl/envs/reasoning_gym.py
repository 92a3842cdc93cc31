"""`ReasoningGymAgent`: endless prompts from reasoning-gym's generators."""

import dataclasses
import itertools
import os
import random
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from megatron_rl.digests import digest
from megatron_rl.envs.agent import Agent, Context
from megatron_rl.errors import UserError
from megatron_rl.rewards.reasoning_gym import SEEDS, VERSION, Task, score
from megatron_rl.rollout import Prompt

_INSTRUCTION = "Work through the problem, and end with the final answer alone between <answer> and </answer>."
_MAX_HELD_OUT, _DRAWS = 10_000, 200
_FOLLOWING_THE_HASH_SEED = ("isomorphic_strings", "knight_swap", "ransom_note")  # they draw from sets of strings


class ReasoningGymAgent(Agent):
    env_id = "reasoning_gym"
    tasks: dict[str, Any] | list[str] | None = None
    hold_out: int = 64
    _own_attributes = (*Agent._own_attributes, "options", "generators", "held_out", "held_out_questions")

    def configure(self, folder: Path) -> None:
        if not self.tasks:
            raise UserError("tasks is missing; name one or more, as in [chain_sum] or {chain_sum: {max_terms: 3}}")
        if not 0 <= self.hold_out <= _MAX_HELD_OUT:
            raise UserError(f"hold_out must be from 0 to {_MAX_HELD_OUT:,}")
        if len(set(self.tasks)) < len(self.tasks):
            raise UserError("tasks names a task twice; to weigh tasks, give each an entry of its own")
        given = self.tasks if isinstance(self.tasks, dict) else dict.fromkeys(self.tasks)
        if not all(isinstance(options, dict | None) for options in given.values()):
            raise UserError("a task's options must be a mapping, as in {chain_sum: {max_terms: 3}}")
        self.options = {name: options or {} for name, options in given.items()}
        self.generators = [Task(name, options) for name, options in self.options.items()]
        own = {"function": f"{score.__module__}:score", "name": "task", "verifier": True, "tasks": self.options}
        self.rewards = [own, *(self.rewards or [])]
        if self.instruction is None:
            self.instruction = _INSTRUCTION
        super().configure(folder)

    def open(self, context: Context, trains: bool) -> None:
        super().open(context, trains)
        for reward in self.rubric.rewards.values():
            reward.check_columns(["data_source", "answer", "metadata"])
        if os.environ.get("PYTHONHASHSEED", "random") == "random":
            for name in sorted(self.options.keys() & _FOLLOWING_THE_HASH_SEED):
                context.warn(f"{self.env_id}: the prompts of {name} differ in each process; set PYTHONHASHSEED=0")
        self.held_out: list[Prompt] = []
        self.held_out_questions: set[object] = set()
        numbers = itertools.count()
        for task in itertools.islice(itertools.cycle(self.generators), self.hold_out):
            self.held_out.append(self._first_usable(task, numbers, self.held_out_questions))
            self.held_out_questions.add(self.held_out[-1].content)
        for position in range(len(self.generators) if trains else 0):
            self.train_prompt(position, 0)

    def train_prompt(self, position: int, seed: int) -> Prompt:
        """The tasks take turns. Questions are compared as text, since two seeds may give the same one."""
        draws = random.Random(f"{seed} {position}")
        numbers = (draws.randrange(SEEDS) for _ in itertools.count())
        return self._first_usable(self.generators[position % len(self.generators)], numbers, self.held_out_questions)

    def eval_prompts(self, limit: int) -> list[Prompt]:
        return self.held_out[:limit]

    def facts(self) -> dict[str, str]:
        return {"rows": f"endless to train on, {self.hold_out:,} held out", "tasks": ", ".join(self.options)}

    def fingerprint(self) -> str:
        return digest([VERSION, repr([(name, sorted(own.items())) for name, own in self.options.items()])])

    def _first_usable(self, task: Task, numbers: Iterable[int], taken: Collection[object]) -> Prompt:
        overlong = 0
        for number in itertools.islice(numbers, _DRAWS):
            try:
                item = task.item(number)
            except Exception as error:  # some generators search, and give up on some seeds
                problem = f"raised {type(error).__name__}: {error!s:.200}; change its options"
                continue
            if item["question"] in taken:
                problem = "was held out; lower hold_out, or widen the task's options"
            elif self.prompting.tokens(item["question"]) is None:
                overlong, problem = overlong + 1, "left no room to answer; raise --seq-length"
            else:
                columns = {"data_source": task.name, "answer": item["answer"], "metadata": item["metadata"]}
                prompt = self.prompt(item["question"], item["answer"], number, **columns)
                return dataclasses.replace(prompt, skipped=overlong)
        raise UserError(f"task {task.name} gave no usable question in {_DRAWS} draws, and the last {problem}")
