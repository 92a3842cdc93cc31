"""From a row's prompt to tokens, and from an environment's reply to the tokens between two turns."""

import contextlib
import dataclasses
import functools
import itertools
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from megatron_rl.envs.harmony import CALL, END, RETURN, TURN_START, Harmony
from megatron_rl.envs.images import MARK, Vision, in_own_marks, refuse_video, required
from megatron_rl.envs.spellings import FENCE, GuardedChat
from megatron_rl.errors import UserError
from megatron_rl.rewards.reasoning import before_reasoning, opening_tag, unfinished_reasoning, without_reasoning
from megatron_rl.rollout import Image, Messages

_SLOT = "QXZ-SLOT-ZXQ"
_MOST_CHARACTERS_A_TOKEN = 100
_CHUNK_CHARACTERS, _TOKENS_LOST_AT_A_CUT = 2**15, 16
_SHORTEST_TURN_MARK = 7  # "[/INST]"; a shorter one, such as "A:", may well be part of a question
_CALL_ID = "call00000"  # Mistral's templates demand nine letters or digits
_END_OF_TEXT = re.compile("end.?of.?text|<eos>")
_CONTINUING: dict[str, object] = {"add_generation_prompt": False, "continue_final_message": True}


class Tokenizer(Protocol):
    has_chat_template: bool
    vocab_size: int
    stop_tokens: set[int]
    eos: int | None
    vision: Vision | None
    """None for a model that reads only text."""
    harmony: Harmony | None
    """None unless it has the special tokens of gpt-oss's format."""

    def render(self, messages: Messages, template: str | None, variables: dict[str, object]) -> str:
        """The chat as text, ready for the model's turn. Without `template`, by the tokenizer's own.

        `variables` are further arguments of transformers' `apply_chat_template`.
        """

    def encode(self, text: str, rendered: bool) -> list[int]:
        """The start of a sequence. A rendered chat brings its own first token."""

    def encode_piece(self, text: str, special: bool) -> list[int]:
        """Text inside a sequence. Unless `special`, what spells a special token stays text."""

    def decode(self, tokens: Sequence[int], special: bool = False) -> str: ...

    def read(self, tokens: Sequence[int]) -> str:
        """What the model said: with any tags that are special tokens, and without those that only frame a turn."""

    def special_spellings(self, with_tags: bool) -> re.Pattern[str]:
        """Matches the text of any special token; or only of those that frame a turn."""

    response_template: dict[str, Any] | None
    """How transformers parses the model's replies, if the tokenizer's files say."""

    def parse(self, text: str, template: dict[str, Any], prefix: str, tools: list[dict[str, Any]]) -> dict[str, Any]:
        """A reply as a message, by transformers' parser. Raises ValueError for one that does not fit the template."""

    def tool_schema(self, function: Callable[..., object]) -> dict[str, Any]:
        """From the function's type hints and docstring."""


class Rendered(NamedTuple):
    text: str
    opening: str
    """The end of `text` that belongs to the assistant's turn: a prefill, or reasoning that the template opened."""


class Encoded(NamedTuple):
    tokens: list[int]
    opening: str


def last_user_message(messages: Messages) -> dict[str, Any]:
    """Where an instruction or an observation is added. If the user has none, the last message."""
    return next((message for message in reversed(messages) if message["role"] == "user"), messages[-1])


def stop_word_reach(words: Sequence[str]) -> int:
    """How many of a response's last tokens can hold one of the words. A token holds a byte or more."""
    return max((len(word.encode()) for word in words), default=0) + 1


def stop_word_in(tokens: Sequence[int], words: Sequence[str], tokenizer: Tokenizer) -> str | None:
    """The word that the text completes first. A special token matches only as a whole: "<|im_end|>" holds no "end"."""
    text, last = tokenizer.decode(tokens), tokenizer.decode(tokens[-1:], special=True)
    found = [word for word in words if word in text]
    return min(found, key=lambda word: text.index(word) + len(word), default=last if last in words else None)


