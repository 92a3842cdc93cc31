"""Megatron's tokenizers, as environments use them."""

from collections.abc import Sequence
from typing import Any

from megatron.core.inference.utils import model_eos_token_ids

from megatron_rl.errors import UserError
from megatron_rl.rollout import Messages


class PromptTokenizer:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._huggingface = tokenizer._tokenizer.tokenizer if tokenizer.library == "huggingface" else None
        self.has_chat_template = bool(tokenizer.chat_template)
        self.vocab_size: int = tokenizer.vocab_size
        self.stop_tokens: set[int] = {token for token in model_eos_token_ids(tokenizer) if token >= 0}

    def encode(self, prompt: str | Messages) -> list[int]:
        if not isinstance(prompt, str) and not self.has_chat_template:
            raise UserError("the prompt is a chat but the tokenizer has no template; pass --chat-template")
        try:
            if isinstance(prompt, str):
                return list(self._tokenizer.tokenize(prompt))
            if self._huggingface is not None:
                return self._huggingface.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False)
            return list(self._tokenizer.apply_chat_template(prompt, add_generation_prompt=True))
        except Exception as error:  # templates and tokenizers raise what they like
            raise UserError(f"the tokenizer refused the prompt ({error}); correct the row") from error

    def decode(self, tokens: Sequence[int]) -> str:
        # A model may have more embedding rows than its tokenizer has tokens, and can sample them.
        known = [token for token in tokens if token < self.vocab_size]
        if self._huggingface is not None:
            return self._huggingface.decode(known, skip_special_tokens=True)
        return self._tokenizer.detokenize(known, skip_special_tokens=True)
