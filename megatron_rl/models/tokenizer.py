"""Loading a tokenizer so that it reads text as its files say, and wrapping it for the environments."""

import contextlib
import datetime
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers import AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast
from transformers.utils import get_json_schema

from megatron_rl.endpoints import raise_if_outage
from megatron_rl.envs.harmony import CALL, END, MARKS, RETURN, Harmony, for_the_template
from megatron_rl.envs.images import MARK, Vision
from megatron_rl.errors import Outage, UserError
from megatron_rl.models.model_files import ModelFiles
from megatron_rl.rollout import Messages

_PROBE = "one and 2 is 3"
_SPELLINGS_OF_A_SPACE = ("Ġ", "▁")
_TODAY = re.compile(r"""strftime_now\(["']%Y-%m-%d["']\)""")
if TYPE_CHECKING:
    from megatron.core.tokenizers.text.text_tokenizer import MegatronTokenizerText


class PromptTokenizer:
    """A transformers tokenizer, or one of Megatron's, as environments use it."""

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase | MegatronTokenizerText",
        stop_tokens: set[int],
        skips_bos: bool = False,
        vision: Vision | None = None,
    ) -> None:
        self.vision = vision
        self._tokenizer, self._skips_bos = tokenizer, skips_bos
        library = getattr(tokenizer, "library", None)  # only Megatron's have one
        self._huggingface: PreTrainedTokenizerBase = None if library else tokenizer
        if library == "huggingface":
            self._huggingface = tokenizer._tokenizer.tokenizer
        self.has_chat_template = bool(tokenizer.chat_template or (vision and vision.chat_template))
        self.vocab_size: int = tokenizer.vocab_size if library else len(tokenizer)
        self.stop_tokens = stop_tokens
        added = {} if self._huggingface is None else self._huggingface.get_added_vocab()
        self.harmony = Harmony({mark: added[mark] for mark in MARKS}, self.read) if added.keys() >= {*MARKS} else None
        if self.harmony is not None:  # gpt-oss's first generation config lacks <|call|>
            self.stop_tokens = (stop_tokens | {added[RETURN], added[CALL]}) - {added[END]}
        self._first_day = datetime.date.today()
        self.bos = self._huggingface.bos_token_id if self._huggingface is not None else _megatron_bos(tokenizer)
        self.eos: int | None = getattr(self._huggingface, "eos_token_id", None)
        self.response_template: dict[str, Any] | None = getattr(self._huggingface, "response_template", None)

    def limit_to(self, size: int) -> bool:
        """Leaves out tokens from `size` on, if all are special ones. Gemma 3 1B has no row for its mark for images."""
        added = {} if self._huggingface is None else self._huggingface.added_tokens_decoder
        if not all(token in added and added[token].special for token in range(size, self.vocab_size)):
            return False
        self.vocab_size = min(size, self.vocab_size)
        return True

    def _check_known(self, tokens: list[int]) -> None:
        if self._huggingface is not None and (last := max(tokens, default=0)) >= self.vocab_size:
            raise UserError(
                f"the model lacks the tokenizer's {self._huggingface.decode([last])}; remove it from the text"
            )

    def render(self, messages: Messages, template: str | None, variables: dict[str, object]) -> str:
        if self.vision is not None and self.vision.mark != MARK:
            template = template or self.vision.chat_template
            messages = [self._with_parts(message, self.vision.mark, template) for message in messages]
        elif self.vision is not None:
            template = template or self.vision.chat_template or self._tokenizer.chat_template
            if "image" in template:  # one that knows of images reads a message as a list of parts
                messages = [message | {"content": _parts(message["content"] or "")} for message in messages]
        if self.harmony is not None:
            messages, template = list(map(for_the_template, messages)), self._with_one_date(template)
        variables = {"add_generation_prompt": True} | variables
        try:
            if self._huggingface is not None:
                return self._huggingface.apply_chat_template(
                    messages, chat_template=template, tokenize=False, **variables
                )
            from transformers.utils.chat_template_utils import render_jinja_template

            (text,), _ = render_jinja_template(
                [messages], chat_template=template or self._tokenizer.chat_template, **variables
            )
            return text
        except Exception as error:  # templates raise what they like
            raise UserError(f"the chat template refused the prompt ({error!s:.300}); correct one of the two") from error

    def _with_parts(self, message: dict[str, Any], mark: str, template: str | None) -> dict[str, Any]:
        """Only a message with images becomes a list of parts, so text is rendered as for a model without a tower."""
        if mark in str(message.get("content")) and "image" in str(template or self._tokenizer.chat_template):
            return message | {"content": _parts(message["content"], mark)}
        return message

    def encode(self, text: str, rendered: bool) -> list[int]:
        """A Hugging Face tokenizer or its template knows whether to begin with BOS. Any other gets one."""
        if hasattr(self._tokenizer, "library") and not (rendered and self._huggingface is not None):
            tokens = list(self._tokenizer.tokenize(text))
        else:
            tokens = self._huggingface.encode(text, add_special_tokens=not rendered, verbose=False)
        if not rendered:
            tokens = self._without_added_extras(tokens, text)
        self._check_known(tokens)
        has_bos = self.bos is not None and tokens[:1] == [self.bos]
        if self._skips_bos:
            return tokens[1:] if has_bos else tokens
        return tokens if has_bos or self.bos is None or self._huggingface is not None else [self.bos, *tokens]

    def encode_piece(self, text: str, special: bool) -> list[int]:
        def encode(text: str) -> list[int]:
            if self._huggingface is None:
                return list(self._tokenizer.tokenize(text))
            options = {"add_special_tokens": False, "split_special_tokens": not special, "verbose": False}
            return self._huggingface.encode(text, **options)

        # SentencePiece puts a space before any text that it takes for the start. A line break draws it off.
        lead, tokens = encode("\n"), encode("\n" + text)
        self._check_known(tokens)
        return tokens[len(lead) :] if tokens[: len(lead)] == lead else encode(text)

    def decode(self, tokens: Sequence[int], special: bool = False) -> str:
        # A model may have more embedding rows than its tokenizer has tokens, and can sample them.
        known = [token for token in tokens if token < self.vocab_size]
        if self._huggingface is not None:
            return self._huggingface.decode(known, skip_special_tokens=not special)
        return self._tokenizer.detokenize(known, skip_special_tokens=not special)

    def read(self, tokens: Sequence[int]) -> str:
        if self._huggingface is None or self._tags.isdisjoint(tokens):
            return self.decode(tokens)
        said = [token for token in tokens if token in self._tags or token not in self._special]
        return self.decode(said, special=True)

    def special_spellings(self, with_tags: bool) -> re.Pattern[str]:
        return self._spellings[with_tags]

    def parse(self, text: str, template: dict[str, Any], prefix: str, tools: list[dict[str, Any]]) -> dict[str, Any]:
        try:
            from transformers.utils.chat_parsing import parse_response
            from transformers.utils.chat_parsing.response_templates import load_response_template

            loaded = load_response_template(template)
        except ImportError:
            raise UserError("this transformers parses no tool calls; run: pip install --upgrade transformers") from None
        except (ValueError, TypeError, KeyError) as error:
            raise UserError(f"transformers cannot use the response_template ({error!s:.200}); correct it") from None
        return parse_response(text, loaded, prefix=prefix, tools=tools)

    def tool_schema(self, function: Callable[..., object]) -> dict[str, Any]:
        try:
            return get_json_schema(function)
        except Exception as error:  # transformers has several kinds for this
            name = getattr(function, "__name__", type(function).__name__)
            raise UserError(
                f"the tool {name} needs type hints, and a docstring with its Args in Google's style ({error!s:.200})"
            ) from None

    @functools.cached_property
    def _spellings(self) -> dict[bool, re.Pattern[str]]:
        special = {} if self._huggingface is None else self._special
        framing = [name for token, name in special.items() if token not in self._tags]
        choices = {True: list(special.values()), False: framing}
        return {key: re.compile("|".join(map(re.escape, names)) or "(?!)") for key, names in choices.items()}

    @functools.cached_property
    def _special(self) -> dict[int, str]:
        named = set(self._huggingface.all_special_ids)
        added = self._huggingface.added_tokens_decoder.items()
        return {token: each.content for token, each in added if each.special or token in named}

    @functools.cached_property
    def _tags(self) -> set[int]:
        """The special tokens that say something, such as `<think>`. The others start, end or pad a turn."""
        roles = ("bos", "eos", "pad", "unk", "sep", "cls", "mask")
        framing = self.stop_tokens | {getattr(self._huggingface, f"{role}_token_id") for role in roles}
        framing |= {self.vision.placeholder} if self.vision else set()
        framing |= {*self.harmony.ids.values()} if self.harmony else set()
        chat = ""
        with contextlib.suppress(UserError):
            chat = self.render([{"role": "user", "content": "?"}], None, {}) if self.has_chat_template else ""
        # A template may write tags too. Those come in pairs.
        names = set(self._special.values())
        paired = {each for name in names if name[1:2] == "/" for each in (name, name[0] + name[2:])}
        return {token for token, name in self._special.items() if name in paired or name not in chat} - framing

    def _with_one_date(self, template: str | None) -> str | None:
        """Otherwise a history that is rendered again after midnight would fork in its system message."""
        text = template or self._tokenizer.chat_template
        return _TODAY.sub(f'"{self._first_day}"', text) if isinstance(text, str) else template

    def _without_added_extras(self, tokens: list[int], text: str) -> list[int]:
        """A tokenizer adds its BOS also to text that begins with one, and some end every text with EOS."""
        if tokens[:2] == [self.bos, self.bos]:
            tokens = tokens[1:]
        eos = self._huggingface.eos_token_id if self._huggingface is not None else None
        is_added = len(tokens) > 1 and tokens[-1] == eos and not text.rstrip().endswith(self._huggingface.eos_token)
        return tokens[:-1] if is_added else tokens


