"""A run's flags as an immutable value, from which pure functions derive defaults and settings."""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from megatron_rl.errors import UserError


@dataclass
class Notices:
    """What the user is told before the run starts. It is a log: no setting depends on it."""

    warnings: list[str] = field(default_factory=list)
    memory: list[str] = field(default_factory=list)
    """What the defaults that depend on a GPU's memory came to."""
    skipped_defaults: list[str] = field(default_factory=list)
    """The defaults that could not apply, and why."""


@dataclass(frozen=True)
class Flags:
    """Read one as `flags.seq_length` or `flags["seq_length"]`. `megatron_args.py` turns them into Megatron's."""

    values: Mapping[str, object]
    """By argument name, as are the other mappings."""
    given: Mapping[str, str]
    """Those that the user gave, each with the words by which a message names it."""
    typed: Mapping[str, object]
    """Their values, before anything was derived."""
    defaults: Mapping[str, Any]
    sections: Mapping[str, str]
    """Each argument's group in Megatron's parser."""
    as_config: Mapping[str, object] = field(default_factory=dict)
    """What the user gave, as the keys of a config file that repeats it."""
    recorded: Mapping[str, object] = field(default_factory=dict)
    """Defaults that depend on the machine and change the results. A checkpoint keeps them as if they were typed."""
    notices: Notices = field(default_factory=Notices)

    def __getitem__(self, name: str) -> Any:
        return self.values[name]

    def __getattr__(self, name: str) -> Any:
        own = vars(self)
        if name not in own.get("values", ()):
            raise AttributeError(f"there is no argument {name}")
        own[name] = own["values"][name]  # where Python finds it next time: a plan reads each many times
        return own[name]

    def with_values(self, **values: object) -> Self:
        return dataclasses.replace(self, values={**self.values, **values})

    def with_defaults(self, **values: object) -> Self:
        """With these values for the arguments that the user did not give."""
        return self.with_values(**{name: value for name, value in values.items() if name not in self.given})

    def with_given(self, **values: object) -> Self:
        """As if the user had typed these too, and with no notices yet."""
        return dataclasses.replace(
            self.with_values(**values),
            given={**self.given, **{name: f"--{name.replace('_', '-')}" for name in values}},
            typed={**self.typed, **values},
            notices=Notices(),
        )

    def with_recorded(self, **values: object) -> Self:
        return dataclasses.replace(self.with_values(**values), recorded={**self.recorded, **values})

    def without(self, names: Iterable[str]) -> Self:
        """With these arguments back at their defaults."""
        return self.with_values(**{name: self.defaults[name] for name in names})

    def implying(self, name: str, cause: str) -> Self:
        """With `name` counted as given, since the user's flag for `cause` stands for it."""
        return dataclasses.replace(self, given={name: self.given[cause], **self.given})

    def changed(self, name: str) -> bool:
        return name in self.given and self[name] != self.defaults[name]

    def first_changed(self, names: Iterable[str]) -> str | None:
        return next(filter(self.changed, names), None)

    def refuse(self, names_by_reason: Mapping[str, str], where: str = "") -> None:
        """Refuse those that are not at their defaults. By value, since `--use-checkpoint-args` sets arguments too."""
        for reason, names in names_by_reason.items():
            for name in names.split():
                if self[name] != self.defaults[name]:
                    flag = self.given.get(name, f"the checkpoint's {name}")
                    raise UserError(f"{flag} is not supported{where}: {reason}; remove it")

    def require(self, name: str, lack: str | None) -> None:
        """Refuse a flag for what this machine lacks. A dry run may be on a login node, so there it warns."""
        if lack is not None:
            text = f"{self.given.get(name, name)} {lack}"
            if self.rl_dry_run is None:
                raise UserError(text)
            self.warn(f"a real run would stop here: {text}")

    def warn(self, line: str) -> None:
        self.notices.warnings.append(line)

    def no_effect(self, names: Iterable[str], reason: str) -> None:
        """Warn of those among `names` that the user gave."""
        if unused := [self.given[name] for name in names if name in self.given]:
            self.warn(f"{', '.join(unused)} {'has' if len(unused) == 1 else 'have'} no effect {reason}")

    def skip_default(self, instead: str, obstacle: str) -> None:
        self.notices.skipped_defaults.append(f"{instead}, because of {obstacle}")


def first_obstacle(obstacles: Mapping[str, object]) -> str | None:
    """The first name whose value is true."""
    return next(filter(obstacles.get, obstacles), None)
