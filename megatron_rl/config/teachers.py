"""From `--rl-teacher-model`, `--rl-teacher-url` and the environments' `teacher` keys to a distillation's teachers."""

import functools
from pathlib import Path
from typing import NamedTuple

from megatron.training.checkpointing import checkpoint_exists

from megatron_rl.algorithms import Algorithm
from megatron_rl.config import datasets, models
from megatron_rl.config.flags import Flags
from megatron_rl.config.start import Start
from megatron_rl.config.vllm import server_urls
from megatron_rl.device.machine import has_gpu
from megatron_rl.envs.mix import Entry
from megatron_rl.errors import UserError
from megatron_rl.models.huggingface import open_model
from megatron_rl.models.tokenizer import explained, from_pretrained
from megatron_rl.training.reference import LocalSource, RemoteSource
from megatron_rl.training.settings import Settings
from megatron_rl.training.teachers import TeacherSources

_MOST_TEACHERS = 64


class Named(NamedTuple):
    model: str | None
    urls: tuple[str, ...] = ()
    """If there are any, the model is only the name under which they must serve it."""


type Teachers = dict[str | None, Named]
"""By environment. None stands for every other."""


def name_teachers(flags: Flags, algorithm: Algorithm, entries: list[Entry]) -> Teachers:
    own_flags = ["rl_teacher_url", "rl_offload_teacher"]
    if algorithm.learns_from != "teacher":
        if name := flags.first_changed(own_flags):
            raise UserError(f"{flags.given[name]} does not go with --rl-algorithm {flags.rl_algorithm}; remove one")
        return {}
    if flags.rl_rollout_only:
        flags.no_effect(own_flags, "with --rl-rollout-only")
        return {}
    default = Named(flags.rl_teacher_model, server_urls(flags.rl_teacher_url or (), "--rl-teacher-url"))
    sampled = datasets.sampled(entries)
    teachers: Teachers = {entry.agent.env_id: of_entry(flags, entry) for entry in sampled if entry.teacher}
    lacking = [entry.agent.env_id for entry in sampled if not entry.teacher]
    if any(default) and (lacking or flags.rl_replay_rollouts or not entries):
        teachers[None] = default
    elif lacking or not teachers:
        whose = f"{lacking[0]} has" if lacking else "there is"
        raise UserError(f"{whose} no teacher; pass --rl-teacher-model M, or give each environment a teacher key")
    else:
        flags.no_effect(["rl_teacher_model", "rl_teacher_url"], "as every environment names its own teacher")
    if len(set(teachers.values())) > _MOST_TEACHERS:
        raise UserError(f"the environments name more than {_MOST_TEACHERS} teachers; share some")
    return teachers


def of_entry(flags: Flags, entry: Entry) -> Named:
    name, key = entry.teacher[0], f"teacher of {entry.agent.env_id}"
    if "://" in name or len(entry.teacher) > 1:
        return Named(None, server_urls(entry.teacher, key))
    path = Path(flags.langrl_env_config).parent / Path(name).expanduser()
    return Named(str(path.resolve()) if path.exists() else name)


def local_models(teachers: Teachers) -> dict[str | None, str]:
    return {env_id: model for env_id, (model, urls) in teachers.items() if model and not urls}


def by_environment(teachers: Teachers, entries: list[Entry]) -> dict[str, str | None]:
    """The model that teaches each environment, or None where servers do."""
    sampled = [entry.agent.env_id for entry in datasets.sampled(entries)]
    own = local_models(teachers)
    return {env_id: own.get(env_id if env_id in teachers else None) for env_id in sampled if teachers}


def place_teachers(flags: Flags, start: Start, settings: Settings, teachers: Teachers) -> TeacherSources | None:
    if not teachers:
        return None
    if flags.rl_keep_sampling_mask and (settings.algorithm.needs_teacher_kl or any(n.urls for n in teachers.values())):
        raise UserError(
            "--rl-keep-sampling-mask needs the teacher's log-probs within each token's set; remove it, or use "
            "--rl-distill-loss sampled with a teacher beside the policy"
        )
    distinct, sources = list(dict.fromkeys(teachers.values())), list[LocalSource | RemoteSource]()
    if not local_models(teachers):
        flags.no_effect(["rl_offload_teacher"], "on teachers that servers hold")
    elif flags.rl_offload_teacher and not has_gpu():
        flags.warn("--rl-offload-teacher saves nothing on a CPU, where all memory is the host's")
    for model, urls in distinct:
        if urls:
            _check_servers(flags, settings, urls)
            sources.append(RemoteSource(urls, model, flags.inference_max_seq_length, flags.rl_vllm_timeout, False))
        else:
            assert model is not None
            if start.vision is not None:
                start.vision.once_in_use(
                    functools.partial(models.check_tower, flags, start.vision, "the teacher", model)
                )
            sources.append(LocalSource(models.resolve_teacher(flags, start, model), flags.rl_offload_teacher))
    numbers = {env_id: distinct.index(named) for env_id, named in teachers.items()}
    return TeacherSources(sources, {key: n for key, n in numbers.items() if key is not None}, numbers.get(None))


def _check_servers(flags: Flags, settings: Settings, urls: tuple[str, ...]) -> None:
    if set(urls) & set(server_urls(flags.rl_vllm_url or (), "--rl-vllm-url")):
        raise UserError(f"{urls[0]} cannot hold both the policy and a teacher; start a server for each")
    if settings.algorithm.needs_teacher_kl:
        raise UserError(
            "a server gives only the sampled tokens' log-probs; pass --rl-distill-loss sampled, or name the teacher's "
            "model in place of its address"
        )
    if settings.head.temperature != 1:
        raise UserError(
            f"vLLM scores given tokens at temperature 1, and the teacher needs {settings.head.temperature:g}; "
            "name its model in place of its address, or pass --rl-default-temperature 1"
        )


def compare_tokenizers(flags: Flags, teachers: Teachers) -> list[str]:
    """Refuse a teacher that reads the policy's ids as other text. Returns warnings, of marks that differ."""
    names = {model for model, _ in teachers.values() if model and not checkpoint_exists(model)}
    if flags.tokenizer_type != "HuggingFaceTokenizer" or not (names := names - {flags.tokenizer_model}):
        return []
    (own, _), warnings = _vocabulary(flags.tokenizer_model), []
    for name in sorted(names):
        if not open_model(name, flags.rl_model_family).files.tokenizer_contents():
            continue
        theirs, added = _vocabulary(name)
        different = [token for token in sorted(own) if theirs.get(token, own[token]) != own[token]]
        if different:
            token = next((token for token in different if token not in added), different[0])
            finding = (
                f"token {token} is {theirs[token]!r:.40} to the teacher {name}, and {own[token]!r:.40} to the policy"
            )
            if token not in added:
                raise UserError(f"{finding}; use a teacher with the policy's tokenizer")
            warnings.append(f"{finding}, so the teacher may not know the policy's chat format")
    return warnings


def _vocabulary(name: str) -> tuple[dict[int, str], set[int]]:
    """(The tokens by id, the ids of the added ones)."""
    with explained(name, "check its tokenizer's files"):
        tokenizer = from_pretrained(name)
    return {token: text for text, token in tokenizer.get_vocab().items()}, set(tokenizer.added_tokens_decoder)
