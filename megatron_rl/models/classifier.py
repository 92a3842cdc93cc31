"""A sequence classifier in transformers, with its own tokenizer and template. `rewards/classifier.py` calls `load`,
`encode` and `score` in a worker process, which keeps what they have loaded."""

import functools
import re
from collections.abc import Iterator

import torch
import transformers

from megatron_rl.device.machine import has_gpu
from megatron_rl.endpoints import raise_if_outage
from megatron_rl.envs.prompting import Prompting, Rendered
from megatron_rl.errors import UserError
from megatron_rl.jsonl import JsonObject
from megatron_rl.models.model_files import CONFIG, ModelFiles
from megatron_rl.models.tokenizer import PromptTokenizer, explained, from_pretrained
from megatron_rl.rewards.classifier import Classifier
from megatron_rl.rewards.verdict import Failure
from megatron_rl.rollout import Messages

_PROBE = [{"role": "user", "content": "one"}, {"role": "assistant", "content": "QXZ"}]
_NO_LIMIT = 10**9
_HEAD = re.compile(r"(score|classifier|v_head)\.")

type Encoded = list[int] | float | Failure
"""A conversation's tokens, or else what stands for its score."""


def load(settings: Classifier, device: str | None) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    check_classifier(settings)
    if settings.servers is not None:
        return
    model = _model(settings.model, device, settings.dtype)
    if model.device.type == "cuda":  # torch keeps this memory, so the generator's cache is sized around it
        length = min(_max_length(settings), settings.batch_tokens)
        _forward(model, [[0] * length] * (settings.batch_tokens // length))


def encode(settings: Classifier, device: str | None, conversations: list[Messages]) -> list[Encoded]:
    """For a server. transformers reads the last token that is not the pad token, and vLLM the very last."""
    pad, encoded = _text_config(settings.model).get("pad_token_id"), [_encode(settings, c) for c in conversations]
    for tokens in encoded:
        while isinstance(tokens, list) and len(tokens) > 1 and tokens[-1] == pad:
            tokens.pop()
    return encoded


def score(settings: Classifier, device: str | None, conversations: list[Messages]) -> list[Encoded]:
    model, results = _model(settings.model, device, settings.dtype), [_encode(settings, c) for c in conversations]
    sequences = {place: tokens for place, tokens in enumerate(results) if isinstance(tokens, list)}
    batches = list(_batches({place: len(tokens) for place, tokens in sequences.items()}, settings.batch_tokens))
    outputs = [_forward(model, [sequences[place] for place in batch]) for batch in batches]
    for batch, output in zip(batches, outputs, strict=True):
        for place, value in zip(batch, output.tolist(), strict=True):
            results[place] = value
    return results


def _batches(lengths: dict[int, int], limit: int) -> Iterator[list[int]]:
    """The longest first. A sequence that would be mostly padding begins another batch."""
    batch: list[int] = []
    for place in sorted(lengths, key=lambda place: -lengths[place]):
        if batch and ((len(batch) + 1) * lengths[batch[0]] > limit or 2 * lengths[place] < lengths[batch[0]]):
            yield batch
            batch = []
        batch.append(place)
    if batch:
        yield batch


@torch.inference_mode()
def _forward(model: "transformers.PreTrainedModel", sequences: list[list[int]]) -> torch.Tensor:
    """Each score as transformers gives it for that sequence alone."""
    config, width = model.config.get_text_config(), max(map(len, sequences))
    own = pad = getattr(config, "pad_token_id", None)
    if pad is None or pad < 0:  # transformers finds a row's end by it, so any id will do that ends no row
        pad = min(set(range(len(sequences) + 1)) - {tokens[-1] for tokens in sequences})
    ids = torch.tensor([tokens + [pad] * (width - len(tokens)) for tokens in sequences])
    mask = torch.arange(width) < torch.tensor(list(map(len, sequences)))[:, None]
    config.pad_token_id = pad
    try:
        return model(input_ids=ids.to(model.device), attention_mask=mask.long().to(model.device)).logits[:, 0]
    finally:
        config.pad_token_id = own


class _GuardedTokenizer(PromptTokenizer):
    def special_spellings(self, with_tags: bool) -> re.Pattern[str]:
        """Not even a tag passes: a policy would learn whichever special token raises its score."""
        return super().special_spellings(with_tags=True)


class _FinishedChat(Prompting):
    def render(self, content: str | Messages) -> Rendered:
        """The last turn is closed, and no other is opened."""
        return Rendered(self._render(self.messages(content)), "")


def _chat(settings: Classifier) -> _FinishedChat:
    variables: dict[str, object] = {"add_generation_prompt": False}
    room = _max_length(settings) + 1  # a prompt must leave room for a token
    return _FinishedChat(_guarded(settings.model), room, template=settings.chat_template, variables=variables)


def _encode(settings: Classifier, conversation: Messages) -> Encoded:
    limit = _max_length(settings)
    try:
        if settings.raw:
            tokens = _tokenizer(settings.model).encode(conversation[0]["content"], split_special_tokens=True)
        else:
            tokens = None if (encoded := _chat(settings).encode_chat(conversation)) is None else encoded.tokens
    except UserError as error:
        return Failure(f"could not render the conversation: {error}")
    if tokens is not None and len(tokens) <= limit:
        return tokens or Failure("got a conversation with no tokens")
    if settings.overlong_score is not None:
        return settings.overlong_score
    return Failure(f"got a conversation of more than {limit} tokens; set the classifier's max_length or overlong_score")


def check_classifier(settings: Classifier) -> None:
    """Refuse what is wrong with its config, tokenizer or template. No weights are read."""
    chat = _chat(settings)
    if settings.raw:
        return
    if not chat.is_chat:
        raise UserError(
            f"the classifier {settings.model} has no chat template; give it the chat_template that it was trained "
            "with, or raw: true to join the texts"
        )
    if _PROBE[-1]["content"] not in chat.text(_PROBE):
        raise UserError(f"the chat template of the classifier {settings.model} leaves out the response; give another")


def classifier_bytes(settings: Classifier) -> float:
    """Of its weights and of a full batch's pass through one layer, from its config alone."""
    raw = _checked_config(settings.model)
    try:
        config = transformers.AutoConfig.for_model(**raw)
        with torch.device("meta"):
            count = transformers.AutoModelForSequenceClassification.from_config(config).num_parameters()
    except Exception as error:  # transformers has many kinds
        raise UserError(f"cannot load the classifier {settings.model} ({error!s:.300}); check its files") from error
    dtype, text = getattr(torch, settings.dtype or "", None) or config.dtype or torch.float32, config.get_text_config()
    width = 4 * text.hidden_size + 3 * (getattr(text, "intermediate_size", None) or 4 * text.hidden_size)
    return (count + settings.batch_tokens * width) * dtype.itemsize


def _max_length(settings: Classifier) -> int:
    positions = _text_config(settings.model).get("max_position_embeddings") or _NO_LIMIT
    return settings.max_length or min(positions, int(_tokenizer(settings.model).model_max_length))


@functools.cache
def _checked_config(name: str) -> JsonObject:
    """The config of a model that says it has one score. transformers would give any other a random head."""
    if (config := ModelFiles(name).json(CONFIG)) is None:
        raise UserError(f"the classifier {name} has no {CONFIG}; give a folder of whole weights, or a name on the Hub")
    kinds = config.get("architectures") or ["model of no named class"]
    if not any(kind.endswith(("ForSequenceClassification", "ForTokenClassification")) for kind in kinds):
        raise UserError(f"the classifier {name} is a {kinds[0]}; name a ...ForSequenceClassification with one label")
    if (labels := len(config.get("id2label") or ()) or config.get("num_labels", 2)) != 1:
        raise UserError(f"the classifier {name} has {labels} labels; name one that gives a single score")
    return config


def _text_config(name: str) -> JsonObject:
    return _checked_config(name).get("text_config") or _checked_config(name)


@functools.cache
def _tokenizer(name: str) -> transformers.PreTrainedTokenizerBase:
    with explained(name, "check the classifier's model"):
        return from_pretrained(name, trust_remote_code=False)


@functools.cache
def _guarded(name: str) -> _GuardedTokenizer:
    return _GuardedTokenizer(_tokenizer(name), set())


@functools.cache
def _model(name: str, device: str | None, dtype: str | None) -> "transformers.PreTrainedModel":
    place = torch.device(device or ("cuda" if has_gpu() else "cpu"))
    if place.type == "cuda" and (place.index or 0) >= (count := torch.cuda.device_count()):
        raise UserError(f"the classifier {name} is to run on {device}, and {count} GPUs are visible; change its device")
    try:
        model, report = transformers.AutoModelForSequenceClassification.from_pretrained(
            name, dtype=dtype or "auto", output_loading_info=True, trust_remote_code=False
        )
    except Exception as error:  # transformers has many kinds, and passes on the Hub client's
        raise_if_outage(error, f"the classifier {name}")
        raise UserError(f"cannot load the classifier {name} ({error!s:.300}); check its files") from error
    if missing := min(report["missing_keys"], default=None):
        raise UserError(f"the classifier {name} lacks {missing}, which would be random; name a trained one")
    if unused := min(filter(_HEAD.match, report["unexpected_keys"]), default=None):
        raise UserError(f"the classifier {name} has {unused}, which {type(model).__name__} would leave out")
    if not any(weight.any() for key, weight in model.named_parameters() if not key.startswith(model.base_model_prefix)):
        raise UserError(f"the head of the classifier {name} is all zeros; name a trained one")
    model.config.get_text_config().use_cache = False
    if place.type == "cuda" and place.index is not None:
        torch.cuda.set_device(place)  # or this process would open a context on the first GPU too
    return model.to(place).eval()
