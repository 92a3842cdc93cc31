"""From `--rl-algorithm` and the flags that its class declares to an algorithm. Nothing here imports torch."""

import argparse
import dataclasses
import functools
import operator
import re
import types
import typing
from collections.abc import Callable, Sequence
from pathlib import Path

from megatron_rl.algorithms import BUILT_IN, GRPO, OREAL, PRIME, Algorithm, AuxiliaryModel
from megatron_rl.algorithms.flags import Flag, FlagValues, RunPlan, declared_flags
from megatron_rl.config.file import CommandLine
from megatron_rl.config.flags import Flags
from megatron_rl.errors import UserError, describe, located, suggestion
from megatron_rl.loading import is_import_path, load_object

if typing.TYPE_CHECKING:
    from megatron_rl.rollouts.data_cursor import Schedule

PRESETS = {name: kind for kind in BUILT_IN for name in kind.presets}
DEFAULT = next(iter(PRESETS))
_GENERAL = "Variants of the advantage and the loss"
# The reruns and the two caches belong to the process, and would mix the models up. The last would part their steps.
_FOR_ONE_MODEL = "rerun_mode ckpt_assume_constant_structure ckpt_pg_tensors_cache_path override_ckpt_iteration"
# A user's field with the name of one of theirs is filled by its flag. Later classes must not capture a `gamma`.
_LEND_THEIR_FLAGS = (GRPO, OREAL, PRIME)
_TEACHER = Flag(
    "--rl-{model} M",
    "given like the reference; it teaches the environments that name no teacher of their own",
    model="teacher_model",
)


class Declared:
    """What an algorithm's class says before any flag is read."""

    def __init__(self, kind: type[Algorithm]) -> None:
        self.kind, self.plain = kind, kind()
        self.fields = declared_flags(self.plain, _LEND_THEIR_FLAGS)
        """The flags by the path of the field that each fills."""
        text = "its starting weights, given like the reference's (default: the starting policy)"
        self.weights = [Flag("--rl-{model} M", text, model=name) for name in self.plain.auxiliary_models]
        """The flags that name the auxiliary models' starting weights, and the teacher's."""
        if kind.learns_from == "teacher":
            self.weights.append(_TEACHER)
        self.flags = [*self.weights, *self.fields.values()]
        self.field_defaults: dict[str, object] = {
            flag.argument: operator.attrgetter(path)(self.plain) for path, flag in self.fields.items()
        }

    @property
    def own_flags(self) -> list[Flag]:
        """Those that no built-in algorithm has."""
        return [flag for flag in self.flags if flag not in BUILT_IN_FLAGS]

    @property
    def defaults(self) -> dict[str, object]:
        """The method's that it extends, then its own flags', then the fields that it sets, then `flag_defaults`."""
        kind = self.kind
        own = {flag.argument: self.field_defaults.get(flag.argument) for flag in self.own_flags}
        users = {name for base in kind.__mro__ if not base.__module__.startswith("megatron_rl.") for name in vars(base)}
        attributes = {flag.argument: getattr(kind, path) for path, flag in self.fields.items() if path in users}
        return {**next(iter(kind.presets.values()), {}), **own, **attributes, **kind.flag_defaults}


_declared: Callable[..., Declared] = functools.cache(Declared)
BUILT_IN_FLAGS = list(dict.fromkeys(flag for kind in BUILT_IN for flag in _declared(kind).flags))


def named_in(words: Sequence[str]) -> str:
    """The value of `--rl-algorithm`, which says what other flags the parser needs."""
    return CommandLine.read_if_sound(words).value("--rl-algorithm") or DEFAULT


