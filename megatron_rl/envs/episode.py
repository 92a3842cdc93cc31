"""`Episode`: one rollout in the making. An agent calls `generate`, and answers with `reply` or `append`."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

import numpy as np

from megatron_rl.envs.prompting import Prompting, stop_word_in
from megatron_rl.errors import UserError, describe
from megatron_rl.rewards.verdict import Failure, Score, checked_score
from megatron_rl.rollout import Completion, FinishReason, Messages, Prompt, Rollout

_CLOSER = re.compile(r"\s*(</|[})\]$`])")
_TOKENS_AT_A_SEAM = 8

type Sampler = Callable[[list[int], int, tuple[str, ...]], Awaitable[Completion]]
"""(tokens so far, most new tokens, stop words) → what the policy sampled."""


@dataclass(frozen=True)
class Turn:
    text: str
    """What was sampled, up to the end of a stop word, and without a stop token."""
    finish_reason: FinishReason
    stop_word: str | None = None
    opening: str = ""
    """What stood in this turn before `text` was sampled: a prefill, or reasoning that the template opened."""


@dataclass(frozen=True)
class Budget:
    tokens: int
    """The most tokens to sample, over all turns."""
    turns: int | None = None
    seconds: float | None = None
    """The time limit on the agent's own code, from one turn to the next."""
    score_when_spent: float | None = None


class _OutOfRoom(BaseException):
    """Ends an episode from inside `generate`. An agent's `except Exception` must not catch it."""


