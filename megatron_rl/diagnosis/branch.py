"""The command that branches a run from its last good checkpoint."""

import itertools
import os
import shlex
from dataclasses import dataclass
from pathlib import Path

import yaml

from megatron_rl.errors import Outage
from megatron_rl.jsonl import JsonObject
from megatron_rl.storage.checkpoints import RUN_FILE, CheckpointFolder
from megatron_rl.storage.files import read_json

_OWN_FOLDERS = {"save": "checkpoints", "tensorboard_dir": "tensorboard", "rl_profile_dir": "profiles"}


@dataclass(frozen=True)
class Branch:
    advice: str
    checkpoint: int | None = None
    command: str | None = None


def branch_before(folder: Path, good_until: int | None) -> Branch:
    """`good_until` is the last step whose weights are good; None if the failure was there from the start."""
    if good_until is None:
        return Branch("It was so from the run's first step, so there is no checkpoint to go back to.")
    folder, config = Path(os.path.abspath(folder)), read_config(folder)
    places = [_moved(folder, config, "save") or folder / "checkpoints", folder]
    saved = [(step, place) for place in places for step in CheckpointFolder(place).steps()]
    if config.get("load") and not config.get("finetune"):  # a branch shares its original's steps up to its own start
        place, start = Path(str(config["load"])), _first_step(places[0], config)
        saved += [(step, place) for step in CheckpointFolder(place).steps() if step <= start]
    if not (good := [(step, place) for step, place in saved if step <= good_until]):
        if good_until == 0:
            return Branch("Only the run's first weights are known to be good: start anew, with a remedy.")
        have = f"the earliest is of step {min(saved)[0]:,}" if saved else "it has none"
        return Branch(f"No checkpoint is from before it ({have}): start anew, with a shorter --save-interval.")
    step, place = max(good, key=lambda each: each[0])
    names = (f"{folder.name}-from-{step}{f'-{number}' if number > 1 else ''}" for number in itertools.count(1))
    new = next(path for name in names if not os.path.lexists(path := folder.parent / name))
    words = ["--rl-output-dir", _short(new), "--load", _short(place), "--ckpt-step", str(step)]
    if not config:
        advice = f"To branch from step {step:,}, repeat the run's command with a remedy and: {shlex.join(words)}"
        return Branch(advice, step)
    words = ["megatron-rl", "train", "--config", _short(folder / "config.yaml"), *words]
    words += _overrides(config, new, step)
    ranks = sum(1 for _ in folder.glob("logs/rank_*.log"))
    launch = f", and launch it on {ranks} ranks as before" if ranks > 1 else ""
    return Branch(f"To branch from step {step:,}, add a remedy to this command{launch}:", step, shlex.join(words))


def read_config(folder: Path) -> JsonObject:
    """Empty for a run without a config.yaml that can be read."""
    try:
        config = yaml.safe_load((folder / "config.yaml").read_bytes())
    except (OSError, ValueError, yaml.YAMLError):
        return {}
    return config if isinstance(config, dict) else {}


def _is_inside(config: JsonObject, key: str) -> bool:
    return Path(os.path.normpath(str(config[key]))).is_relative_to(str(config.get("rl_output_dir")))


def _moved(folder: Path, config: JsonObject, key: str) -> Path | None:
    """A folder that the config names, where it is now that the run's own may have been moved."""
    if not config.get(key):
        return None
    if _is_inside(config, key):
        return folder / os.path.relpath(str(config[key]), str(config["rl_output_dir"]))
    return folder / str(config[key])


def _first_step(checkpoints: Path, config: JsonObject) -> int:
    """The step from which a branch began."""
    if isinstance(step := config.get("ckpt_step"), int):
        return step
    try:
        return int((read_json(checkpoints / RUN_FILE) or {})["branched_from"]["step"])
    except (Outage, ValueError, LookupError, TypeError):
        return 0


def _overrides(config: JsonObject, new: Path, step: int) -> list[str]:
    """For what the config says of the original's start and of its places, which a branch must not share."""
    words = []
    for key, name in _OWN_FOLDERS.items():
        if config.get(key) and not _is_inside(config, key):
            words += [f"--{key.replace('_', '-')}", _short(new / name)]
    for key in ("wandb_run_id", "rl_push_to_hub"):
        if config.get(key):
            words += [f"--{key.replace('_', '-')}", f"{config[key]}-from-{step}"]
    if config.get("finetune"):
        words += ["--no-finetune"]
        if config.get("load") and not config.get("pretrained_checkpoint"):
            words += ["--pretrained-checkpoint", str(config["load"])]
    for name in ("optim", "rng"):
        if config.get(f"no_load_{name}") or config.get(f"load_{name}") is False:
            words += [f"--load-{name}"]
    if config.get("override_ckpt_iteration") is not None:
        words += ["--override-ckpt-iteration", str(step)]
    return words


def _short(path: Path) -> str:
    """From the working folder if it lies in there, and never like a flag."""
    text = str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
    return f"./{text}" if text.startswith("-") else text
