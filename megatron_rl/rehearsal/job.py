"""The user's job as `train` reads it: its command, what follows from that, and the models that it names."""

import argparse
import dataclasses
import enum
import functools
import importlib.util
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from huggingface_hub import constants as hub_constants
from megatron.training.arguments import add_megatron_arguments
from megatron.training.checkpointing import checkpoint_exists
from torch.distributed import HashStore

from megatron_rl.config import datasets, layout, replay, sizes, teachers
from megatron_rl.config.algorithm import adopt_preset, weights_arguments
from megatron_rl.config.file import flag_of, flag_words
from megatron_rl.config.flags import Flags
from megatron_rl.config.folders import resolve_output_dir
from megatron_rl.config.job import resolve_model
from megatron_rl.config.parsing import parse_flags
from megatron_rl.config.start import Start, resolve_start
from megatron_rl.device.install import install
from megatron_rl.envs.mix import Entry
from megatron_rl.errors import UserError
from megatron_rl.rehearsal import models
from megatron_rl.runtime.launch import FirstRank

# A dry run only reads these, and the machine that rehearses need not have them.
_FOLDERS = ("rl_output_dir", "save", "rl_rollout_bank_dir", "rl_profile_dir")


@dataclass(frozen=True)
class Command:
    arguments: Mapping[str, list[str]]
    """By each argument's name, the words that set it."""

    @classmethod
    def of(cls, flags: Flags) -> Self:
        """With a config file's keys as flags, and paths that mean the same in any working folder."""
        arguments = {}
        for name, flag in flags.given.items():
            key = flag.removeprefix("--").replace("-", "_")
            key = next((each for each in (key, key.removeprefix("no_")) if each in flags.as_config), key)
            arguments[name] = flag_words(flag_of(key), flags.as_config.get(key, flags.typed[name]))
        return cls(arguments)

    def words(self) -> list[str]:
        return [word for words in self.arguments.values() for word in words]

    def without(self, names: Iterable[str]) -> Self:
        dropped = set(names)
        return type(self)({name: words for name, words in self.arguments.items() if name not in dropped})

    def with_values(self, **values: object) -> Self:
        """None leaves an argument out."""
        changed = {**self.arguments, **{name: _words_for(name, value) for name, value in values.items()}}
        return type(self)({name: words for name, words in changed.items() if words})


def _words_for(name: str, value: object) -> list[str]:
    """Some of Megatron's flags have other names than their arguments, as --disable-bias-linear has."""
    actions = [action for action in _megatrons_parser()._actions if action.dest == name]
    if actions and actions[0].nargs == 0:
        return next(([action.option_strings[0]] for action in actions if action.const == value), [])
    if actions and actions[0].nargs is None and isinstance(value, list | tuple):
        value = str(list(value)).replace(" ", "")
    return flag_words(
        actions[0].option_strings[0] if actions else flag_of(name),
        value.name if isinstance(value, enum.Enum) else value,
    )


@functools.cache
def _megatrons_parser() -> argparse.ArgumentParser:
    return add_megatron_arguments(argparse.ArgumentParser())


@dataclass(frozen=True)
class Environment:
    env_id: str
    weight: float
    is_one_turn: bool
    can_be_scored: bool
    max_k: int
    teacher: str | None
    """A model, or the first of its servers."""
    classifiers: list[str]
    has_judge: bool


@dataclass(frozen=True)
class Job:
    command: Command
    checked: Command
    """What the dry run gets: that command, for models without their weights, and with no need of the user's folders."""
    flags: Flags
    """With the model's architecture and the algorithm's defaults."""
    from_the_start: frozenset[str]
    """The arguments that the model's config or the checkpoint has filled."""
    ranks: int
    has_its_size: bool
    """Whether the user has given the ranks."""
    environments: list[Environment]
    models: dict[str, str]
    """Each Hugging Face model of the policy's kind, and what the dry run reads in its place."""
    continues: str | None
    """The checkpoint from which the real job would go on."""
    learns_from: str
    lacks: list[str]
    """What W&B and the Hub need, and this machine does not have."""

    @property
    def samples(self) -> bool:
        """Whether it generates what it trains on."""
        return self.learns_from != "demonstrations" and not self.flags.rl_replay_rollouts

    @property
    def has_a_lag(self) -> bool:
        flags = self.flags
        is_default = flags.rl_generation_lag is None and (flags.rl_partial_rollouts or flags.rl_max_inflight_requests)
        return self.samples and bool(flags.rl_generation_lag or is_default)

    @property
    def replicas(self) -> int:
        """That train."""
        return layout.count_replicas(
            self.flags.with_values(world_size=self.ranks - (self.flags.rl_generator_ranks or 0))
        )


def model_arguments(flags: Flags) -> list[str]:
    return [name for name in ("hf_model", "rl_reference_model", *weights_arguments(flags)) if flags[name]]


