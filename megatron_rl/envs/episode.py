"""`Episode`: one rollout in the making. Every model call of an agent goes through it, and is recorded."""

import asyncio
import contextlib
import contextvars
import dataclasses
import functools
import itertools
import math
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from megatron_rl.calls import Call, RolloutBuilder
from megatron_rl.envs.conversation import ChatStyle, Conversation, Message, Tool
from megatron_rl.envs.prompting import Prompting, stop_word_in
from megatron_rl.envs.transcript import Transcript, without_stop_word
from megatron_rl.errors import Outage, UserError, describe
from megatron_rl.rewards.reasoning import split_reasoning
from megatron_rl.rewards.verdict import Failure, Score, checked_score
from megatron_rl.rollout import Completion, FinishReason, Messages, Prompt, Rollout

_TOKENS_AT_A_SEAM = 8
_TOO_LONG, _SPENT = (
    "the prompt is too long: the maximum context length is",
    "the episode has used all its tokens or turns",
)
PLAYING = contextvars.ContextVar["Episode"]("playing")
"""The episode that a task belongs to."""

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
class Reply:
    """All that is known of one model call."""

    number: int
    """Its place among the episode's calls, from 0."""
    prompt_tokens: list[int]
    completion: Completion
    text: str
    stop_word: str | None
    message: Message = dataclasses.field(default_factory=dict)
    """For a chat."""
    problem: str | None = None
    """What is wrong with a tool call in the text."""


@dataclass(frozen=True)
class Budget:
    tokens: int
    """The most tokens to sample, over all turns."""
    turns: int | None = None
    seconds: float | None = None
    """The time limit on the agent's own code, from one turn to the next."""
    score_when_spent: float | None = None


class Session(Protocol):
    """An episode's access over HTTP."""

    base_url: str
    api_key: str

    def close(self) -> None: ...


type OpenSession = Callable[["Episode", asyncio.AbstractEventLoop], Session]


class ContextTooLong(Exception):
    """A call's prompt leaves no room to answer. An agent may shorten it and go on; if not, the episode is cut off."""


class BudgetSpent(BaseException):
    """Ends an episode from inside a call. An agent's `except Exception` must not catch it."""


