"""A transformers tokenizer, or one of Megatron's, as environments use it."""

import re
from collections.abc import Sequence
from typing import Any

from megatron_rl.envs.images import MARK, Vision
from megatron_rl.errors import UserError
from megatron_rl.rollout import Messages


class PromptTokenizer:
    def __init__(
        self, tokenizer: Any, stop_tokens: set[int], skips_bos: bool = False, vision: Vision | None = None
    ) -> None:
        self.vision = vision
        self._tokenizer, self._skips_bos = tokenizer, skips_bos
        library = getattr(tokenizer, "library", None)  # only Megatron's have one
        self._huggingface: Any = None if library else tokenizer
        if library == "huggingface":
            self._huggingface = tokenizer._tokenizer.tokenizer
        self.has_chat_template = bool(tokenizer.chat_template or (vision and vision.chat_template))
        self.vocab_size: int = tokenizer.vocab_size if library else len(tokenizer)
        self.stop_tokens = stop_tokens
        self.bos = self._huggingface.bos_token_id if self._huggingface is not None else _megatron_bos(tokenizer)

    def render(self, messages: Messages, template: str | None, variables: dict[str, Any]) -> str:
        if self.vision is not None:
            template = template or self.vision.chat_template or self._tokenizer.chat_template
            if "image" in template:  # one that knows of images reads a message as a list of parts
                messages = [message | {"content": _parts(message["content"] or "")} for message in messages]
        options = {"chat_template": template, "tokenize": False, "add_generation_prompt": True}
        try:
            if self._huggingface is not None:
                return self._huggingface.apply_chat_template(messages, **options, **variables)
            from transformers.utils.chat_template_utils import render_jinja_template

            (text,), _ = render_jinja_template(
                [messages],
                chat_template=template or self._tokenizer.chat_template,
                add_generation_prompt=True,
                **variables,
            )
            return text
        except Exception as error:  # templates raise what they like
            raise UserError(f"the chat template refused the prompt ({error}); correct one of the two") from error

    def encode(self, text: str, rendered: bool) -> list[int]:
        """A Hugging Face tokenizer or its template knows whether to begin with BOS. Any other gets one."""
        if hasattr(self._tokenizer, "library") and not (rendered and self._huggingface is not None):
            tokens = list(self._tokenizer.tokenize(text))
        else:
            tokens = self._huggingface.encode(text, add_special_tokens=not rendered, verbose=False)
        has_bos = self.bos is not None and tokens[:1] == [self.bos]
        if self._skips_bos:
            return tokens[has_bos:]
        return tokens if has_bos or self.bos is None or self._huggingface is not None else [self.bos, *tokens]

    def encode_piece(self, text: str, special: bool) -> list[int]:
        def encode(text: str) -> list[int]:
            if self._huggingface is None:
                return list(self._tokenizer.tokenize(text))
            options = {"add_special_tokens": False, "split_special_tokens": not special, "verbose": False}
            return self._huggingface.encode(text, **options)

        # SentencePiece puts a space before any text that it takes for the start. A line break draws it off.
        lead, tokens = encode("\n"), encode("\n" + text)
        return tokens[len(lead) :] if tokens[: len(lead)] == lead else encode(text)

    def decode(self, tokens: Sequence[int], special: bool = False) -> str:
        # A model may have more embedding rows than its tokenizer has tokens, and can sample them.
        known = [token for token in tokens if token < self.vocab_size]
        if self._huggingface is not None:
            return self._huggingface.decode(known, skip_special_tokens=not special)
        return self._tokenizer.detokenize(known, skip_special_tokens=not special)


def _parts(text: str) -> list[dict[str, str]]:
    pieces = [piece for piece in re.split(f"({MARK})", text) if piece] or [""]
    return [{"type": "image"} if piece == MARK else {"type": "text", "text": piece} for piece in pieces]


def _megatron_bos(tokenizer: Any) -> int | None:
    try:
        bos = tokenizer.bos_id
    except (AttributeError, NotImplementedError):
        return None
    return bos if bos is not None and bos >= 0 else None