def load(name: str) -> Declared:
    if name in PRESETS:
        return _declared(PRESETS[name])
    if not is_import_path(name):
        raise UserError(f"unknown --rl-algorithm {name!r}; {suggestion(name, PRESETS)} (or write file.py:Class)")
    with located("--rl-algorithm"):
        kind = load_object(name, Path.cwd())
    if not (isinstance(kind, type) and issubclass(kind, Algorithm)):
        raise UserError(
            f"--rl-algorithm {name} is no algorithm; subclass Algorithm or GRPO, from megatron_rl.algorithms"
        )
    for method in ("advantages", "loss"):
        if getattr(kind, method) is getattr(Algorithm, method):
            raise UserError(f"--rl-algorithm {name} has no {method} method; define it")
    if any(isinstance(value, dataclasses.Field) for base in kind.__mro__ for value in vars(base).values()):
        raise UserError(f"--rl-algorithm {name} declares fields; put @dataclass(frozen=True, kw_only=True) above it")
    try:
        declared = Declared(kind)
    except Exception as error:
        raise UserError(f"--rl-algorithm {name} {describe(error)}; give every field a default") from error
    shadowed = ({field.name for field in dataclasses.fields(kind)} & vars(kind).keys()) - declared.fields.keys()
    if shadowed and "__dataclass_fields__" not in vars(kind):
        raise UserError(f"--rl-algorithm {name} sets {shadowed.pop()}, which flags fill; put those in flag_defaults")
    for model in declared.plain.auxiliary_models:
        if not re.fullmatch(r"[a-z][a-z0-9_]*_model", model) or model == "starting_model":
            raise UserError(f"--rl-algorithm {name} has an auxiliary model {model!r}; name it like value_model")
    return declared


def options(name: str) -> dict[str, dict[str, dict[str, typing.Any]]]:
    """By section of the help and by flag, argparse's keywords: for all built-in algorithms, and for this one."""
    sections: dict[str, dict[str, dict[str, typing.Any]]] = {_GENERAL: {}}
    seen = set[Flag]()
    for declared in [*map(_declared, BUILT_IN), load(name)]:
        kind, defaults = declared.kind, declared.field_defaults | declared.defaults
        title = _GENERAL if kind is PRESETS[DEFAULT] else kind.__name__
        for flag in declared.flags:
            is_shared = flag.names_weights and any(flag.name == other.name and other.names_weights for other in seen)
            if flag in seen or flag.help is None or is_shared:
                continue
            if any(flag.name == other.name for other in seen):
                raise clash(name, flag.name)
            seen.add(flag)
            depends_on_the_algorithm = flag.model and flag in BUILT_IN_FLAGS
            default = None if depends_on_the_algorithm else defaults.get(flag.argument)
            text = flag.help if default is None else f"{flag.help} (default: {shown(default)})"
            section = sections.setdefault(f"The {role(flag.model)}" if flag.model else title, {})
            section[flag.name] = {**_parsing(flag), "help": text}
    return sections


def weights_arguments(flags: Flags) -> list[str]:
    """Those that name the starting weights of this algorithm's auxiliary models."""
    return [flag.argument for flag in load(flags.rl_algorithm).weights]


def own_arguments(flags: Flags) -> set[str]:
    """Those that a user's algorithm adds."""
    return {flag.argument for flag in load(flags.rl_algorithm).own_flags}


def clash(name: str, flag: str) -> UserError:
    return UserError(f"--rl-algorithm {name} declares {flag}, which is a flag already; give it another name")


def role(model: str) -> str:
    """An auxiliary model as messages and a run's identity name it."""
    return model.replace("_", " ")


def shown(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, list | tuple):
        return " ".join(map(shown, value))
    return f"{value:g}".replace("e-0", "e-") if isinstance(value, float) else str(value)


def _parsing(flag: Flag) -> dict[str, object]:
    kind = flag.annotation.__value__ if isinstance(flag.annotation, typing.TypeAliasType) else flag.annotation
    if typing.get_origin(kind) in (types.UnionType, typing.Union):
        kind = next(each for each in typing.get_args(kind) if each is not types.NoneType)
    origin, members, metavar = typing.get_origin(kind), typing.get_args(kind), flag.usage.partition(" ")[2] or "X"
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if kind in (int, float, str):
        return {"type": kind, "metavar": metavar}
    if origin is typing.Literal and all(isinstance(each, str) for each in members):
        return {"choices": members}
    if origin is tuple and members[0] in (int, float, str):
        return {"type": members[0], "metavar": metavar, "nargs": "+" if ... in members else len(members)}
    raise UserError(f"{flag.name} fills a {kind}; use bool, int, float, str, a Literal of strings or a tuple")


