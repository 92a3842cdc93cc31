"""From a row's prompt to tokens, and from an environment's reply to the tokens between two turns."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from megatron_rl.envs.images import MARK, Vision, required
from megatron_rl.errors import UserError
from megatron_rl.rollout import Image, Messages

_SLOT = "QXZ-SLOT-ZXQ"
_MOST_CHARACTERS_A_TOKEN = 100


class Tokenizer(Protocol):
    has_chat_template: bool
    stop_tokens: set[int]
    vision: Vision | None
    """None for a model that reads only text."""

    def render(self, messages: Messages, template: str | None, variables: dict[str, Any]) -> str:
        """The chat as text, ready for the model's turn. Without `template`, by the tokenizer's own."""

    def encode(self, text: str, rendered: bool) -> list[int]:
        """The start of a sequence. A rendered chat brings its own first token."""

    def encode_piece(self, text: str, special: bool) -> list[int]:
        """Text inside a sequence. Unless `special`, what spells a special token stays text."""

    def decode(self, tokens: Sequence[int], special: bool = False) -> str: ...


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
    variables: dict[str, Any] = field(default_factory=dict)

    @property
    def is_chat(self) -> bool:
        return not self.raw and (
            self.template is not None or self.tokenizer is None or self.tokenizer.has_chat_template
        )

    def messages(self, content: str | Messages) -> Messages:
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else [*map(dict, content)]
        if self.instruction:
            last = next((message for message in reversed(messages) if message["role"] == "user"), messages[-1])
            last["content"] = f"{last['content']}\n\n{self.instruction}"
        if self.system_prompt is not None and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self.system_prompt})
        return messages

    def text(self, content: str | Messages) -> str:
        """Exactly what the model reads. With no tokenizer, a sketch of it."""
        messages = self.messages(content)
        if self.is_chat and self.tokenizer is None:
            return "\n".join(f"{message['role']}: {message['content']}" for message in messages)
        if self.is_chat and messages[-1]["role"] == "assistant":  # the model goes on from it
            return self._render(messages[:-1]) + (messages[-1]["content"] or "")
        if self.is_chat:
            return self._render(messages)
        if not self.raw and not isinstance(content, str):
            raise UserError("the prompt is a chat but the tokenizer has no template; set chat_template or raw_prompts")
        return "\n\n".join(message["content"] for message in messages if message["content"])

    def place(self, images: tuple[Image, ...]) -> tuple[Image, ...]:
        """Each with the tokens that stand for it."""
        if not images or self.tokenizer is None:
            return images
        return tuple(map(required(self.tokenizer.vision).place, images))

    def tokens(self, content: str | Messages, images: Sequence[Image] = ()) -> list[int] | None:
        """None for a prompt that leaves no room to answer. It is never cut. `images` come from `place`."""
        text = self.text(content)
        if self.tokenizer is None:
            return []
        if len(text) > _MOST_CHARACTERS_A_TOKEN * self.max_length:
            return None
        if not (tokens := self.tokenizer.encode(text, rendered=self.is_chat)):
            raise UserError("the prompt has no tokens; fill it in or remove the row")
        if self.tokenizer.vision is not None:
            tokens = _with_images(tokens, images, self.tokenizer.vision.placeholder)
        return tokens if len(tokens) < self.max_length else None

    def between_turns(self, content: str | Messages, replies: Messages, last_token: int) -> list[int]:
        """What the template puts after the model's turn: its end, the replies, and the start of the next turn.

        The model's own words are never rendered, so they are never tokenised again.
        """
        assert self.tokenizer is not None
        if not self.is_chat:
            raise UserError("calls reply(), which needs a chat template; set chat_template, or call append()")
        encode, history = self.tokenizer.encode_piece, self.messages(content)
        history[len(history) - (history[-1]["role"] == "assistant") :] = [{"role": "assistant", "content": _SLOT}]
        frame = self._render([*history, *(reply | {"content": _SLOT} for reply in replies)]).split(_SLOT)[1:]
        if len(frame) != len(replies) + 1:
            raise UserError(f"replies as {replies[0]['role']!r}, which the chat template leaves out; use role='user'")
        texts = [reply["content"] for reply in replies]
        if all(encode(text, special=True) == encode(text, special=False) for text in texts):
            tokens = encode(self._render(history + replies).partition(_SLOT)[2], special=True)
        else:  # a tool that echoes "<|im_end|>" must not end a turn
            pieces = zip(frame, [*texts, ""], strict=True)
            tokens = [
                *itertools.chain.from_iterable(encode(a, special=True) + encode(b, special=False) for a, b in pieces)
            ]
        if last_token in self.tokenizer.stop_tokens and last_token in tokens[:2]:  # the model ended its turn itself
            return tokens[tokens.index(last_token) + 1 :]
        return tokens

    def _render(self, messages: Messages) -> str:
        assert self.tokenizer is not None
        return self.tokenizer.render(messages, self.template, self.variables)


def _with_images(tokens: list[int], images: Sequence[Image], placeholder: int) -> list[int]:
    if (marks := tokens.count(placeholder)) != len(images):
        raise UserError(
            f"the prompt marks {marks} images once it is rendered, and there are {len(images)}; "
            f"give one for each {MARK}, and a chat template that keeps them"
        )
    rest = iter(images)
    return [each for token in tokens for each in (next(rest).tokens if token == placeholder else (token,))]
