"""Folders that stand in for a job's models. They are made from a model's config and tokenizer, never its weights."""

import copy
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from megatron_rl.config.flags import Flags
from megatron_rl.errors import UserError
from megatron_rl.jsonl import JsonObject
from megatron_rl.models.export import write_files
from megatron_rl.models.families.wrapper import Wrapper
from megatron_rl.models.huggingface import HuggingFaceModel
from megatron_rl.models.model_files import CONFIG, GENERATION_CONFIG, VOCABULARIES, ModelFiles
from megatron_rl.models.quantised_files import CONFIG_KEY
from megatron_rl.models.tokenizer import explained, from_pretrained
from megatron_rl.models.vision import ImageSettings
from megatron_rl.models.weight_files import SCORE_HEAD, SINGLE_FILE
from megatron_rl.preflight.workload import randomise
from megatron_rl.rehearsal.small_config import NEW_TOKENS, Shape, shrink

_MOST_PARAMETERS = 100_000_000
_LOGIT_SPREAD, _UNLIKELY = 2.0, 30.0


def read_config(name: str, flags: Flags) -> HuggingFaceModel:
    """Its processor's files then have the job's settings for images."""
    return HuggingFaceModel(name, flags.rl_model_family, ImageSettings.of(flags.values))


def outlines(names: Sequence[str], flags: Flags, folder: Path) -> dict[str, str]:
    """For each model, what a dry run can open without a download. If all the weights are here, the model itself."""
    bases = [ModelFiles(name).base for name in names]
    if all(base.is_local and any(Path(base.name).glob("*.safetensors")) for base in bases):
        return {name: name for name in names}
    return {name: str(_write_outline(read_config(name, flags), folder / f"model-{n}")) for n, name in enumerate(names)}


def with_real_names(text: str, outlines: Mapping[str, str]) -> str:
    for name, outline in reversed([*outlines.items()]):  # model-10 before model-1
        text = text.replace(outline, name)
    return text


def _write_outline(model: HuggingFaceModel, folder: Path) -> Path:
    """One number stands for each tensor that a dry run looks at."""
    write_files(_companions(model) | {CONFIG: json.dumps(model.files.base.json(CONFIG)).encode()}, folder)
    names = model.vision.weight_names if model.vision else []
    names += [SCORE_HEAD] if _classifier_class(model.raw_config) else []
    save_file({name: torch.zeros(1, 1) for name in names}, folder / SINGLE_FILE)
    return folder


def _companions(model: HuggingFaceModel) -> dict[str, bytes]:
    files = model.files.of_tokenizer
    if not files.is_local and any(map(files.path, VOCABULARIES)):
        with explained(model.name, "check its tokenizer's files"):
            from_pretrained(model.name, trust_remote_code=False)  # which fetches the templates that have no fixed names
    return model.companion_files


def small_config(model: HuggingFaceModel, shape: Shape) -> JsonObject:
    if isinstance(model.family, Wrapper):
        config = shrink(transformers.AutoConfig.for_model(**copy.deepcopy(model.raw_config)).to_dict(), shape)
        return config | {"text_config": config["text_config"] | dict(model.family.small_sizes)}
    return shrink(model.config.to_dict(), shape) | dict(model.family.small_sizes)


def write_small(real: HuggingFaceModel, shape: Shape, seed: int, folder: Path) -> None:
    """A random model of its family, with its tokenizer, template and processor. The policy's seed is 0."""
    config = small_config(real, shape)
    kind = transformers.AutoModelForImageTextToText if "vision_config" in config else transformers.AutoModelForCausalLM
    model = _build(real.name, _classifier_class(config) or kind, config, seed)
    if model.get_output_embeddings() is not None:
        marks = (real.vision.placeholder, real.vision.video_placeholder) if real.vision else ()
        _shape_the_head(model, [mark for mark in marks if mark is not None])
    model.save_pretrained(folder)
    write_files(_companions(real), folder)
    if seed == 0:
        (folder / GENERATION_CONFIG).write_bytes(_ending_early(real, folder))