def read_job(words: Sequence[str], gpus: int | None, folder: Path, exports: Mapping[Path, str]) -> Job:
    """`exports` are the folders that a script's earlier jobs would fill, each with the model that it starts from."""
    install()
    given = parse_flags(words)
    if given.rl_dry_run is not None:
        raise UserError(f"a rehearsal begins with a dry run; pass --gpus {given.rl_dry_run} in place of --rl-dry-run")
    earlier = {
        name: model
        for name in model_arguments(given)
        for export, model in exports.items()
        if Path(given[name]).absolute().is_relative_to(export)
    }
    command, given = Command.of(given).with_values(**earlier), given.with_values(**earlier)
    given, declared = adopt_preset(given)
    environments = [_describe(given, entry) for entry in datasets.EnvironmentFile(given, declared.kind).entries]
    names = [given[name] for name in model_arguments(given)] + [each.teacher for each in environments if each.teacher]
    names = [name for name in dict.fromkeys(names) if "://" not in name and not checkpoint_exists(name)]
    outlines = models.outlines(names, given, folder / "outlines")

    absent = [name for name in _FOLDERS if not (given[name] and Path(given[name]).exists())]
    if _loads_from_its_new_folder(given):
        absent.append("load")
    lacks = _lacks(given)
    checked = command.without([*absent, *lacks.keys() & {"wandb_project"}])
    checked = checked.with_values(**{name: outlines.get(given[name], given[name]) for name in model_arguments(given)})
    if "rl_output_dir" in absent:
        checked = checked.with_values(rl_output_dir=folder / "dry-run")
    if given.given.keys() & {"attention_backend", "fp8_param_gather"} and not given.given.keys() & {"bf16", "fp16"}:
        checked = checked.with_values(bf16=True)  # a GPU's default, without which those are refused
    try:
        flags, start, filled = resolve(checked)
    except UserError as error:
        raise UserError(models.with_real_names(str(error), outlines)) from error
    ranks = gpus or fewest_ranks(flags) + max(0, flags.rl_generator_ranks or 0)
    continues = start.resumes and f"step {start.iteration} in {start.resumes}"
    flags = flags.with_values(**{name: given[name] for name in (*model_arguments(given), *_FOLDERS)})
    flags = dataclasses.replace(flags, given=given.given)
    learns_from, lacking = declared.kind.learns_from, list(lacks.values())
    return Job(
        command, checked, flags, filled, ranks, bool(gpus), environments, outlines, continues, learns_from, lacking
    )


def _loads_from_its_new_folder(flags: Flags) -> bool:
    """As on the first run of `--save X --load X`. With `--save` elsewhere, that `--load` would be refused."""
    save = flags.save or (flags.rl_output_dir and Path(flags.rl_output_dir, "checkpoints"))
    return bool(save and flags.load) and Path(flags.load).resolve() == Path(save).resolve() and not Path(save).exists()


def _lacks(flags: Flags) -> dict[str, str]:
    """By argument. The token is only looked for, since the Hub's client may go online to renew one that it reads."""
    lacks = {}
    if flags.wandb_project and importlib.util.find_spec("wandb") is None:
        lacks["wandb_project"] = "--wandb-project needs the wandb package; run: pip install wandb"
    if flags.rl_push_to_hub and not flags.skip_train:
        is_exported = any(map(os.environ.get, ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_OIDC_RESOURCE")))
        if hub_constants.HF_HUB_OFFLINE:
            lacks["rl_push_to_hub"] = "--rl-push-to-hub can push nothing while HF_HUB_OFFLINE is set"
        elif not (is_exported or os.path.isfile(hub_constants.HF_TOKEN_PATH)):
            lacks["rl_push_to_hub"] = "--rl-push-to-hub has no token; run `hf auth login`, or export HF_TOKEN"
    return lacks


def resolve(command: Command) -> tuple[Flags, Start, frozenset[str]]:
    """The first steps of `assemble`, which need no layout. Also gives the arguments that the start has filled."""
    install()
    alone = FirstRank(HashStore(), 0)
    given, output_dir = resolve_output_dir(parse_flags([*command.words(), "--rl-dry-run=1"]), alone)
    flags, start = resolve_start(given, output_dir, alone)
    filled = {name for name in given.defaults if flags[name] != given[name]}
    flags, declared = adopt_preset(flags)
    if declared.kind.learns_from == "demonstrations":
        flags = datasets.resolve_supervised(flags, datasets.EnvironmentFile(flags, declared.kind).entries)
    flags, _ = resolve_model(flags, start)
    if recorded := replay.recorded_files(flags, output_dir):
        flags = replay.adopt_recorded_sizes(flags, recorded[0])
    own = start.huggingface.flags if start.huggingface else ()
    return sizes.resolve_lengths(sizes.resolve_batch_size(flags)), start, frozenset({*filled, *own})


def _describe(flags: Flags, entry: Entry) -> Environment:
    agent, named = entry.agent, teachers.of_entry(flags, entry) if entry.teacher else None
    return Environment(
        agent.env_id,
        entry.weight,
        agent.is_one_turn,
        agent.can_be_scored(),
        agent.max_k,
        named and (named.model or named.urls[0]),
        [classifier.model for classifier in agent.rubric.classifiers],
        any(reward.judge for reward in agent.rubric.rewards.values()),
    )


def _smallest_grid(
    flags: Flags, tensor: int, stages: int, context: int, experts: int, expert_tensor: int | None
) -> int:
    return stages * math.lcm(tensor * context, experts * (expert_tensor or tensor) if flags.num_experts else 1)


def ranks_of_an_engine(flags: Flags) -> int:
    """The fewest on which the layout for generation can be laid."""
    return _smallest_grid(
        flags,
        flags.rl_inference_tensor_model_parallel_size or flags.tensor_model_parallel_size,
        flags.rl_inference_pipeline_model_parallel_size or flags.pipeline_model_parallel_size,
        1,
        flags.rl_inference_expert_model_parallel_size or flags.expert_model_parallel_size,
        flags.rl_inference_expert_tensor_model_parallel_size or flags.expert_tensor_parallel_size,
    )


def fewest_ranks(flags: Flags) -> int:
    """That train. They generate too, unless others do."""
    training = _smallest_grid(
        flags,
        flags.tensor_model_parallel_size,
        flags.pipeline_model_parallel_size,
        flags.context_parallel_size,
        flags.expert_model_parallel_size,
        flags.expert_tensor_parallel_size,
    )
    return math.lcm(training, ranks_of_an_engine(flags) if layout.shares_ranks(flags) else 1)
