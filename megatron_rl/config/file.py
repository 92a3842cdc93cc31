"""Config files: `--config run.yaml` becomes words of the command line, and a run's words become its config.yaml."""

import argparse
import contextlib
import dataclasses
import difflib
import itertools
import json
import math
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import yaml

from megatron_rl.errors import UserError, located
from megatron_rl.storage.files import write_atomically

CONFIG_FILE = "config.yaml"
_HEADER = "# `megatron-rl train --config` continues this run. With another --rl-output-dir, it repeats it.\n"
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NOT_IN_A_FILE = ("--config", "--help", "--help-all", "--yaml-cfg")
_NAMES_A_PATH = re.compile(
    r".*-(dir|path|file|filename|cfg|checkpoint)|--(save|load|langrl-env-config|rl-replay-rollouts|tokenizer-metadata)"
)
_NAMES_A_SECRET = re.compile(r".*-(api-key|secret|password|(access|api|auth|hf|hub)-token)")
_FILE_AND_NAME = re.compile(r"(.+\.py)(:\w+)")
_INTERPOLATION = re.compile(r"\$\{[\w.:,]+\}")
_WRITTEN_FOLDERS = """
    --save --load --tensorboard-dir --wandb-save-dir --rl-rollout-bank-dir --rl-profile-dir --rl-vllm-weights-dir"""
# For messages only. The closest spelling would mislead: for temperature, it is rl_eval_temperature.
_TRL_NAMES = {
    "model": "hf_model",
    "model_name_or_path": "hf_model",
    "train_dataset": "dataset",
    "reward_funcs": "rewards",
    "output_dir": "rl_output_dir",
    "learning_rate": "lr",
    "lr_scheduler_type": "lr_decay_style",
    "warmup_steps": "lr_warmup_iters",
    "max_grad_norm": "clip_grad",
    "num_train_epochs": "rl_epochs",
    "per_device_train_batch_size": "global_batch_size",
    "gradient_accumulation_steps": "global_batch_size",
    "num_generations": "grpo_group_size",
    "num_iterations": "grpo_iterations",
    "max_completion_length": "rl_max_new_tokens",
    "temperature": "rl_default_temperature",
    "top_k": "rl_default_top_k",
    "top_p": "rl_default_top_p",
    "beta": "grpo_kl_beta",
    "epsilon": "grpo_clamp_eps_lower",
    "epsilon_high": "grpo_clamp_eps_upper",
    "loss_type": "rl_loss_aggregation",
    "scale_rewards": "rl_batch_scaling",
    "multi_objective_aggregation": "rl_advantage_per_reward",
    "vllm_importance_sampling_mode": "rl_correction",
    "off_policy_mask_threshold": "rl_off_policy_mask",
    "peft_config": "rl_lora_rank",
    "save_steps": "save_interval",
    "eval_steps": "eval_interval",
}

type Value = bool | int | float | str | list[int | float | str]


@dataclass(frozen=True)
class _Entry:
    file: Path
    key: str
    value: object

    @property
    def flag(self) -> str:
        return flag_of(self.key)