class Episode:
    """Tokens are only ever added: what the model sampled is what it reads in later turns, and what is trained on."""

    def __init__(
        self, prompt: Prompt, prompting: Prompting, sampler: Sampler, budget: Budget, stop: Sequence[str] = ()
    ) -> None:
        assert prompting.tokenizer is not None
        self.prompt = prompt
        self._prompting, self._tokenizer = prompting.with_variables(prompt.template_variables), prompting.tokenizer
        self._sampler, self._budget, self._stop = sampler, budget, tuple(stop)
        self.rollout = Rollout(
            prompt.tokens, [], env_id=prompt.env_id, row=prompt.row, columns=prompt.columns, prompt=prompt.content
        )
        self.rollout.images = prompt.images
        self._mask: list[int] = []
        self._logprobs: list[float] = []
        self._turns: Messages = []
        self._replies: Messages = []  # these two join the rollout only if the model gets to read them
        self._appended = ""
        self._turns_taken = 0
        self._generating = False
        self._stop_word: str | None = None

    async def generate(self, stop: str | Sequence[str] = (), max_new_tokens: int | None = None) -> Turn:
        """The model's next turn. With no tokens or turns left, this ends the episode as cut off."""
        if self._generating:
            raise UserError("calls generate() while another call is running; await them one after another")
        words = self._stop + ((stop,) if isinstance(stop, str) else tuple(stop))
        if "" in words or (max_new_tokens is not None and max_new_tokens < 1):
            raise UserError("calls generate() with an empty stop word, or with max_new_tokens below 1")
        observed = self._observed_tokens()
        context = self.prompt.tokens + self.rollout.response_tokens + observed
        room = min(self._prompting.max_length - len(context), self._budget.tokens - sum(self._mask))
        if room < 1 or self._turns_taken == self._budget.turns:
            raise _OutOfRoom
        self._generating = True
        self._clock.reschedule(None)
        try:
            completion = await self._sampler(context, min(room, max_new_tokens or room), words)
        finally:
            self._generating = False
            self._start_clock()
        return self._add(observed, completion, words)

    def reply(self, content: object, role: str = "user", **fields: object) -> None:
        """End the model's turn, and add a message through the chat template. `role` may also be "tool"."""
        if not self._turns or self._appended:
            raise UserError("calls reply() before generate(), or straight after append()")
        self._replies.append({"role": role, "content": str(content), **fields})

    def append(self, text: object) -> None:
        """Add text with no template, for the model to go on from."""
        if self._replies:
            raise UserError("calls append() straight after reply(); call generate() between them")
        self._appended += str(text)

    async def play(self, script: Callable[["Episode"], Awaitable[Score]]) -> Score | Failure:
        """Run an agent's `episode`, and complete `rollout` however it ends."""
        outcome: Score | Failure = None
        try:
            async with asyncio.timeout(None) as self._clock:
                self._start_clock()
                outcome = checked_score(await script(self))
            if not self._turns:
                outcome = Failure("never called generate()")
        except _OutOfRoom:
            self.rollout.finish_reason, outcome = "length", self._budget.score_when_spent
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            late = f"did not go on within its episode_timeout of {self._budget.seconds} s"
            outcome = Failure(late if self._clock.expired() else describe(error))
        if self._stop_word and not _CLOSER.match(self._stop_word):  # "\nQuestion:" is no part of the answer
            self._turns[-1]["content"] = self._turns[-1]["content"].removesuffix(self._stop_word)
        rollout = self.rollout
        rollout.loss_mask = self._mask
        rollout.logprobs = None if np.isnan(self._logprobs).any() else self._logprobs
        rollout.turns = self._turns if len(self._turns) > 1 else None
        is_chat = any(turn["role"] != "assistant" and "inline" not in turn for turn in self._turns)
        rollout.response = ("\n" if is_chat else "").join(turn["content"] for turn in self._turns)
        return outcome

    def _start_clock(self) -> None:
        if self._budget.seconds is not None and not self._clock.expired():
            self._clock.reschedule(asyncio.get_running_loop().time() + self._budget.seconds)

    def _observed_tokens(self) -> list[int]:
        room = self._prompting.max_length - len(self.prompt.tokens) - len(self.rollout.response_tokens)
        if self._prompting.cannot_fit(self._appended + "".join(reply["content"] for reply in self._replies), room):
            raise _OutOfRoom
        if self._replies:
            return self._prompting.between_turns(self.prompt.content, self._replies, self.rollout.response_tokens[-1])
        return self._tokenizer.encode_piece(self._appended, special=False) if self._appended else []

    def _add(self, observed: list[int], completion: Completion, words: tuple[str, ...]) -> Turn:
        rollout, tokens = self.rollout, completion.tokens
        rollout.response_tokens += observed
        self._turns_taken += 1
        for first, version in ((0, completion.policy_version), *completion.later_versions):
            rollout.policy_versions.append((len(rollout.response_tokens) + first, version))
        rollout.response_tokens += tokens
        rollout.finish_reason = completion.finish_reason
        self._mask += [0] * len(observed) + [1] * len(tokens)
        self._logprobs += [0.0] * len(observed) + completion.logprobs
        if completion.routes is not None:  # earlier tokens keep the experts that they were sampled with
            known = completion.routes[:0] if rollout.routes is None else rollout.routes
            rollout.routes = np.concatenate([known, completion.routes[len(known) :]])

        # A stop token need not be a special one, and it is never part of the answer.
        said = tokens[: -1 if tokens[-1] in self._tokenizer.stop_tokens else None]
        text = self._tokenizer.read(said)
        if not self._replies and (self._turns or self.prompt.opening):
            # SentencePiece drops the space that a text starts with, and this one goes on from another.
            before = (rollout.response_tokens[-len(tokens) - 1 : -len(tokens)] or self.prompt.tokens)[-1:]
            read, start = self._tokenizer.read, said[:_TOKENS_AT_A_SEAM]
            if read(before + start) == f"{read(before)} {read(start)}":
                text = f" {text}"
        word = stop_word_in(tokens, words, self._tokenizer) if words and completion.finish_reason == "stop" else None
        if word is not None and word in text:
            text = text[: text.index(word) + len(word)]
        inline = [{"role": "tool", "content": self._appended, "inline": True}] if self._appended else []
        opening = "" if self._turns else self.prompt.opening
        if self._replies:
            opening = self._prompting.opened_reasoning(self._tokenizer.decode(observed, special=True))
        self._turns += [*self._replies, *inline, {"role": "assistant", "content": opening + text}]
        self._replies, self._appended, self._stop_word = [], "", word
        return Turn(text, completion.finish_reason, word, opening)