def adopt_preset(flags: Flags) -> tuple[Flags, Declared]:
    """Refuse other algorithms' flags and values out of range, and give the rest this algorithm's defaults."""
    name, declared = flags.rl_algorithm, load(flags.rl_algorithm)
    defaults = PRESETS[name].presets[name] if name in PRESETS else declared.defaults
    arguments = {flag.argument for flag in declared.flags}
    for flag in BUILT_IN_FLAGS:
        if flag.argument in flags.given and flag.argument not in arguments:
            if flag.help is not None or (flags.changed(flag.argument) and flags[flag.argument]):
                raise UserError(
                    f"{flags.given[flag.argument]} does not go with --rl-algorithm {name}; remove one of them"
                )
            flags.no_effect([flag.argument], f"with --rl-algorithm {name}")  # launch scripts spell out Megatron's own
    for flag in declared.flags:
        if flag.valid and flag.argument in flags.given:
            value = flags[flag.argument]
            if not all(map(flag.valid.holds, value if isinstance(value, list) else [value])):
                raise UserError(f"{flags.given[flag.argument]} is {value}; it must be {flag.valid.description}")
    flags = _with_defaults(flags, defaults)
    if "grpo_kl_beta" not in arguments:
        flags = flags.with_values(grpo_kl_beta=0.0)
    return _with_defaults(flags, _filled(declared, flags).dependent_defaults()), declared


def build_algorithm(declared: Declared, flags: Flags, schedule: "Schedule") -> Algorithm:
    algorithm = _filled(declared, flags)
    algorithm.check_settings(
        RunPlan(
            algorithm_name=flags.rl_algorithm,
            group_size=schedule.group_size,
            steps=schedule.iterations,
            steps_per_rollout_batch=schedule.steps_per_rollout_batch,
            trains=not flags.skip_train,
            evaluates=bool(flags.langrl_env_config and flags.eval_iters),
            given=flags.given,
            warn=flags.warn,
            no_effect=flags.no_effect,
        )
    )
    models = algorithm.auxiliary_models
    if models.keys() != declared.plain.auxiliary_models.keys():
        raise UserError(
            f"--rl-algorithm {flags.rl_algorithm} must name the same auxiliary models under all flags; "
            "give None for one that it does not use"
        )
    for weights in declared.weights:
        if weights.model in models:
            _check_model(flags, declared, weights, models[weights.model])
    has_kl = algorithm.needs_reference or algorithm.penalises_rewards
    if not (has_kl or any(spec and spec.needs_reference for spec in models.values())):
        flags.no_effect(["rl_reference_model"], "with --grpo-kl-beta 0")
    return algorithm


def _with_defaults(flags: Flags, defaults: FlagValues) -> Flags:
    if unknown := min(defaults.keys() - flags.values.keys(), default=None):
        hint = suggestion(unknown, [flag.argument for flag in BUILT_IN_FLAGS])
        raise UserError(f"{flags.rl_algorithm} has a default for the unknown argument {unknown!r}; {hint}")
    return flags.with_defaults(**defaults)


def _filled(declared: Declared, flags: Flags) -> Algorithm:
    """A flag whose value is None leaves its field's default."""
    length = flags.inference_max_seq_length
    values = {"max_new_tokens": flags.rl_max_new_tokens or length, "max_length": length}
    for path, flag in declared.fields.items():
        if (value := flags[flag.argument]) is not None:
            name, _, inner = path.partition(".")
            value = tuple(value) if isinstance(value, list) else value
            if inner:
                value = dataclasses.replace(values.get(name, getattr(declared.plain, name)), **{inner: value})
            values[name] = value
    return declared.kind(**values)


def _check_model(flags: Flags, declared: Declared, weights: Flag, spec: AuxiliaryModel | None) -> None:
    name = role(weights.model)
    optimizer = [flag.argument for flag in declared.fields.values() if flag.model == weights.model]
    if spec is None:
        if given := [flags.given[argument] for argument in (weights.argument, *optimizer) if argument in flags.given]:
            raise UserError(f"{given[0]} needs a {name}, and this algorithm has none; remove it")
    elif spec.optimisation is None:
        flags.no_effect(optimizer, f"as the {name} is frozen")
        if flags[weights.argument] is None:
            flags.warn(f"the {name} is the starting policy and never learns; pass {weights.name}")
    elif (spec.optimisation.min_lr or 0) > spec.optimisation.lr:
        raise UserError(f"{weights.name}-min-lr may not exceed {weights.name}-lr; lower it")
    elif shared := flags.first_changed(_FOR_ONE_MODEL.split()):
        raise UserError(f"{flags.given[shared]} does not go with a second trained model; remove it")
