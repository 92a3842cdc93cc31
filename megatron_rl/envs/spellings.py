"""Text that spells a special token, such as a tool's echo of "<|im_end|>", stays text through a chat template."""

import re
import uuid
from typing import TYPE_CHECKING, Any

from megatron_rl.envs.images import MARK
from megatron_rl.rollout import Messages

if TYPE_CHECKING:
    from megatron_rl.envs.prompting import Tokenizer

FENCE = uuid.uuid4().hex  # stands around a spelling's number while a template runs, and is in no user's text


class GuardedChat:
    """Render its `messages`, which have a number in place of each such text, and then encode the result here."""

    def __init__(self, tokenizer: "Tokenizer", messages: Messages, keeps_images: bool = False) -> None:
        self._tokenizer, self._keeps_images = tokenizer, keeps_images
        self.spellings: list[str] = []
        self.messages: Messages = [
            self._numbered(message, tokenizer.special_spellings(with_tags=message["role"] != "assistant"))
            for message in messages
        ]

    def encode(self, rendered: str) -> list[int]:
        """From the start of the chat."""
        first, *rest = rendered.split(FENCE)
        return self._tokenizer.encode(first, rendered=True) + self._put_back(rest)

    def encode_piece(self, rendered: str) -> list[int]:
        """A part of the chat that does not begin it."""
        first, *rest = rendered.split(FENCE)
        return self._tokenizer.encode_piece(first, special=True) + self._put_back(rest)

    def restored(self, rendered: str) -> str:
        return re.sub(rf"{FENCE}(\d+){FENCE}", lambda found: self.spellings[int(found[1])], rendered)

    def _numbered(self, value: Any, pattern: re.Pattern[str]) -> Any:
        if isinstance(value, dict):
            return {self._numbered(key, pattern): self._numbered(each, pattern) for key, each in value.items()}
        if isinstance(value, list):
            return [self._numbered(each, pattern) for each in value]
        return pattern.sub(self._number, value) if isinstance(value, str) else value

    def _number(self, found: re.Match[str]) -> str:
        if self._keeps_images and found[0] == MARK:
            return MARK
        self.spellings.append(found[0])
        return f"{FENCE}{len(self.spellings) - 1}{FENCE}"

    def _put_back(self, pieces: list[str]) -> list[int]:
        """`pieces` are, in turn, the number of a spelling and the rendered text after it."""
        tokens = []
        for number, after in zip(pieces[::2], pieces[1::2], strict=True):
            tokens += self._tokenizer.encode_piece(self.spellings[int(number)], special=False)
            tokens += self._tokenizer.encode_piece(after, special=True)
        return tokens