def write_small_classifier(name: str, folder: Path) -> None:
    """For a reward. It may be of any architecture that transformers has."""
    files = ModelFiles(name)
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False).to_dict()
    config = shrink({key: value for key, value in config.items() if key != CONFIG_KEY}, Shape(layers=2))
    _build(name, transformers.AutoModelForSequenceClassification, config, seed=0).save_pretrained(folder)
    write_files(
        files.tokenizer_contents() | {f: path.read_bytes() for f in ["spm.model"] if (path := files.path(f))}, folder
    )


def _classifier_class(config: JsonObject) -> type | None:
    kinds = ("ForSequenceClassification", "ForTokenClassification")
    found = [kind for kind in kinds for name in config.get("architectures") or () if name.endswith(kind)]
    return getattr(transformers, f"AutoModel{found[0]}") if found else None


@torch.no_grad()
def _build(name: str, kind: type, keys: JsonObject, seed: int) -> transformers.PreTrainedModel:
    def build() -> transformers.PreTrainedModel:
        config = transformers.AutoConfig.for_model(**copy.deepcopy(keys))
        return kind.from_config(config, dtype=torch.float32, trust_remote_code=False).eval()  # type: ignore[attr-defined]

    remedy = "give its family small_sizes for the sizes in its config that no built-in family has"
    try:
        with torch.device("meta"):
            parameters = build().num_parameters()
    except Exception as error:  # transformers' config checks share no base class
        raise UserError(f"transformers cannot build {name} at a small size ({error!s:.200}); {remedy}") from error
    if parameters > _MOST_PARAMETERS:
        raise UserError(f"{name} still has {parameters:,} parameters once it is shrunk; {remedy}")
    model = build()
    torch.manual_seed(seed)
    randomise(model)
    for part, module in model.base_model.named_children() if "vision_config" in keys else ():
        if part not in ("language_model", "text_model"):  # a job's models must all have the same tower
            torch.manual_seed(0)
            randomise(module)
            for weight in (each for each in module.parameters() if each.ndim > 2):  # a patch has many inputs
                weight.mul_((weight.shape[-1] / weight[0].numel()) ** 0.5)
    for key, parameter in model.named_parameters():
        if key.endswith("score.bias"):  # a critic has none
            parameter.zero_()
    return model


@torch.no_grad()
def _shape_the_head(model: transformers.PreTrainedModel, never: list[int]) -> None:
    """So that responses differ under any sampling settings, and none has a token of `never`."""
    decoder, head = model.get_decoder(), model.get_output_embeddings().weight
    inputs = model.get_input_embeddings().weight
    # Gains of either sign, or with tied embeddings each token would predict itself.
    *_, gain = (each for key, each in decoder.named_parameters() if key.count(".") == 1 and "norm" in key)
    gain.add_(_LOGIT_SPREAD * torch.randn_like(gain) - 1)
    if never:
        inputs += 4 * inputs.std() * torch.randn(inputs.shape[1])  # what all inputs share serves the head as a bias
        states = decoder(torch.randint(len(inputs), (8, 16)), use_cache=False).last_hidden_state.flatten(0, 1)
        shared = states.mean(dim=0)
        head[never] = head.mean(dim=0) - _UNLIKELY * shared / shared.square().sum()


def _ending_early(model: HuggingFaceModel, folder: Path) -> bytes:
    """A generation config in which many ordinary tokens end a response too, so that not all are cut off."""
    special = set[int]()
    if any(map(ModelFiles(str(folder)).path, VOCABULARIES)):
        special = set(from_pretrained(str(folder), trust_remote_code=False).added_tokens_decoder)
    stops = model.stop_tokens | (set(range(0, model.config.vocab_size, NEW_TOKENS)) - special)
    return json.dumps({"eos_token_id": sorted(stops)}).encode()
