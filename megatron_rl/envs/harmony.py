"""Harmony, gpt-oss's format, in which a turn is several messages, each with a header that names a channel.

A turn is read as other reasoning models write theirs: `<think>`, the analysis, `</think>`, the final channel, and then
any tool call. So rewards and agents need know nothing of channels.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from megatron_rl.errors import UserError
from megatron_rl.rewards.reasoning import HARMONY_CALL, as_reasoning

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, RETURN, CALL = "<|end|>", "<|return|>", "<|call|>"
MARKS = (START, CHANNEL, CONSTRAIN, MESSAGE, END, RETURN, CALL)
TURN_START = f"{START}assistant"
FUNCTIONS = "functions."
_MARK = re.compile(f"({'|'.join(map(re.escape, MARKS))})")
_WRITTEN_TURN = re.compile(rf"\s*(?:{re.escape(TURN_START)})?\s*(?:to=[^\s<]+\s*)?{re.escape(CHANNEL)}")
_CHANNEL_NAME = re.compile(rf"{re.escape(CHANNEL)}\s*(\w+)")
_RECIPIENT = re.compile(r"to=([^\s<]+)")

type Piece = tuple[str, str]
"""A mark, or "" at the start, and the text up to the next mark."""


@dataclass
class _Message:
    header: str = ""
    body: str | None = None
    """None until the header is whole."""
    end: str = ""

    @property
    def channel(self) -> str:
        return found[1] if (found := _CHANNEL_NAME.search(self.header)) else ""

    @property
    def recipient(self) -> str:
        """It may stand before the channel or after it."""
        return found[1] if (found := _RECIPIENT.search(self.header)) and found[1] != "assistant" else ""

    @property
    def is_call(self) -> bool:
        return bool(self.recipient) or (self.end == CALL and self.channel != "final")


class Harmony:
    """Reads by token ids, so text that only spells a mark opens no channel."""

    def __init__(self, ids: Mapping[str, int], read: Callable[[Sequence[int]], str]) -> None:
        """`ids` are those of `MARKS`. `read` gives the text between two of them."""
        self.ids, self._read = ids, read
        self._marks = {token: mark for mark, token in ids.items()}

    def read_turn(self, prompt: Sequence[int], sampled: Sequence[int]) -> str:
        """The prompt may end inside a message, as with a prefill. `sampled` ends in its mark, if it has one."""
        first = self._last_message(prompt)
        if first.end:
            first = _Message()
        elif first.body is not None:
            first.body = ""
            if not first.channel:  # a raw prompt, or a template that has no use for channels
                first.header += f"{CHANNEL}final"
        elif not first.channel and {self.ids[CHANNEL], self.ids[MESSAGE]}.isdisjoint(sampled):
            first.body = ""  # words in place of a header are no answer, but people should see them
        return _as_text(_messages(first, self._pieces(sampled)))

    def called(self, tokens: Sequence[int]) -> str:
        """The name of the tool that the last message is addressed to, if any."""
        return self._last_message(tokens).recipient.removeprefix(FUNCTIONS)

    def _last_message(self, tokens: Sequence[int]) -> _Message:
        for mark in (self.ids[START], self.ids[CHANNEL]):
            start = next((place for place in reversed(range(len(tokens))) if tokens[place] == mark), None)
            if start is not None:
                return _messages(_Message(), self._pieces(tokens[start:]))[-1]
        return _Message(body="")

    def _pieces(self, tokens: Sequence[int]) -> Iterator[Piece]:
        mark, start = "", 0
        for place, token in enumerate(tokens):
            if token in self._marks:
                yield mark, self._read(tokens[start:place])
                mark, start = self._marks[token], place + 1
        yield mark, self._read(tokens[start:])


def read_written(text: str) -> str:
    """As `Harmony.read_turn`, for a turn that was saved with its special tokens. Any other text stays as it is."""
    if not _WRITTEN_TURN.match(text):
        return text
    parts = ["", *_MARK.split(text)]
    return _as_text(_messages(_Message(), zip(parts[::2], parts[1::2], strict=True)))


def for_the_template(message: dict[str, Any]) -> dict[str, Any]:
    """gpt-oss's template takes reasoning as `thinking`, and has room for only one text before a call."""
    if message.get("role") != "assistant":
        return message
    own = {key: value for key, value in message.items() if value and key not in ("reasoning", "reasoning_content")}
    thinking = message.get("thinking") or message.get("reasoning_content") or message.get("reasoning")
    content = message.get("content") or ""
    if len(own.get("tool_calls", ())) > 1:  # the template would drop the others, and misname their results
        raise UserError("gpt-oss makes one tool call a turn; give each call an assistant message of its own")
    if thinking and content and "tool_calls" in own:
        thinking, content = f"{thinking}\n{content}", ""
    return own | {"content": content} | ({"thinking": thinking} if thinking else {})


def _messages(first: _Message, pieces: Iterable[Piece]) -> list[_Message]:
    """A model may leave out any mark, so each is read wherever it stands."""
    messages = [first]
    for mark, text in pieces:
        last = messages[-1]
        if mark in (END, RETURN, CALL):
            last.end, mark = last.end or mark, ""
            if not text:
                continue
        if last.end or mark == START or (mark == CHANNEL and last.body is not None):
            last.end = last.end or END
            messages.append(last := _Message())
        if last.body is not None:
            last.body += text
        elif mark == MESSAGE:
            last.body = text
        else:
            last.header += mark + text
    return messages


def _as_text(messages: list[_Message]) -> str:
    """Only the final channel is an answer. Commentary is content before a call, and all else is reasoning."""
    has_final = any(message.channel == "final" for message in messages)
    has_preamble = not has_final and any(message.is_call for message in messages)
    thoughts, said, calls = list[str](), list[str](), list[str]()
    is_thinking = False
    for message in messages:
        body, is_thinking = message.body, False
        if message.is_call:
            arguments = ""
            # What the analysis sends to a built-in tool, such as Python code, is still analysis.
            if message.channel != "analysis" or message.recipient.startswith(FUNCTIONS):
                arguments, body = body or "", None
            calls.append(f"{HARMONY_CALL}{message.recipient}{CHANNEL}commentary json{MESSAGE}{arguments}{CALL}")
        if body is None:
            continue
        if message.channel == "final" or (message.channel == "commentary" and has_preamble):
            said.append(body)
        else:
            thoughts.append(body)
            is_thinking = message.end not in (END, CALL)
    reasoning = as_reasoning("\n".join(thoughts), is_closed=not is_thinking) if thoughts else ""
    return reasoning if is_thinking else reasoning + "\n".join(said) + "".join(calls)