class Episode:
    """Sampled tokens are recorded as they are, each with the context that it was sampled in, and trained on once.

    `generate`, `reply` and `append` grow one sequence. `chat` and `complete` take any history, and may run at once.
    """

    def __init__(
        self,
        prompt: Prompt,
        prompting: Prompting,
        sampler: Sampler,
        budget: Budget,
        stop: Sequence[str] = (),
        style: ChatStyle | None = None,
        open_session: OpenSession | None = None,
    ) -> None:
        assert prompting.tokenizer is not None
        self.prompt = prompt
        self._prompting, self._tokenizer = prompting.with_variables(prompt.template_variables), prompting.tokenizer
        self._sampler, self._budget, self._stop = sampler, budget, tuple(stop)
        self.rollout = Rollout(
            prompt.tokens, [], env_id=prompt.env_id, row=prompt.row, columns=prompt.columns, prompt=prompt.content
        )
        self.rollout.images = prompt.images
        self._builder = RolloutBuilder(self.rollout)
        self._conversation = Conversation(style or ChatStyle(prompting), prompt, self._builder.sequence)
        self._open_session = open_session
        self._session: Session | None = None
        self._opening = threading.Lock()
        self._transcript = Transcript(self._builder)
        self._turn_rewards: dict[int, float] = {}
        self._calls_begun = self._sampled = self._pauses = 0
        self._finish_reasons: dict[int, FinishReason] = {}  # of the calls that are not discarded
        self._is_spent = self._last_was_refused = self._has_ended = False
        self._with_images: list[int] = []
        # Of `generate`'s sequence. Replies and appended text join it only if the model gets to read them.
        self._last_turn: int | None = None
        self._replies: Messages = []
        self._appended = ""
        self._generating = False

    @functools.cached_property
    def messages(self) -> Messages:
        """The prompt as messages, with the environment's system prompt and instruction. The agent may change them."""
        return self._prompting.messages(self.prompt.content)

    @functools.cached_property
    def base_url(self) -> str:
        """Where an OpenAI client reaches this episode. It ends in /v1; Anthropic's client takes it with or without."""
        return self._opened().base_url

    @functools.cached_property
    def api_key(self) -> str:
        """Names this episode, and works until it ends."""
        return self._opened().api_key

    async def chat(
        self,
        messages: Messages,
        tools: Sequence[Tool] | None = None,
        *,
        stop: str | Sequence[str] = (),
        max_new_tokens: int | None = None,
    ) -> Message:
        """One model call on any history. The assistant's message may have `reasoning_content` and `tool_calls`."""
        return (await self.chat_reply(messages, tools, stop=stop, max_new_tokens=max_new_tokens)).message

    async def chat_reply(
        self,
        messages: Messages,
        tools: Sequence[Tool] | None = None,
        *,
        stop: str | Sequence[str] = (),
        max_new_tokens: int | None = None,
        variables: dict[str, object] | None = None,
        reads_tools: bool = True,
    ) -> Reply:
        """`chat`, with the tokens too. `variables` are for the chat template."""
        if (question := self._conversation.ask(messages, tools, variables or {})) is None:
            raise self._too_long()
        reply = await self._call(question.encoded.tokens, max_new_tokens, self._words("chat", stop, max_new_tokens))
        in_full = without_stop_word(reply.text, reply.stop_word)
        text = in_full if reply.stop_word in self._stop else reply.text.removesuffix(reply.stop_word or "")
        message, problem = self._conversation.answer(question, reply.number, reply.completion.tokens, text, reads_tools)
        said = question.encoded.opening + in_full
        turn: Message = {"role": "assistant", "content": said}
        if calls := message.get("tool_calls"):
            reasoning = said.removesuffix(split_reasoning(said)[1])
            turn |= {"content": reasoning + message["content"], "tool_calls": calls}
        if not reply.number and question.messages != self._prompting.messages(self.prompt.content):
            self.rollout.prompt = question.messages
        read = itertools.takewhile(lambda each: each["role"] != "assistant", reversed(question.messages))
        self._transcript.add([*read][::-1] if reply.number else [], turn | ({"is_error": True} if problem else {}))
        return dataclasses.replace(reply, message=message, problem=problem)

    def count_tokens(self, messages: Messages, tools: Sequence[Tool] | None = None) -> int:
        """Of the prompt that `chat` would make, up to the limit on a sequence."""
        question = self._conversation.ask(messages, tools, {})
        return self._prompting.max_length if question is None else len(question.encoded.tokens)

    async def complete(
        self, tokens: Sequence[int], *, stop: str | Sequence[str] = (), max_new_tokens: int | None = None
    ) -> Reply:
        """One model call on token ids, for an agent that renders its own prompts."""
        if not tokens or not all(type(token) is int and 0 <= token < self._tokenizer.vocab_size for token in tokens):
            raise UserError(f"a prompt must be one or more token ids, each below {self._tokenizer.vocab_size}")
        reply = await self._call(list(tokens), max_new_tokens, self._words("complete", stop, max_new_tokens))
        (_, before), (start, _) = [(0, 0), *self._builder.spans][-2:]
        read = self._tokenizer.decode(self.rollout.response_tokens[before:start], special=True)
        if not reply.number and reply.prompt_tokens != self.prompt.tokens:
            self.rollout.prompt = self._tokenizer.decode(tokens, special=True)
        given = [{"role": "user", "content": read}] if read else []
        self._transcript.add(given, {"role": "assistant", "content": reply.text})
        return reply

    async def generate(self, stop: str | Sequence[str] = (), max_new_tokens: int | None = None) -> Turn:
        """The model's next turn. With no tokens or turns left, this ends the episode as cut off."""
        if self._generating:
            raise UserError("calls generate() while another call is running; await them one after another")
        words, is_first = self._words("generate", stop, max_new_tokens), self._last_turn is None
        so_far = self.prompt.tokens if self._last_turn is None else self._builder.sequence(self._last_turn)
        observed = self._observed_tokens(so_far)
        self._generating = True
        try:
            reply = await self._call(so_far + observed if observed else so_far, max_new_tokens, words)
        except ContextTooLong:
            raise self._spent() from None
        finally:
            self._generating = False
        text, opening = reply.text, self.prompt.opening if is_first else ""
        if self._replies:
            opening = self._prompting.opened_reasoning(self._tokenizer.decode(observed, special=True))
        elif opening or not is_first:
            text = self._seam(reply) + text
        inline = [{"role": "tool", "content": self._appended, "inline": True}] if self._appended else []
        said = {"role": "assistant", "content": opening + text}
        self._transcript.add([*self._replies, *inline], said, reply.stop_word)
        self._replies, self._appended, self._last_turn = [], "", reply.number
        return Turn(text, reply.completion.finish_reason, reply.stop_word, opening)

    def reply(self, content: object, role: str = "user", **fields: object) -> None:
        """End the model's turn, and add a message through the chat template. `role` may also be "tool"."""
        if self._last_turn is None or self._appended:
            raise UserError("calls reply() before generate(), or straight after append()")
        self._replies.append({"role": role, "content": str(content), **fields})

    def append(self, text: object) -> None:
        """Add text with no template, for the model to go on from."""
        if self._replies:
            raise UserError("calls append() straight after reply(); call generate() between them")
        self._appended += str(text)

    def reward(self, value: float, turn: int = -1) -> None:
        """Add to the reward of a model call: by default the latest, or else by its number from 0."""
        call = self._call_number("reward", turn)
        if not isinstance(number := checked_score(value), float):
            raise UserError(f"calls reward() with {value!r:.60}; give a finite number")
        self._turn_rewards[call] = self._turn_rewards.get(call, 0.0) + number

    def discard(self, turn: int) -> None:
        """Keep a call from the loss and from the rewards, such as one whose answer nobody read."""
        call = self._call_number("discard", turn)
        start, stop = self._builder.spans[call]
        self._builder.loss_mask[start:stop] = [0] * (stop - start)
        self._transcript.discard(call)
        self._finish_reasons.pop(call, None)
        self.rollout.finish_reason = next(reversed(self._finish_reasons.values()), None)

    @contextlib.contextmanager
    def untimed(self) -> Iterator[None]:
        """What is awaited inside does not count towards `episode_timeout`."""
        self._pauses += 1
        self._set_clock()
        try:
            yield
        finally:
            self._pauses -= 1
            self._set_clock()

    async def play(self, script: Callable[["Episode"], Awaitable[Score]]) -> Score | Failure:
        """Run an agent's `episode`, and complete `rollout` however it ends."""
        outcome: Score | Failure = None
        self._loop = asyncio.get_running_loop()
        PLAYING.set(self)
        try:
            async with asyncio.timeout(None) as self._clock:
                self._set_clock()
                outcome = checked_score(await script(self))
            if not (self._builder.spans or self._last_was_refused):
                outcome = Failure("never called generate(), chat() or the endpoint")
        except (Exception, SystemExit, asyncio.CancelledError, BudgetSpent, BaseExceptionGroup) as error:
            late = f"did not go on within its episode_timeout of {self._budget.seconds} s"
            outcome = Failure(late if self._clock.expired() else describe(error))
            if not self._clock.expired() and self._is_for_want_of_room(error):
                self._is_spent, outcome = True, self._budget.score_when_spent
        self._has_ended = True
        if self._session is not None:
            self._session.close()
        self._finish()
        return outcome

    def _is_for_want_of_room(self, error: BaseException) -> bool:
        if isinstance(error, BaseExceptionGroup):
            return all(map(self._is_for_want_of_room, error.exceptions))
        if isinstance(error, BudgetSpent | ContextTooLong):
            return True
        # An outside agent raises what its client makes of the refusal, and a command only exits.
        quotes_a_refusal = _TOO_LONG in str(error) or _SPENT in str(error)
        return bool(self._session) and not isinstance(error, Outage) and (quotes_a_refusal or self._last_was_refused)

    def _call_number(self, method: str, turn: int) -> int:
        calls = range(len(self._builder.spans))
        if not isinstance(turn, int) or not -len(calls) <= turn < len(calls):
            raise UserError(f"calls {method}() for turn {turn!r}, and the model has had {len(calls)}")
        return calls[turn]

    def _finish(self) -> None:
        rollout = self._builder.finish()
        self._transcript.finish()
        if self._is_spent:
            rollout.finish_reason = "length"
        if self._turn_rewards:
            rollout.turn_rewards = [self._turn_rewards.get(call, 0.0) for call in range(len(self._builder.spans))]

    def _opened(self) -> Session:
        if self._open_session is None or self._has_ended:
            raise UserError("asks for the endpoint outside a running episode")
        with self._opening:  # an agent may ask from threads of its own
            self._session = self._session or self._open_session(self, self._loop)
        return self._session

    def _words(self, method: str, stop: str | Sequence[str], max_new_tokens: int | None) -> tuple[str, ...]:
        words = self._stop + ((stop,) if isinstance(stop, str) else tuple(stop))
        if "" in words or (max_new_tokens is not None and max_new_tokens < 1):
            raise UserError(f"calls {method}() with an empty stop word, or with max_new_tokens below 1")
        return words

    async def _call(self, tokens: list[int], max_new_tokens: int | None, words: tuple[str, ...]) -> Reply:
        if len(tokens) >= self._prompting.max_length:
            raise self._too_long()
        if self._calls_begun == self._budget.turns:
            raise self._spent()
        self._check_images(tokens)
        room = min(self._prompting.max_length - len(tokens), self._tokens_left(), max_new_tokens or math.inf)
        self._calls_begun += 1
        self._last_was_refused = False
        with self.untimed():
            completion = await self._sampler(tokens, int(room), words)
        completion = _at_most(completion, self._tokens_left())  # calls that ran at once were each offered all of it
        self._record(tokens, completion)

        sampled = completion.tokens
        text = self._read(tokens, sampled)
        word = stop_word_in(sampled, words, self._tokenizer) if words and completion.finish_reason == "stop" else None
        if word is not None and word in text:
            text = text[: text.index(word) + len(word)]
        return Reply(len(self._builder.spans) - 1, tokens, completion, text, word)

    def _record(self, tokens: list[int], completion: Completion) -> None:
        rollout = self.rollout
        call = Call(tokens, completion.tokens, completion.logprobs, sampling_mask=completion.sampling_mask)
        self._builder.add(call, completion.routes)
        self._sampled += len(completion.tokens)
        for first, version in ((0, completion.policy_version), *completion.later_versions):
            rollout.policy_versions.append((self._builder.spans[-1][0] + first, version))
        rollout.finish_reason = self._finish_reasons[len(self._builder.spans) - 1] = completion.finish_reason

    def _tokens_left(self) -> int:
        if self._has_ended or self._sampled >= self._budget.tokens:
            raise self._spent()
        return self._budget.tokens - self._sampled

    def _spent(self) -> BudgetSpent:
        self._is_spent = self._last_was_refused = True
        return BudgetSpent(_SPENT)

    def _too_long(self) -> ContextTooLong:
        self._last_was_refused = True
        return ContextTooLong(f"{_TOO_LONG} {self._prompting.max_length}")

    def _check_images(self, tokens: list[int]) -> None:
        """A rollout holds its images once, in its first call's prompt."""
        if not self.prompt.images:
            return
        placeholder = self.prompt.images[0].placeholder
        places = [place for place, token in enumerate(tokens) if token == placeholder]
        wanted = self.prompt.tokens.count(placeholder)
        start = tokens[: places[wanted - 1] + 1] if len(places) >= wanted else []
        self._with_images = self._with_images or start
        if not start or start != self._with_images:
            raise UserError("every call must show the prompt's images, and begin alike up to the last of them")

    def _set_clock(self) -> None:
        if self._budget.seconds is not None and not (self._has_ended or self._clock.expired()):
            self._clock.reschedule(None if self._pauses else asyncio.get_running_loop().time() + self._budget.seconds)

    def _observed_tokens(self, so_far: list[int]) -> list[int]:
        room = self._prompting.max_length - len(so_far)
        if self._prompting.cannot_fit(self._appended + "".join(reply["content"] for reply in self._replies), room):
            raise self._spent()
        if self._replies:
            return self._prompting.between_turns(self.prompt.content, self._replies, so_far[-1], so_far)
        return self._tokenizer.encode_piece(self._appended, special=False) if self._appended else []

    def _read(self, prompt: list[int], sampled: list[int]) -> str:
        if (harmony := self._tokenizer.harmony) is None:
            return self._tokenizer.read(self._without_stop_token(sampled))
        is_a_mark = sampled[-1] in harmony.ids.values()  # which tells a call from an answer
        return harmony.read_turn(prompt, sampled if is_a_mark else self._without_stop_token(sampled))

    def _without_stop_token(self, sampled: list[int]) -> list[int]:
        """It need not be a special one, and it is never part of the answer."""
        return sampled[:-1] if sampled[-1] in self._tokenizer.stop_tokens else sampled

    def _seam(self, reply: Reply) -> str:
        """SentencePiece drops the space that a text starts with, and this one goes on from another."""
        read, before = self._tokenizer.read, reply.prompt_tokens[-1:]
        start = self._without_stop_token(reply.completion.tokens)[:_TOKENS_AT_A_SEAM]
        return " " if read(before + start) == f"{read(before)} {read(start)}" else ""


@contextlib.asynccontextmanager
async def holding(slots: asyncio.Semaphore, episode: Episode) -> AsyncIterator[None]:
    """One of the slots. The wait for it does not count towards `episode_timeout`."""
    with episode.untimed():
        await slots.acquire()
    try:
        yield
    finally:
        slots.release()


def _at_most(completion: Completion, tokens: int) -> Completion:
    if (excess := len(completion.tokens) - tokens) <= 0:
        return completion
    return dataclasses.replace(
        completion,
        tokens=completion.tokens[:tokens],
        logprobs=completion.logprobs[:tokens],
        finish_reason="length",
        routes=None if completion.routes is None else completion.routes[:-excess],
        later_versions=tuple(run for run in completion.later_versions if run[0] < tokens),
        sampling_mask=completion.sampling_mask.between(0, tokens) if completion.sampling_mask else None,
    )
