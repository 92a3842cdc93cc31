"""The environment file: Megatron-LM's list of `{agent_type, agent_args, weight, evaluation_only}`."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from megatron_rl.envs.agent import Agent, Context
from megatron_rl.envs.command import CommandAgent
from megatron_rl.envs.dataset import DatasetAgent
from megatron_rl.envs.ecosystems.nemo_gym import NemoGymAgent
from megatron_rl.envs.ecosystems.openenv import OpenEnvAgent
from megatron_rl.envs.ecosystems.remote import RemoteAgent
from megatron_rl.envs.ecosystems.verifiers import VerifiersAgent
from megatron_rl.envs.mix import Entry
from megatron_rl.envs.presets import PRESETS
from megatron_rl.envs.reasoning_gym import ReasoningGymAgent
from megatron_rl.envs.supervised import SFTAgent
from megatron_rl.envs.yaml_file import read_yaml
from megatron_rl.errors import UserError, describe, located, suggestion
from megatron_rl.keys import checked
from megatron_rl.loading import is_import_path, load_object

_ENTRY_KEYS = {
    "agent_type": str,
    "agent_args": dict,
    "weight": float,
    "evaluation_only": bool,
    "teacher": str | list[str],
}
_AGENTS: dict[str, type[Agent]] = {
    **{kind.__name__: kind for kind in (DatasetAgent, SFTAgent, CommandAgent, ReasoningGymAgent)},
    **{kind.__name__: kind for kind in (NemoGymAgent, OpenEnvAgent, RemoteAgent, VerifiersAgent)},
    **PRESETS,
}
_MEGATRON_MODULES = ("examples.rl.", "megatron.rl.", "nemogym2mrl.")

type Signal = Literal["rewards", "teacher", "demonstrations"]
"""What a run learns from. With a teacher, rewards are optional. With demonstrations, a dataset holds conversations."""


def read_environments(path: Path, signal: Signal = "rewards") -> list[Entry]:
    """The file's entries and their rewards. No dataset is opened."""
    items = read_yaml(path)
    if not isinstance(items, list) or not items:
        raise UserError(f"{path} must hold a list of environments; start each with '- agent_type: DatasetAgent'")
    entries: list[Entry] = []
    for number, item in enumerate(items, 1):
        with located(f"{path} entry {number}"):
            entry = _entry(item, path.parent, signal)
            if any(entry.agent.env_id == earlier.agent.env_id for earlier in entries):
                raise UserError(f"env_id {entry.agent.env_id} is used twice; give each entry its own")
        entries.append(entry)
    return entries


def load_environments(path: Path, context: Context, only_evaluates: bool = False) -> list[Entry]:
    """Read the file and check everything that it names."""
    return open_environments(path, read_environments(path), context, only_evaluates)


def open_environments(path: Path, entries: list[Entry], context: Context, only_evaluates: bool) -> list[Entry]:
    """Open the datasets of the file's entries."""
    for number, entry in enumerate(entries, 1):
        agent, trains = entry.agent, entry.weight > 0 and not only_evaluates
        with located(f"{path} entry {number}"), _users_code(type(agent)):
            agent.open(context, trains)
            if trains:
                agent.train_prompt(0, 0)
            elif not agent.eval_prompts(1) and entry.weight == 0:
                raise UserError("an evaluation_only entry has nothing to evaluate; define eval_prompts")
            elif entry.weight > 0 and isinstance(agent, DatasetAgent) and not agent.holds_out:
                context.warn(f"{agent.env_id} has no held-out rows, so it is evaluated on its training rows")
    return [Entry(entry.agent, 0.0, teacher=entry.teacher) for entry in entries] if only_evaluates else entries


def _entry(written: object, folder: Path, signal: Signal) -> Entry:
    item = checked(written, _ENTRY_KEYS, required=["agent_type"])
    kind = _agent_type(item["agent_type"], folder)
    trains, weight = not item.get("evaluation_only", False), item.get("weight", 1.0)
    if trains and weight <= 0:
        raise UserError(f"weight is {weight:g}; make it positive, or set evaluation_only: true")
    arguments, teacher = item.get("agent_args", {}), item.get("teacher", [])
    if signal == "demonstrations" and kind is DatasetAgent and (trains or not arguments.get("rewards")):
        kind = SFTAgent
    if signal == "demonstrations" and trains and not issubclass(kind, SFTAgent):
        raise UserError(f"{kind.__name__} has no conversations for SFT; use SFTAgent, or set evaluation_only: true")
    if teacher and (signal != "teacher" or issubclass(kind, SFTAgent)):
        raise UserError("a teacher serves only prompts under --rl-algorithm distill; pass that, or remove the teacher")
    with _users_code(kind):
        agent = kind(**checked(arguments, kind.keys()))
        agent.configure(folder)
    if not (signal == "teacher" or isinstance(agent, SFTAgent) or Agent.can_be_scored(agent)):
        raise UserError("rewards is missing; list one or more, such as [math] or [rewards.py:correct]")
    return Entry(
        agent, weight if trains else 0.0, arguments, (teacher,) if isinstance(teacher, str) else tuple(teacher)
    )


def _agent_type(name: str, folder: Path) -> type[Agent]:
    if name.startswith(_MEGATRON_MODULES) or not is_import_path(name):
        short = name.replace(":", ".").rpartition(".")[2]
        if short in _AGENTS:
            return _AGENTS[short]
        if not is_import_path(name):
            raise UserError(f"unknown agent_type {name!r}; {suggestion(name, _AGENTS)} (or write file.py:Class)")
    kind = load_object(name, folder)
    if not (isinstance(kind, type) and issubclass(kind, Agent)):
        raise UserError(f"{name} is no environment; subclass Agent or DatasetAgent, from megatron_rl.envs")
    if not inspect.iscoroutinefunction(kind.episode):
        raise UserError(f"the episode of {name} cannot await generate(); define it with async def")
    return kind


@contextmanager
def _users_code(kind: type[Agent]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError) or kind in _AGENTS.values():
            raise
        raise UserError(f"{kind.__name__} {describe(error)}; fix it") from error