@dataclass(frozen=True)
class Prompting:
    tokenizer: Tokenizer | None
    """None when only the data is being checked."""
    max_length: int
    """The limit on prompt and response together."""
    raw: bool = False
    system_prompt: str | None = None
    instruction: str | None = None
    template: str | None = None
    variables: dict[str, object] = field(default_factory=dict)

    @property
    def is_chat(self) -> bool:
        return not self.raw and (
            self.template is not None or self.tokenizer is None or self.tokenizer.has_chat_template
        )

    @property
    def is_harmony(self) -> bool:
        return self.tokenizer is not None and self.tokenizer.harmony is not None and TURN_START in self._turn_start

    def messages(self, content: str | Messages) -> Messages:
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else [*map(dict, content)]
        if self.instruction:
            last = last_user_message(messages)
            last["content"] = f"{last['content']}\n\n{self.instruction}"
        if self.system_prompt is not None and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self.system_prompt})
        return messages

    def with_variables(self, variables: dict[str, object]) -> "Prompting":
        """A row's own variables go over the environment's."""
        return dataclasses.replace(self, variables=self.variables | variables) if variables else self

    def text(self, content: str | Messages) -> str:
        """Exactly what the model reads. With no tokenizer, a sketch of it."""
        return self.render(content).text

    def render(self, content: str | Messages) -> Rendered:
        messages = self.messages(content)
        prefill = (messages[-1]["content"] or "") if messages[-1]["role"] == "assistant" else None
        if not self.is_chat:
            if not self.raw and not isinstance(content, str):
                raise UserError(
                    "the prompt is a chat but the tokenizer has no template; set chat_template or raw_prompts"
                )
            text = "\n\n".join(str(message["content"]) for message in messages if message["content"])
            return Rendered(text, prefill or self.opened_reasoning(text))
        if self.tokenizer is None:
            return Rendered("\n".join(f"{message['role']}: {message['content']}" for message in messages), "")
        if prefill:
            return self._continue(messages)
        text = self._render(messages if prefill is None else messages[:-1])
        return Rendered(text, self.opened_reasoning(text))

    def closes_reasoning(self, content: str | Messages) -> bool:
        """Whether a prefill that was meant to be reasoning comes after an empty, closed block, as under Qwen3's."""
        text, opening = self.render(content)
        before = text.removesuffix(opening).rstrip()
        is_meant = opening_tag(opening) or unfinished_reasoning(self._turn_start)
        return bool(is_meant and before) and not without_reasoning(before) and not unfinished_reasoning(before)

    def opened_reasoning(self, text: str) -> str:
        """The end of a prompt that opens the model's reasoning for it, as today's reasoning models' templates do."""
        # An instruction may name the tag, so it counts only at the very end, or where the template wrote it.
        last = text[max(text.rfind("<"), text.rfind("["), 0) :]
        if (tag := opening_tag(last)) and tag == last.strip():
            return last
        return own if text.endswith(own := unfinished_reasoning(self._turn_start)) else ""

    @functools.cached_property
    def turn_mark(self) -> str | None:
        """Text that only a prompt which has been through this template would hold."""
        mark = before_reasoning(self._turn_start).strip()
        return mark if len(mark) >= _SHORTEST_TURN_MARK else None

    @functools.cached_property
    def _turn_start(self) -> str:
        """What the template puts between the user's words and the model's."""
        if self.is_chat and self.tokenizer is not None:
            with contextlib.suppress(UserError):  # a template may need more than one message
                _, found, rest = self._render(self.messages(_SLOT)).rpartition(_SLOT)
                return rest.removeprefix(f"\n\n{self.instruction}") if found else ""
        return ""

    def place(self, images: tuple[Image, ...]) -> tuple[Image, ...]:
        """The images, each with the tokens that stand for it."""
        if not images or self.tokenizer is None:
            return images
        return tuple(map(required(self.tokenizer.vision).place, images))

    def tokens(self, content: str | Messages, images: Sequence[Image] = ()) -> list[int] | None:
        """None for a prompt that leaves no room to answer. It is never cut. `images` come from `place`."""
        return None if (encoded := self.encode(content, images)) is None else encoded.tokens

    def encode(self, content: str | Messages, images: Sequence[Image] = ()) -> Encoded | None:
        text, opening = self.render(self.in_own_marks(content, images))
        if self.tokenizer is None:
            return Encoded([], opening)
        if self.cannot_fit(text, self.max_length):
            return None
        if not (tokens := self.tokenizer.encode(text, rendered=self.is_chat)):
            raise UserError("the prompt has no tokens; fill it in or remove the row")
        tokens = self.with_images(tokens, images)
        return Encoded(tokens, opening) if len(tokens) < self.max_length else None

    def encode_chat(self, messages: Messages, images: Sequence[Image] = ()) -> Encoded | None:
        """Like `encode`, for a chat with tools' and the model's words in it. What spells a special token stays text."""
        assert self.tokenizer is not None
        guarded = GuardedChat(self.tokenizer, messages, keeps_images=bool(images))
        if not guarded.spellings:
            return self.encode(messages, images)
        text, opening = self.render(self.in_own_marks(guarded.messages, images))
        if self.cannot_fit(text, self.max_length):
            return None
        tokens = self.with_images(guarded.encode(text), images)
        return Encoded(tokens, guarded.restored(opening)) if len(tokens) < self.max_length else None

    def with_images(self, tokens: list[int], images: Sequence[Image]) -> list[int]:
        """Each image's tokens in place of its placeholder."""
        if self.tokenizer is None or (vision := self.tokenizer.vision) is None:
            return tokens
        refuse_video(tokens, vision)
        placeholder = vision.placeholder
        if (marks := tokens.count(placeholder)) != len(images):
            raise UserError(
                f"the prompt marks {marks} images once it is rendered, and there are {len(images)}; "
                f"give one for each {MARK}, and a chat template that keeps them"
            )
        rest = iter(images)
        return [each for token in tokens for each in (next(rest).tokens if token == placeholder else (token,))]

    def in_own_marks(self, content: str | Messages, images: Sequence[Image]) -> str | Messages:
        vision = self.tokenizer.vision if images and self.tokenizer else None
        return in_own_marks(content, len(images), vision.mark) if vision else content

    def cannot_fit(self, text: str, room: int) -> bool:
        """True only for text of more than `room` tokens. The work is bounded by the room, and not by the text."""
        assert self.tokenizer is not None
        text = text.replace(FENCE, "")
        if len(text) > _MOST_CHARACTERS_A_TOKEN * max(room, 0):
            return True
        if len(text) <= max(room, _CHUNK_CHARACTERS):
            return False
        chunks = (text[start : start + _CHUNK_CHARACTERS] for start in range(0, len(text), _CHUNK_CHARACTERS))
        counts = (len(self.tokenizer.encode(chunk, rendered=True)) - _TOKENS_LOST_AT_A_CUT for chunk in chunks)
        return any(total > room for total in itertools.accumulate(counts))

    def between_turns(
        self, content: str | Messages, replies: Messages, last_token: int, so_far: Sequence[int] = ()
    ) -> list[int]:
        """What the template puts after the model's turn: its end, the replies, and the start of the next turn.

        The model's own words are never rendered, so they are never tokenised again. `so_far` is all the tokens up to
        and with `last_token`, from which gpt-oss's format takes the name of the tool that was called.
        """
        assert self.tokenizer is not None
        if not self.is_chat:
            raise UserError("calls reply(), which needs a chat template; set chat_template, or call append()")
        encode, history = self.tokenizer.encode_piece, self.messages(content)
        if history[-1]["role"] == "assistant":  # a prefill is part of the model's turn
            history.pop()
        if self.is_harmony:
            return self._between_harmony_turns(history, replies, so_far or [last_token])
        history.append({"role": "assistant", "content": _SLOT})
        try:
            frame = self._frame(history, replies)
        except UserError:
            replies = [{"tool_call_id": _CALL_ID} | reply if reply["role"] == "tool" else reply for reply in replies]
            frame = self._frame(history, replies)
        texts = [reply["content"] for reply in replies]
        if all(encode(text, special=True) == encode(text, special=False) for text in texts):
            tokens = encode(self._render(history + replies).partition(_SLOT)[2], special=True)
        else:  # a tool that echoes "<|im_end|>" must not end a turn
            pieces = zip(frame, [*texts, ""], strict=True)
            tokens = [
                *itertools.chain.from_iterable(encode(a, special=True) + encode(b, special=False) for a, b in pieces)
            ]
        return tokens[self._end_of_turn(history, tokens, last_token) :]

    def _between_harmony_turns(self, history: Messages, replies: Messages, so_far: Sequence[int]) -> list[int]:
        """The template names a result after the call before it, and writes it as a JSON string."""
        assert self.tokenizer is not None and self.tokenizer.harmony is not None
        harmony, turn = self.tokenizer.harmony, dict[str, Any](role="assistant", content=_SLOT)
        guarded = GuardedChat(self.tokenizer, replies)
        if replies[0]["role"] == "tool":
            name = harmony.called(so_far) or guarded.messages[0].get("name") or "unknown"  # for a garbled call
            turn |= {"content": "", "tool_calls": [{"function": {"name": name, "arguments": _SLOT}}]}
        self._frame([*history, turn], replies)  # refuses a role that the template leaves out
        after = self._render([*history, turn, *guarded.messages]).partition(_SLOT)[2].removeprefix('"')
        tokens = guarded.encode_piece(after)
        ends = {harmony.ids[mark] for mark in (END, RETURN, CALL)}
        return tokens[1:] if so_far[-1] in ends and tokens[0] in ends else tokens

    def _frame(self, history: Messages, replies: Messages) -> list[str]:
        """The template's text before each reply, and after the last."""
        try:
            frame = self._render([*history, *(reply | {"content": _SLOT} for reply in replies)]).split(_SLOT)[1:]
        except UserError as error:
            if all(reply["role"] != "tool" for reply in replies):
                raise
            raise UserError(
                f"the chat template refused a tool's result ({error.__cause__ or error!s:.200}); "
                "set a chat_template that shows tools, or reply with role='user'"
            ) from error
        if len(frame) != len(replies) + 1:
            raise UserError(f"replies as {replies[0]['role']!r}, which the chat template leaves out; use role='user'")
        return frame

    def _end_of_turn(self, history: Messages, tokens: list[int], last_token: int) -> int:
        """How many of the template's tokens the model has made needless, by ending its turn itself."""
        assert self.tokenizer is not None
        stops, decode = self.tokenizer.stop_tokens, self.tokenizer.decode
        if last_token not in stops:
            return 0
        # A family may have several marks for it, as Llama 3.1 has <|eom_id|> beside <|eot_id|>.
        is_a_mark = not decode([last_token]) and not _END_OF_TEXT.search(decode([last_token], special=True))
        ends = stops if is_a_mark else {last_token}
        count = next((place for place, token in enumerate(tokens[:2], 1) if token in ends), 0)
        # GLM's turns have no end of their own. They stop at the next role's mark, and no role stands for another.
        is_another_role = count and tokens[count - 1] != last_token and not self._closes_turns(history)
        return 0 if is_another_role else count

    def _closes_turns(self, history: Messages) -> bool:
        with contextlib.suppress(UserError):  # a template may refuse a chat that ends with the assistant
            return not self.with_variables({"add_generation_prompt": False})._render(history).rstrip().endswith(_SLOT)
        return True

    def _continue(self, messages: Messages) -> Rendered:
        """The model goes on from the last message, which is its own."""
        prefill = messages[-1]["content"]
        try:
            text = self.with_variables(_CONTINUING)._render(messages)
        except UserError:  # some templates drop or move the reasoning in a message, so transformers cannot go on
            text = self._render(messages[:-1])
            text = text.removesuffix(self.opened_reasoning(text) if opening_tag(prefill) else "") + prefill
        start = len(text.rstrip()) - len(prefill.strip())
        return Rendered(text, self.opened_reasoning(text[:start]) + text[start:])

    def _render(self, messages: Messages) -> str:
        assert self.tokenizer is not None
        return render_chat(self.tokenizer, messages, self.template, self.variables)


def render_chat(tokenizer: Tokenizer, messages: Messages, template: str | None, variables: dict[str, object]) -> str:
    """Most templates take a tool call's arguments as a mapping. DeepSeek's take only JSON text."""
    try:
        return tokenizer.render(messages, template, variables)
    except UserError as error:
        # The template added the mapping to a string. After any other refusal, text would only hide the mistake.
        if isinstance(error.__cause__, TypeError) and any(message.get("tool_calls") for message in messages):
            with contextlib.suppress(UserError, TypeError, KeyError):
                return tokenizer.render(list(map(_with_arguments_as_text, messages)), template, variables)
        raise


def _with_arguments_as_text(message: dict[str, Any]) -> dict[str, Any]:
    def as_text(call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": text}}

    return message | {"tool_calls": list(map(as_text, message["tool_calls"]))} if message.get("tool_calls") else message
