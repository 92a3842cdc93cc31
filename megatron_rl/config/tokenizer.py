"""A model's tokenizer for the commands that start no training, and so do not import Megatron."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from megatron_rl.models.tokenizer import PromptTokenizer


def load_tokenizer(model: str, skips_bos: bool = False, args: Mapping[str, Any] | None = None) -> "PromptTokenizer":
    """`args` may hold `--rl-model-family` and the `--rl-image-*` flags."""
    from megatron_rl.models.huggingface import HuggingFaceModel, family_of
    from megatron_rl.models.tokenizer import PromptTokenizer, explained, from_pretrained
    from megatron_rl.models.vision import ImageSettings

    with explained(model, "check --hf-model"):
        tokenizer = from_pretrained(model, trust_remote_code=False)
    args, vision = args or {}, None
    if (family := family_of(model, args.get("rl_model_family"))) and family.vision_tower:
        vision = HuggingFaceModel(model, args.get("rl_model_family"), ImageSettings.of(args)).vision
    return PromptTokenizer(tokenizer, {tokenizer.eos_token_id} - {None}, skips_bos, vision)
