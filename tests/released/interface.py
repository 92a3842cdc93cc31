"""Describes the interface of whichever megatron_rl is imported, the released one or today's."""

import argparse
import dataclasses
import functools
import importlib
import inspect
import json
import os
import pkgutil
import re
import runpy
import subprocess
import sys
import tarfile
import tempfile
import typing
from pathlib import Path

import megatron_rl
from tests import tiny, tiny_vlm
from tests.launcher import command

COMMANDS = ["train", "check", "score", "report", "export", "doctor", "preflight"]
SHORT = "--train-iters 2 --grpo-prompts-per-step 2 --rl-max-new-tokens 6 --rl-prompts-per-eval 2 --rl-reward-workers 1"
# Name: (a released script, the flags that follow its own).
EXAMPLES = {
    "quickstart": (
        "quickstart/train.sh",
        "--grpo-kl-beta 0.1 --grpo-entropy-term-weight 0.01 --rl-inference-logprobs-is-correction --rl-eval-samples 2 "
        "--rl-partial-rollouts --rl-generation-lag 1 --rl-durable-rollout-bank",
    ),
    "own_algorithm": (
        "quickstart/train.sh",
        "--rl-algorithm examples/own_algorithm/best_of_group.py:BestOfGroup --langrl-env-config coin/env.yaml",
    ),
    "calculator": ("calculator/train.sh", ""),
    "colours": ("colours/train.sh", "--hf-model vlm --rl-image-size 16 --rl-image-tile-size 16"),
    "oreal": ("oreal/sums.sh", "--oreal-freeze-steps 1 --lr-warmup-iters 1 --langrl-env-config coin/env.yaml"),
    "prime": ("prime/sums.sh", "--langrl-env-config coin/env.yaml"),
}


def modules():
    """Each package's modules."""
    found = {}
    for module in pkgutil.walk_packages(megatron_rl.__path__, "megatron_rl."):
        package, _, name = module.name.rpartition(".")
        found.setdefault(package, []).append(name)
    return found


def classes():
    """What the packages export, and what a subclass's hooks receive."""
    from megatron_rl import algorithms, envs, rollout

    found = {name: getattr(package, name) for package in (envs, algorithms) for name in package.__all__}
    found |= {name: getattr(rollout, name) for name in ("Prompt", "Rollout", "Group", "Image")}
    _, found["what prepare receives"], _ = typing.get_type_hints(algorithms.Algorithm.prepare).values()
    found["Tokens.totals"] = typing.get_type_hints(algorithms.Tokens, localns={"Tensor": object})["totals"]
    return found


def shown(value):
    return re.sub(r"<.*>", "<object>", repr(value))


