"""Choosing how Megatron loads a Hugging Face tokenizer."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from megatron_rl.device.patching import replace


def load_tokenizers_with(from_pretrained: Callable[..., Any]) -> None:
    target = "megatron.core.tokenizers.text.libraries.huggingface_tokenizer:AutoTokenizer"
    replace(target, SimpleNamespace(from_pretrained=from_pretrained))