@dataclass(frozen=True)
class CommandLine:
    """The words that were typed, and the keys of the files that they name with `--config`. A later file wins."""

    typed: Sequence[str]
    """Without `--config` and its file."""
    entries: Sequence[_Entry] = ()

    @classmethod
    def read(cls, words: Sequence[str]) -> Self:
        typed, entries, remaining = [], [], iter(words)
        for word in remaining:
            flag, has_value, name = word.partition("=")
            if flag != "--config":
                typed.append(word)
                continue
            name = name if has_value else next(remaining, "")
            if not name or name.startswith("--"):
                raise UserError("--config needs a file, as in --config run.yaml")
            entries += _read_entries(Path(name).expanduser())
        return cls(typed, entries)

    @classmethod
    def read_if_sound(cls, words: Sequence[str]) -> Self:
        """For a look before errors can be reported. `read` raises them later."""
        try:
            return cls.read(words)
        except UserError:
            return cls(words)

    def value(self, flag: str) -> str | None:
        """Of a flag with one value, before there is a parser."""
        if typed := _values_after(flag, self.typed):
            return typed[-1]
        for entry in reversed(self.entries):
            if entry.flag == flag:
                return _placed(flag, entry.value, entry.file.parent) if isinstance(entry.value, str) else None
        return None

    def is_on(self, switch: str) -> bool:
        """Whether a switch is on, before there is a parser."""
        typed = [word == switch for word in self.typed if word in (switch, _negated(switch))]
        stored = [_BOOLEANS.get(str(entry.value).lower(), False) for entry in self.entries if entry.flag == switch]
        return [False, *stored, *typed][-1]

    def words(self, parser: argparse.ArgumentParser) -> list[str]:
        """The typed words, and then the files' for each argument that those leave alone."""
        options = parser._option_string_actions
        for flag in (word.partition("=")[0] for word in self.typed):
            if flag.startswith("--") and flag not in options and (hint := hint_for_trl(flag[2:])):
                raise UserError(f"unknown flag {flag}; {hint}")
        latest: dict[str, tuple[_Entry, list[str]]] = {}
        for entry in self._with_folders_moved():
            with located(f"{entry.file}: {entry.key}"):
                action = _action(entry, options)
                if action.dest in latest and (earlier := latest[action.dest][0]).file == entry.file:
                    raise UserError(f"{earlier.key} sets the same; keep one of them")
                latest[action.dest] = entry, _checked_words(entry, action)
        typed = {options[flag].dest for word in self.typed if (flag := word.partition("=")[0]) in options}
        return [*self.typed, *(word for name, (_, words) in latest.items() if name not in typed for word in words)]

    def with_sources(self, message: str) -> str:
        """The message, and the file and key of each setting that it names and that came from a file."""
        named = {_stem(name) for name in re.findall(r"(?<![\w/.-])(--[\w-]+|[a-z0-9]+(?:[_-][a-z0-9]+)+)", message)}
        named -= {_stem(word.partition("=")[0]) for word in self.typed if word.startswith("--")}
        keys: dict[Path, list[str]] = {}
        for stem, entry in {_stem(entry.key): entry for entry in self.entries}.items():
            if f"{entry.file}: {entry.key}: " in message:  # it says so already
                return message
            if stem in named and entry.value is not None:
                keys.setdefault(entry.file, []).append(entry.key)
        return message + "".join(f" ({file} sets {', '.join(own)})" for file, own in keys.items())

    def _with_folders_moved(self) -> Iterator[_Entry]:
        """Folders inside a file's output folder follow when that is overridden, or a repeat would write into it."""
        final = self.value("--rl-output-dir")
        for entry in self.entries:
            own = CommandLine([], [each for each in self.entries if each.file == entry.file])
            if entry.flag in _WRITTEN_FOLDERS.split() and (path := own.value(entry.flag)) and final:
                first = own.value("--rl-output-dir")
                if first and Path(os.path.abspath(path)).is_relative_to(os.path.abspath(first)):
                    entry = dataclasses.replace(entry, value=os.path.abspath(Path(final, os.path.relpath(path, first))))
            yield entry


def flag_of(key: str) -> str:
    return f"--{key.replace('_', '-')}"


def hint_for_trl(key: str) -> str | None:
    """The end of a message about an unknown key, if it is one of TRL's."""
    ours = _TRL_NAMES.get(key.replace("-", "_"))
    return ours and f"that is TRL's name, and the nearest here is {ours} (see docs/porting.md)"


def flag_words(flag: str, value: object) -> list[str]:
    """A Python value as it would be typed. None leaves the flag out."""
    if value is None:
        return []
    if isinstance(value, bool):
        return [flag if value else _negated(flag)]
    if isinstance(value, list | tuple):
        return [flag, *map(str, value)]
    return [f"{flag}={json.dumps(value) if isinstance(value, dict) else value}"]


