"""Calling reward functions on a group, and combining their scores."""

import asyncio
import copy
import inspect
import math
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from megatron_rl.errors import UserError
from megatron_rl.rollout import Prompt, Rollout

RESERVED_ARGUMENTS = ("prompts", "completions", "completion_ids", "finish_reasons")


@dataclass(frozen=True)
class Reward:
    """A function with TRL's signature: `f(prompts, completions, completion_ids, **columns)`."""

    name: str
    function: Callable[..., Any]
    weight: float = 1.0

    def check_signature(self, columns: Sequence[str]) -> None:
        """Refuse, before any sampling, a function that needs an argument the dataset cannot give."""
        offered = [*RESERVED_ARGUMENTS, *columns]
        try:
            inspect.signature(self.function).bind(**self._accepted(dict.fromkeys(offered)))
        except TypeError as error:
            raise UserError(
                f"reward {self.name} cannot be called ({error}); it may take {', '.join(offered)}"
            ) from None

    def __call__(self, arguments: dict[str, list[Any]]) -> list[float | None]:
        try:
            # A copy, so that a function which edits its arguments cannot change what is trained on.
            scores = self.function(**copy.deepcopy(self._accepted(arguments)))
            if inspect.iscoroutine(scores):
                with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
                    scores = runner.run(scores)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            raise UserError(
                f"reward {self.name} raised {type(error).__name__}: {error} ({frame.filename} line "
                f"{frame.lineno}); fix it, or return None for a response that it cannot score"
            ) from error
        return self._checked(scores, len(arguments["completions"]))

    def _accepted(self, arguments: dict[str, Any]) -> dict[str, Any]:
        parameters = inspect.signature(self.function).parameters
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            return arguments
        return {name: value for name, value in arguments.items() if name in parameters}

    def _checked(self, scores: Any, count: int) -> list[float | None]:
        if hasattr(scores, "tolist"):
            scores = scores.tolist()
        fix = f"return a list of {count} finite numbers or None, one for each completion"
        if not isinstance(scores, list | tuple) or len(scores) != count:
            raise UserError(f"reward {self.name} returned {scores!r:.80}; {fix}")
        for score in scores:
            if score is not None and (not hasattr(score, "__float__") or math.isinf(score)):
                raise UserError(f"reward {self.name} returned the score {score!r:.80}; {fix}")
        return [None if score is None or math.isnan(score) else float(score) for score in scores]


def score_group(rewards: Sequence[Reward], prompt: Prompt, rollouts: Sequence[Rollout]) -> None:
    """Set each rollout's reward: the weighted sum of the scores that apply to it."""
    # As in TRL, a completion has its prompt's form: text for text, messages for messages.
    chat = not isinstance(prompt.content, str)
    arguments: dict[str, list[Any]] = {
        **{name: [value] * len(rollouts) for name, value in prompt.columns.items()},
        "prompts": [prompt.content] * len(rollouts),
        "completions": [[{"role": "assistant", "content": r.response}] if chat else r.response for r in rollouts],
        "completion_ids": [r.response_tokens for r in rollouts],
        "finish_reasons": [r.finish_reason for r in rollouts],
    }
    table = [reward(arguments) for reward in rewards]
    for rollout, scores in zip(rollouts, zip(*table, strict=True), strict=True):
        scored = list(zip(rewards, scores, strict=True))
        rollout.rewards = {reward.name: score for reward, score in scored}
        terms = [reward.weight * score for reward, score in scored if score is not None]
        rollout.reward = math.fsum(terms) if terms else None
        rollout.correct = None if rollout.reward is None else rollout.reward > 0