def parameters(function):
    """Each as it is written in a definition, without its annotation."""
    written, stars = [], {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    for each in inspect.signature(function).parameters.values():
        default = "" if each.default is each.empty else f"={shown(each.default)}"
        if each.kind is each.KEYWORD_ONLY and "*" not in written:
            written.append("*")
        written.append(stars.get(each.kind) or f"{each.name}{default}")
    return written


def members(kind):
    """Public names, with the parameters of those that are methods."""
    names = set(dir(kind))
    for base in kind.__mro__:
        if base.__module__.startswith("megatron_rl"):
            names |= {*inspect.get_annotations(base), *re.findall(r"self\.(\w+)", inspect.getsource(base))}
    found = {}
    for name in sorted(name for name in names if not name.startswith("_")):
        member = getattr(kind, name, None)
        found[name] = parameters(member) if inspect.isfunction(member) or inspect.ismethod(member) else None
        if inspect.iscoroutinefunction(member):
            found[name].insert(0, "async")
    if dataclasses.is_dataclass(kind) and kind.__name__ not in ("Tokens", "Responses", "Totals"):  # users build these
        found["__init__"] = parameters(kind)
    return found


def environment_keys():
    """Of `agent_args`, with their defaults, for each `agent_type`."""
    from megatron_rl.envs import Agent, DatasetAgent
    from megatron_rl.envs.presets import PRESETS

    kinds = {"Agent": Agent, "DatasetAgent": DatasetAgent, **PRESETS}
    return {name: {key: shown(getattr(kind, key, None)) for key in kind.keys()} for name, kind in kinds.items()}  # noqa: SIM118


def _write_flags_instead_of_parsing(path):
    def write(parser, *args, **keywords):
        if parser.prog == "megatron-rl" and "--num-layers" not in parser._option_string_actions:
            return parse(parser, *args, **keywords)  # an early look at a few flags
        found = {}
        for place, action in enumerate(parser._actions):
            for flag in action.option_strings or [f"positional {place - 1}"]:
                default = parser.get_default(action.dest) if action.default is None else action.default
                found[flag] = {"default": shown(default), "nargs": action.nargs}
                if action.choices:
                    found[flag]["choices"] = sorted(map(str, action.choices))
        path.write_text(json.dumps(found))
        os._exit(0)

    parse, argparse.ArgumentParser.parse_known_args = argparse.ArgumentParser.parse_known_args, write


def flags(name, folder):
    """What the command's parser takes. Of Megatron's own flags, only those whose defaults this package changes."""
    from megatron.training.arguments import add_megatron_arguments

    path = folder / f"{name}.json"
    command(folder / name, name, before=functools.partial(_write_flags_instead_of_parsing, path))
    found = json.loads(path.read_text())
    if name == "train":
        for flag, action in add_megatron_arguments(argparse.ArgumentParser())._option_string_actions.items():
            if found[flag]["default"] == shown(action.default):
                del found[flag]
    return found


def unpack(folder):
    """The released train_rl.py and examples, with their data and tiny models."""
    with tarfile.open(Path(__file__).with_name("files.tar.gz")) as archive:
        archive.extractall(folder, filter="data")
    for script in ("quickstart/make_sums.py", "colours/make_pictures.py"):
        runpy.run_path(str(folder / "examples" / script), run_name="__main__")
    tiny.make_model(folder / "llama", max_position_embeddings=1024)
    tiny_vlm.make_model(folder / "vlm")
    tiny.make_coin_environment(folder / "coin")
    (folder / "bin").mkdir()
    (folder / "bin" / "megatron-rl").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (folder / "bin" / "megatron-rl").chmod(0o755)
    return folder


def _run_released_script():
    del sys.argv[1]
    runpy.run_path("train_rl.py", run_name="__main__")
    sys.exit(0)


def metrics(name, folder):
    """The names that an example logs, under the released train_rl.py."""
    script, changes = EXAMPLES[name]
    path = {"PATH": f"{folder / 'bin'}:{os.environ['PATH']}"}
    words = subprocess.check_output(["bash", folder / "examples" / script], env=path, text=True).split()
    words += ["--hf-model llama --seq-length 256", SHORT, changes, "--rl-output-dir", name]
    run = command(folder / name, *words, before=_run_released_script)
    assert len(run.steps) == 2
    return sorted({metric for line in run.metrics for metric in line})


def main():
    exported = {name: importlib.import_module(f"megatron_rl.{name}").__all__ for name in ("envs", "algorithms")}
    with tempfile.TemporaryDirectory() as scratch:
        folder = unpack(Path(scratch))
        sections = {
            "modules": modules(),
            "exported": exported,
            "classes": {name: members(kind) for name, kind in classes().items()},
            "environment_keys": environment_keys(),
            "flags": {name: flags(name, folder) for name in COMMANDS},
            "metrics": {name: metrics(name, folder) for name in EXAMPLES},
        }
    text = json.dumps(sections, indent=1)
    print(re.sub(r"\n {4,}|\n {3}(?=[\]}])", " ", text))  # a line for each member, key or flag


if __name__ == "__main__":
    from tests.released import interface  # the ranks look its functions up under this name

    interface.main()
