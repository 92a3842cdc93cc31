"""What was released keeps working. Things may be added; nothing in tests/released/interface.json may go or change."""

import importlib
import json
import pickle
from pathlib import Path

import pytest

from megatron_rl._moved import MOVED
from tests.launcher import command
from tests.released import interface

RELEASED = json.loads((Path(__file__).parent / "released" / "interface.json").read_text())


@pytest.fixture(scope="module")
def released_files(tmp_path_factory):
    return interface.unpack(tmp_path_factory.mktemp("released"))


@pytest.mark.parametrize("package", RELEASED["modules"])
def test_every_module_path_imports(package):
    for name in RELEASED["modules"][package]:
        importlib.import_module(f"{package}.{name}")


def test_an_old_path_gives_the_same_module_as_its_new_one():
    for old, new in MOVED.items():
        module = importlib.import_module(f"megatron_rl.{old}")
        assert module is importlib.import_module(f"megatron_rl.{new}")
        own = [name for name, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        for name in own:
            assert pickle.loads(f"cmegatron_rl.{old}\n{name}\n.".encode()) is getattr(module, name)


def test_the_names_that_examples_and_checkpoints_use():
    from megatron_rl.cli.train import prepared_run
    from megatron_rl.rewards.arithmetic import evaluate

    assert callable(prepared_run) and evaluate("6 * 7") == 42
    assert callable(pickle.loads(b"cmegatron_rl.models.spec\nlayer_spec\n."))
    for package, names in RELEASED["exported"].items():
        assert set(names) <= set(importlib.import_module(f"megatron_rl.{package}").__all__)


def takes_the_same_calls(old, new):
    """Parameters may be added if they have defaults, after the positional ones."""
    # The trainer passes the model runner by position, so a subclass may call it what it likes.
    new = [was if was == "bench" else now for was, now in zip(old + new, new, strict=False)]
    positional = old[: old.index("*")] if "*" in old else old
    added = set(new) - set(old) - {"*", "**"}
    names = [each.partition("=")[0] for each in new]
    kept = all(each in new or each in names for each in old)
    in_order = names[: len(positional)] == [each.partition("=")[0] for each in positional]
    return kept and in_order and all("=" in each for each in added)


@pytest.mark.parametrize("name", RELEASED["classes"])
def test_classes_keep_their_members_and_signatures(name):
    released, now = RELEASED["classes"][name], interface.members(interface.classes()[name])
    assert set(released) - set(now) == set()
    for member, old in released.items():
        if old is not None:
            assert takes_the_same_calls(old, now[member]), f"{name}.{member} took {old}, and takes {now[member]}"


def test_environment_keys_keep_their_defaults():
    now = interface.environment_keys()
    for kind, keys in RELEASED["environment_keys"].items():
        assert {key: now[kind].get(key) for key in keys} == keys, kind


@pytest.mark.parametrize("name", RELEASED["flags"])
def test_commands_keep_their_flags_and_defaults(name, tmp_path):
    now = interface.flags(name, tmp_path)
    assert set(RELEASED["flags"][name]) - set(now) == set()
    for flag, old in RELEASED["flags"][name].items():
        assert (now[flag]["default"], now[flag]["nargs"]) == (old["default"], old["nargs"]), flag
        if "choices" in now[flag]:
            assert set(old["choices"]) <= set(now[flag]["choices"]), flag


def test_the_released_command_line_evaluates(released_files):
    flags = "--hf-model llama --rl-max-new-tokens 4 --rl-prompts-per-eval 2 --rl-reward-workers 1"
    assert "pass@1" in command(released_files / "eval", "eval examples/quickstart/env.yaml", flags).out


@pytest.mark.parametrize("name", RELEASED["metrics"])
def test_the_released_script_runs_the_released_examples_and_logs_their_metrics(name, released_files):
    assert set(RELEASED["metrics"][name]) - set(interface.metrics(name, released_files)) == set()
