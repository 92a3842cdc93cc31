"""How a field of an algorithm declares the flag that fills it, and what an algorithm's checks know of the run."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

type FlagValues = Mapping[str, object]
"""By argument name, such as {"grpo_kl_beta": 0} for `--grpo-kl-beta 0`."""


class Range(NamedTuple):
    description: str
    """Completes "it must be …"."""
    holds: Callable[[float], bool]


POSITIVE = Range("positive", lambda value: 0 < value < math.inf)
NOT_NEGATIVE = Range("0 or more", lambda value: 0 <= value < math.inf)
FRACTION = Range("between 0 and 1", lambda value: 0 <= value <= 1)


@dataclass(frozen=True)
class Flag:
    usage: str
    """The flag, and optionally a name for its value: `--rl-dual-clip C`."""
    help: str | None
    """None for one of Megatron's own flags."""
    valid: Range | None = None
    annotation: object = str
    model: str = ""
    """The auxiliary model that it concerns, if any."""

    @property
    def name(self) -> str:
        return self.usage.split()[0].format(model=self.model.replace("_", "-"))

    @property
    def names_weights(self) -> bool:
        return self.argument == f"rl_{self.model}"

    @property
    def argument(self) -> str:
        return self.name.removeprefix("--").replace("-", "_")


def flag[T](usage: str, default: T, help: str | None, valid: Range | None = None) -> T:
    """A dataclass field that a flag fills. The field's annotation gives the flag's type or choices."""
    return dataclasses.field(default=default, metadata={"flag": Flag(usage, help, valid)})


def megatron_flag[T](name: str, default: T, valid: Range | None = None) -> T:
    """A field that one of Megatron's own flags fills. Unless a preset says otherwise, Megatron's default wins."""
    return flag(name, default, None, valid)


def declared_flags(settings: object, others: Sequence[type]) -> dict[str, Flag]:
    """By the path of the field that each fills, such as `kl_beta` or `filter.rounds`.

    A field that declares none has the flag of the field of that name in a parent class, or else in one of `others`.
    """
    found = {}
    for name, declared in _declarations(type(settings), others).items():
        if isinstance(declared, Flag):
            found[name] = declared
            continue
        for inner, each in _declarations(type(getattr(settings, name)), ()).items():
            if isinstance(each, Flag) and (declared or "{model}" not in each.usage):
                found[f"{name}.{inner}"] = dataclasses.replace(each, model=declared)
    return found


def _declarations(kind: type, others: Sequence[type]) -> dict[str, Flag | str]:
    """For each field of a dataclass: its flag, or else the model whose optimizer it describes, or else ""."""
    found: dict[str, Flag | str] = dict.fromkeys((field.name for field in _fields(kind)), "")
    for owner in reversed([owner for each in (kind, *others) for owner in each.__mro__]):
        for field in _fields(owner):
            if field.name not in found or field.name not in inspect.get_annotations(owner):
                continue
            if "flag" in field.metadata:
                annotation = _types(owner)[field.name]
                found[field.name] = dataclasses.replace(field.metadata["flag"], annotation=annotation)
            elif "model" in field.metadata:
                found[field.name] = field.metadata["model"]
    return found


@functools.cache
def _types(kind: type) -> dict[str, object]:
    """Evaluating annotations is slow, and every command asks for those of each field of each method."""
    return inspect.get_annotations(kind, eval_str=True)


def _fields(kind: type) -> tuple[dataclasses.Field[object], ...]:
    return dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()


@dataclass(frozen=True, kw_only=True)
class RunPlan:
    """What `Algorithm.check_settings` receives."""

    algorithm_name: str
    group_size: int
    steps: int
    steps_per_rollout_batch: int
    trains: bool
    evaluates: bool
    given: Mapping[str, str]
    """The arguments that the user gave, each with the words by which a message names it."""
    warn: Callable[[str], None]
    no_effect: Callable[[list[str], str], None]
    """(argument names, reason): warns of those among them that the user gave."""