def add_opposites(parser: argparse.ArgumentParser) -> None:
    """Give each of Megatron's one-way switches its opposite, by which a file says false and a flag overrides a file."""
    options = parser._option_string_actions
    for flag, action in list(options.items()):
        if action.nargs == 0 and isinstance(action.const, bool) and _negated(flag) not in options:
            kind = "store_false" if action.const else "store_true"
            parser.add_argument(_negated(flag), action=kind, dest=action.dest, default=action.default)


def with_file_placed(value: str, folder: Path) -> str:
    """`file.py:Name`, with the file's path starting from `folder`. Any other text is returned as it is."""
    found = _FILE_AND_NAME.fullmatch(value)
    if not found:
        return value
    path = folder / os.path.expanduser(found[1])
    is_prose = " " in value and not os.path.exists(path)  # such as a prompt that ends in "see utils.py:42"
    return value if is_prose else f"{path}{found[2]}"


def repeatable(words: Sequence[str], parser: argparse.ArgumentParser) -> dict[str, Value]:
    """Words that the parser has accepted, as a config file's keys that mean the same in any working folder."""
    options = parser._option_string_actions
    texts: dict[str, tuple[str, list[str]]] = {}
    for word in words:
        flag, has_value, value = word.partition("=")
        if flag in options:
            values = [value] if has_value else []
            texts[options[flag].dest] = flag, values
        else:
            values.append(word)
    settings: dict[str, Value] = {}
    for flag, values in texts.values():
        action, key = options[flag], flag.removeprefix("--").replace("-", "_")
        if action.nargs == 0:
            is_off = flag.startswith("--no-") and not action.dest.startswith("no_")
            settings[key.removeprefix("no_") if is_off else key] = not is_off
        elif not _NAMES_A_SECRET.fullmatch(flag):
            items = [_as_number(_placed(flag, text, Path.cwd(), action), action) for text in values]
            settings[key] = items[0] if action.nargs is None else items
    return settings


def write_config(output_dir: Path, settings: Mapping[str, object]) -> None:
    """A config.yaml that says something else is kept, as config.1.yaml, config.2.yaml and so on."""
    settings, path = {**settings, "rl_output_dir": os.path.abspath(output_dir)}, output_dir / CONFIG_FILE
    if path.exists():
        with contextlib.suppress(yaml.YAMLError, ValueError):
            if yaml.safe_load(path.read_bytes()) == settings:
                return
        names = (path.with_suffix(f".{number}.yaml") for number in itertools.count(1))
        shutil.copy(path, next(name for name in names if not name.exists()))
    write_atomically(path, [_HEADER, yaml.safe_dump(settings, sort_keys=False, allow_unicode=True, width=math.inf)])


def is_same_path(name: str, old: object, new: object) -> bool:
    """Whether an argument's two values can be one path, as it is written from two working folders."""
    if not (isinstance(old, str) and isinstance(new, str)):
        return False
    if not (_NAMES_A_PATH.fullmatch(flag_of(name)) or _FILE_AND_NAME.fullmatch(new)):
        return False
    first, second = (os.path.normpath(os.path.join("/", each)) for each in (old, new))  # without any leading ..
    return (not os.path.isabs(old) and second.endswith(first)) or (not os.path.isabs(new) and first.endswith(second))


def _read_entries(path: Path) -> list[_Entry]:
    from megatron_rl.envs.yaml_file import read_yaml  # its package is slow to import, and --help has no use for it

    if path.is_fifo():
        raise UserError(f"{path} is a pipe, and each rank reads the config anew; give --config a file")
    content = read_yaml(path, "config", "--config", as_text=True)
    if isinstance(content, list):
        raise UserError(f"{path} holds a list; write one 'flag: value' a line, or pass it as --langrl-env-config")
    if not isinstance(content, dict):
        raise UserError(f"{path} holds no settings; write one a line, as in 'train_iters: 10'")
    return [_Entry(path, str(key), value) for key, value in content.items()]


