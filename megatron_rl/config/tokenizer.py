"""A model's tokenizer for the commands that start no training, and so do not import Megatron."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from megatron_rl.models.tokenizer import PromptTokenizer


def load_tokenizer(model: str, skips_bos: bool = False, args: Mapping[str, Any] | None = None) -> "PromptTokenizer":
    """`args` may hold the `--rl-image-*` flags."""
    from megatron_rl.models.smolvlm import SmolVLM, is_smolvlm
    from megatron_rl.models.tokenizer import PromptTokenizer
    from megatron_rl.models.tokenizer_files import explained, from_pretrained

    with explained(model, "check --hf-model"):
        tokenizer = from_pretrained(model, trust_remote_code=False)
    vision = SmolVLM(model, args).vision if is_smolvlm(model) else None
    return PromptTokenizer(tokenizer, {tokenizer.eos_token_id} - {None}, skips_bos, vision)
