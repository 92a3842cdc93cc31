"""`DatasetAgent`: prompts from a JSON Lines file, scored by reward functions."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from megatron_rl.envs.agent import Tokenizer
from megatron_rl.errors import UserError
from megatron_rl.jsonl import read_jsonl
from megatron_rl.rewards.scoring import RESERVED_ARGUMENTS, Reward, score_group
from megatron_rl.rollout import Messages, Prompt, Rollout


@dataclass(frozen=True)
class PromptFormat:
    """How a row becomes tokens."""

    tokenizer: Tokenizer
    max_length: int
    """The limit on prompt and response together."""
    column: str = "prompt"
    raw: bool = False
    """Send text prompts as they stand, not as a user's turn."""

    def encode(self, content: str | Messages, where: str) -> list[int]:
        if isinstance(content, str) and self.tokenizer.has_chat_template and not self.raw:
            content = [{"role": "user", "content": content}]
        try:
            tokens = self.tokenizer.encode(content)
        except UserError as error:
            raise UserError(f"{where}: {error}") from error
        if not tokens:
            raise UserError(f"{where}: the prompt has no tokens; fill it in or remove the row")
        if len(tokens) >= self.max_length:
            raise UserError(
                f"{where}: the prompt's {len(tokens)} tokens leave no room to answer within "
                f"{self.max_length}; shorten it, or raise --seq-length and --inference-max-seq-length"
            )
        return tokens


class PromptFile:
    """A file's rows, all checked when it is opened, so that a bad one cannot end a run midway."""

    def __init__(self, path: Path, env_id: str, form: PromptFormat) -> None:
        self._path, self._env_id, self._form = path, env_id, form
        self._rows = list(read_jsonl(path))
        if not self._rows:
            raise UserError(f"{path} has no rows; write one JSON object a line")
        names = dict.fromkeys(name for _, row in self._rows for name in row)
        self.columns = [name for name in names if name != form.column]
        for name in set(self.columns) & set(RESERVED_ARGUMENTS):
            raise UserError(f"{path}: the column {name!r} clashes with a reward argument; rename it")
        for index in range(len(self)):
            self[index]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Prompt:
        line, row = self._rows[index]
        where, column = f"{self._path} line {line}", self._form.column
        if column not in row:
            raise UserError(
                f"{where} has no {column!r} (it has {', '.join(row) or 'nothing'}); add it, or set prompt_column"
            )
        content = row[column]
        if not (isinstance(content, str) and content.strip()) and not _is_chat(content):
            raise UserError(
                f"{where}: {column!r} is {content!r:.60}; give text, or a list of messages with role and content"
            )
        columns = {name: row.get(name) for name in self.columns}
        return Prompt(self._env_id, index, content, self._form.encode(content, where), columns)


class DatasetAgent:
    """One-turn episodes: a row's prompt, one response, its reward."""

    def __init__(
        self,
        env_id: str,
        dataset: Path | None,
        eval_dataset: Path | None,
        rewards: Sequence[Reward],
        form: PromptFormat,
    ) -> None:
        self.env_id = env_id
        self._rewards = rewards
        self._tokenizer = form.tokenizer
        self._train = PromptFile(dataset, env_id, form) if dataset else None
        self._held_out = PromptFile(eval_dataset, env_id, form) if eval_dataset else None
        for file in filter(None, (self._train, self._held_out)):
            for reward in rewards:
                reward.check_signature(file.columns)

    def train_prompt(self, position: int, seed: int) -> Prompt:
        assert self._train is not None
        epoch, offset = divmod(position, len(self._train))
        return self._train[int(_epoch_order(len(self._train), seed, epoch)[offset])]

    def eval_prompts(self, limit: int) -> list[Prompt]:
        if self._held_out is None:
            return []
        return [self._held_out[index] for index in range(min(limit, len(self._held_out)))]

    def score(self, prompt: Prompt, rollouts: Sequence[Rollout]) -> None:
        for rollout in rollouts:
            # A stop token need not be a special one, and it is never part of the answer.
            spoken = rollout.response_tokens[: -1 if rollout.finish_reason == "stop" else None]
            rollout.response = self._tokenizer.decode(spoken)
        score_group(self._rewards, prompt, rollouts)


@functools.lru_cache(maxsize=32)
def _epoch_order(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size)


def _is_chat(content: Any) -> bool:
    return (
        isinstance(content, list)
        and len(content) > 0
        and all(isinstance(turn, dict) and {"role", "content"} <= turn.keys() for turn in content)
    )