def _action(entry: _Entry, options: Mapping[str, argparse.Action]) -> argparse.Action:
    from megatron_rl.envs import SFTAgent  # slow to import, as above

    if entry.flag in _NOT_IN_A_FILE:
        raise UserError("it has no place in a config file; remove it")
    if entry.flag in options:
        return options[entry.flag]
    if entry.key.replace("-", "_") in ("agent_type", "agent_args", *SFTAgent.keys()):
        raise UserError("it is a key of the environment file; move it there, and name that in langrl_env_config")
    if hint := hint_for_trl(entry.key):
        raise UserError(f"unknown key; {hint}")
    if isinstance(entry.value, dict) or "." in entry.key:
        raise UserError("a config file has no sections; write one flag a line (docs/porting.md translates verl's)")
    close = difflib.get_close_matches(flag_of(entry.key.lower().lstrip("-")), options, n=1)
    hint = f"did you mean {close[0].removeprefix('--').replace('-', '_')}?" if close else "see --help"
    raise UserError(f"unknown key; {hint}")


def _checked_words(entry: _Entry, action: argparse.Action) -> list[str]:
    value = entry.value
    if value is None:
        return []
    if action.nargs == 0:
        if str(value).lower() not in _BOOLEANS:
            raise UserError("it must be true or false")
        return flag_words(entry.flag, _BOOLEANS[str(value).lower()])
    items = value if isinstance(value, list) and action.nargs is not None else [value]
    if not all(isinstance(item, str | int | float) for item in items):
        raise UserError("it takes one value, not a list or a mapping" if action.nargs is None else "it takes a list")
    if isinstance(action.nargs, int) and len(items) != action.nargs:
        raise UserError(f"it takes a list of {action.nargs}")
    if action.nargs == "+" and not items:
        raise UserError("the list is empty; add to it, or write null")
    if found := _INTERPOLATION.search(str(value)):
        raise UserError(f"nothing fills in {found[0]}; write the value out, or give it on the command line")
    texts = [_placed(entry.flag, str(item), entry.file.parent, action) for item in items]
    for text in texts:
        _check_text(text, action)
    return flag_words(entry.flag, texts[0] if len(texts) == 1 else texts)


def _check_text(text: str, action: argparse.Action) -> None:
    try:
        value = action.type(text) if callable(action.type) else text
    except (argparse.ArgumentTypeError, TypeError, ValueError, KeyError) as error:
        cause = {"int": "it must be a whole number", "float": "it must be a number"}.get(
            getattr(action.type, "__name__", ""), f"the value is not valid ({error})"
        )
        raise UserError(cause) from None
    if action.choices is not None and value not in action.choices:
        raise UserError(f"it must be one of {', '.join(map(str, action.choices))}")


def _placed(flag: str, text: str, folder: Path, action: argparse.Action | None = None) -> str:
    """The value, with any relative path in it starting from `folder`."""
    if not text or (action is not None and (action.choices or action.type in (int, float))):
        return text
    path = folder / os.path.expanduser(text)
    if _NAMES_A_PATH.fullmatch(flag) or (action is not None and action.type is Path):
        return str(path)
    if flag.endswith("-model") and (os.path.exists(path) or text.startswith((".", "~"))):  # or it is a name on the Hub
        return str(path.absolute())
    return with_file_placed(text, folder)


def _as_number(text: str, action: argparse.Action) -> int | float | str:
    with contextlib.suppress(ValueError):
        if action.type is float and math.isfinite(float(text)):
            return float(text)
        if action.type not in (None, str) and text == str(int(text)):
            return int(text)
    return text


def _values_after(flag: str, words: Sequence[str]) -> list[str]:
    found = []
    for word, following in itertools.zip_longest(words, words[1:], fillvalue=""):
        if word.startswith(f"{flag}="):
            found.append(word.partition("=")[2])
        elif word == flag and not following.startswith("--"):
            found.append(following)
    return found


def _negated(switch: str) -> str:
    return switch.replace("--no-", "--", 1) if switch.startswith("--no-") else switch.replace("--", "--no-", 1)


def _stem(name: str) -> str:
    """The same for a key, its flag and that flag's opposite."""
    return name.replace("_", "-").removeprefix("--").removeprefix("no-")
