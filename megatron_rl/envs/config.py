"""The environment file: Megatron-LM's list of `{agent_type, agent_args, weight, evaluation_only}`."""

import math
from pathlib import Path
from typing import Any

import yaml

from megatron_rl.envs.agent import Agent, Tokenizer
from megatron_rl.envs.dataset import DatasetAgent, PromptFormat
from megatron_rl.envs.mix import Entry
from megatron_rl.errors import UserError, suggestion
from megatron_rl.rewards.loading import load_function
from megatron_rl.rewards.scoring import Reward

_ENTRY_KEYS = {"agent_type": str, "agent_args": dict, "weight": object, "evaluation_only": bool}
_DATASET_KEYS = {
    "env_id": str,
    "dataset": str,
    "eval_dataset": str,
    "rewards": list,
    "reward_weights": list,
    "prompt_column": str,
    "raw_prompts": bool,
}
_KINDS = {str: "text", dict: "a mapping", list: "a list", bool: "true or false"}


def load_environments(path: Path, tokenizer: Tokenizer, max_length: int) -> list[Entry]:
    """Read the file and everything it names. `max_length` bounds prompt and response together."""
    entries: list[Entry] = []
    for number, item in enumerate(_read_list(path), 1):
        try:
            entry = _entry(item, path.parent, tokenizer, max_length)
            if any(entry.agent.env_id == earlier.agent.env_id for earlier in entries):
                raise UserError(f"env_id {entry.agent.env_id} is used twice; give each entry its own")
        except UserError as error:
            raise UserError(f"{path} entry {number}: {error}") from error
        entries.append(entry)
    return entries


class _UniqueKeyLoader(yaml.SafeLoader):
    """YAML forbids a repeated key, but PyYAML would keep the last value without a word."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return node


def _read_list(path: Path) -> list[Any]:
    try:
        items = yaml.load(path.read_bytes(), _UniqueKeyLoader)
    except OSError as error:
        raise UserError(
            f"cannot read the environment file {path}: {error.strerror}; check --langrl-env-config"
        ) from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{path} line {line} is not valid YAML ({error.problem}); correct it") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid YAML ({error}); save it as plain UTF-8 YAML") from None
    if not isinstance(items, list) or not items:
        raise UserError(f"{path} must hold a list of environments; start each with '- agent_type: DatasetAgent'")
    return items


def _entry(item: Any, folder: Path, tokenizer: Tokenizer, max_length: int) -> Entry:
    item = _checked(item, _ENTRY_KEYS, required=("agent_type", "agent_args"))
    if item["agent_type"] != "DatasetAgent":
        raise UserError(f"unknown agent_type {item['agent_type']!r}; use DatasetAgent")
    trains = not item.get("evaluation_only", False)
    weight = _number(item.get("weight", 1.0), "weight")
    if trains and weight <= 0:
        raise UserError(f"weight is {weight:g}; make it positive, or set evaluation_only: true")
    agent = _dataset_agent(item["agent_args"], trains, folder, tokenizer, max_length)
    return Entry(agent, weight if trains else 0.0)


def _dataset_agent(args: Any, trains: bool, folder: Path, tokenizer: Tokenizer, max_length: int) -> Agent:
    args = _checked(args, _DATASET_KEYS, required=("dataset", "rewards") if trains else ("rewards",))
    dataset, held_out = (
        folder / Path(args[key]).expanduser() if key in args else None for key in ("dataset", "eval_dataset")
    )
    if not trains:
        dataset, held_out = None, held_out or dataset
    first = dataset or held_out
    if first is None:
        raise UserError("an evaluation_only entry has nothing to evaluate; add eval_dataset")
    form = PromptFormat(tokenizer, max_length, args.get("prompt_column", "prompt"), args.get("raw_prompts", False))
    return DatasetAgent(args.get("env_id", first.stem), dataset, held_out, _rewards(args, folder), form)


def _rewards(args: dict[str, Any], folder: Path) -> list[Reward]:
    names = args["rewards"]
    if not names or not all(isinstance(name, str) for name in names):
        raise UserError("rewards must list one or more functions, such as [rewards.py:correct]")
    weights = args.get("reward_weights", [1.0] * len(names))
    if len(weights) != len(names):
        raise UserError(f"{len(weights)} reward_weights for {len(names)} rewards; give one for each")
    labels = [name.rpartition(":")[2] for name in names]
    if len(set(labels)) < len(labels):
        raise UserError("two rewards have the same function name, which names their metric; rename one")
    return [
        Reward(label, load_function(name, folder), _number(weight, "a reward weight"))
        for label, name, weight in zip(labels, names, weights, strict=True)
    ]


def _checked(mapping: Any, kinds: dict[str, type], required: tuple[str, ...]) -> dict[str, Any]:
    """The mapping without its empty values, once its keys and their types are known to be right."""
    if not isinstance(mapping, dict):
        raise UserError(f"found a {type(mapping).__name__}; write a mapping with {' and '.join(required)}")
    for key, value in mapping.items():
        if key not in kinds:
            raise UserError(f"unknown key {key!r}; {suggestion(key, kinds)}")
        if value is not None and not isinstance(value, kinds[key]):
            raise UserError(f"{key} is a {type(value).__name__}; it must be {_KINDS[kinds[key]]}")
    for key in required:
        if mapping.get(key) is None:
            raise UserError(f"{key} is missing; add it")
    return {key: value for key, value in mapping.items() if value is not None}


def _number(value: Any, what: str) -> float:
    try:
        number = float(value)  # YAML 1.1 reads 1e-3 as text
    except (TypeError, ValueError):
        number = math.nan
    if isinstance(value, bool) or not math.isfinite(number):
        raise UserError(f"{what} must be a number, such as 1.0")
    return number
