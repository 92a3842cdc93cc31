"""What the commands that start no training share: their parser, their exit status, and a tokenizer without Megatron."""

import argparse
import contextlib
import io
import os
import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

from megatron_rl.errors import Outage, UserError
from megatron_rl.runtime.console import one_line
from megatron_rl.runtime.log import log_no_requests

if TYPE_CHECKING:
    from megatron_rl.models.tokenizer import PromptTokenizer


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see {self.prog} --help")


@contextlib.contextmanager
def mistakes_exit_2() -> Iterator[None]:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # batch jobs often run in an ASCII locale
    log_no_requests()
    try:
        yield
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    except (UserError, OSError, Outage) as error:
        print(f"error: {one_line(error)}", file=sys.stderr)
        sys.exit(1 if isinstance(error, Outage) else 2)


def warn(line: str) -> None:
    print(f"warning: {one_line(line)}", file=sys.stderr, flush=True)


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number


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