def _parts(text: str, mark: str = MARK) -> list[dict[str, str]]:
    pieces = [piece for piece in re.split(f"({re.escape(mark)})", text) if piece] or [""]
    return [{"type": "image"} if piece == mark else {"type": "text", "text": piece} for piece in pieces]


def _megatron_bos(tokenizer: "MegatronTokenizerText") -> int | None:
    try:
        bos = tokenizer.bos_id
    except (AttributeError, NotImplementedError):
        return None
    return bos if bos is not None and bos >= 0 else None


def from_pretrained(pretrained_model_name_or_path: str, **options: object) -> PreTrainedTokenizerBase:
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
        for own in (error, error.__context__):
            if isinstance(own, UserError | Outage):
                raise own from None
        raise_if_outage(error, f"the tokenizer of {name}")
        raise UserError(f"cannot load the tokenizer of {name} ({error!s:.300}); {fix}") from error


def _from_tekken(path: Path) -> PreTrainedTokenizerBase:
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


def _round_trip(tokenizer: PreTrainedTokenizerBase) -> str:
    return tokenizer.decode(tokenizer.encode(_PROBE, add_special_tokens=False))


def _loses_spaces(tokenizer: PreTrainedTokenizerBase) -> bool:
    """A toy vocabulary may lack a space, or the letters. That is no misreading."""
    if (text := _round_trip(tokenizer)).strip() == _PROBE:
        return False
    letters = "".join(char for char in text if char.isascii() and char.isalnum())
    is_joined = " " not in text.strip() and letters == _PROBE.replace(" ", "")
    return is_joined and any(token.startswith(_SPELLINGS_OF_A_SPACE) for token in tokenizer.get_vocab())
