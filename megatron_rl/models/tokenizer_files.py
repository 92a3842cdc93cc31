"""Loading a Hugging Face tokenizer so that it reads text as its files say."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerFast

from megatron_rl.endpoints import raise_if_outage
from megatron_rl.errors import Outage, UserError
from megatron_rl.models.model_files import ModelFiles

_PROBE = "one and 2 is 3"
_SPELLINGS_OF_A_SPACE = ("Ġ", "▁")


def from_pretrained(pretrained_model_name_or_path: str, **options: Any) -> Any:
    """`AutoTokenizer`'s, unless that chooses a class which Megatron cannot use, or which misreads the files."""
    files = ModelFiles(pretrained_model_name_or_path).of_tokenizer
    if (tekken := files.path("tekken.json")) and not (files.path("tokenizer.json") or files.path("tokenizer.model")):
        return _from_tekken(tekken)
    name = files.name
    tokenizer = AutoTokenizer.from_pretrained(name, **options)
    # Where mistral-common is installed, Mistral's models get a class with no templates and no added tokens.
    # And older releases of transformers rebuild a byte-level tokenizer that calls itself Llama's as SentencePiece.
    if type(tokenizer).__name__ == "MistralCommonBackend" or _loses_spaces(tokenizer):
        tokenizer = PreTrainedTokenizerFast.from_pretrained(name)
    if _loses_spaces(tokenizer):
        raise UserError(
            f"the tokenizer of {name} turns {_PROBE!r} into {_round_trip(tokenizer)!r}; "
            "give it the tokenizer.json that the model was trained with"
        )
    return tokenizer


@contextlib.contextmanager
def explained(name: str, fix: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each tokenizer library has its own, and Megatron wraps them
        for own in (each for each in (error, error.__context__) if isinstance(each, UserError | Outage)):
            raise own from None
        raise_if_outage(error, f"the tokenizer of {name}")
        raise UserError(f"cannot load the tokenizer of {name} ({error!s:.300}); {fix}") from error


def _from_tekken(path: Path) -> Any:
    """`AutoTokenizer` would give it no BOS, no EOS and no template."""
    try:
        from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

        tokenizer = convert_tekken_tokenizer(str(path))
    except ImportError:
        raise UserError(
            f"{path} has no tokenizer.json beside it; run: pip install --upgrade transformers mistral-common"
        ) from None
    tokenizer.add_bos_token = True
    return tokenizer


def _round_trip(tokenizer: Any) -> str:
    return tokenizer.decode(tokenizer.encode(_PROBE, add_special_tokens=False))


def _loses_spaces(tokenizer: Any) -> bool:
    """A toy vocabulary may lack a space, or the letters. That is no misreading."""
    if (text := _round_trip(tokenizer)).strip() == _PROBE:
        return False
    letters = "".join(char for char in text if char.isascii() and char.isalnum())
    is_joined = " " not in text.strip() and letters == _PROBE.replace(" ", "")
    return is_joined and any(token.startswith(_SPELLINGS_OF_A_SPACE) for token in tokenizer.get_vocab())
