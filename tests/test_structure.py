"""Rules of the package's layout that import-linter cannot state."""

import ast
import dataclasses
import re
from pathlib import Path

import pytest

import megatron_rl
from megatron_rl.cli.main import COMMANDS
from megatron_rl.config.flags import Flags

PACKAGE = Path(megatron_rl.__file__).parent


def nodes(kind, folder=PACKAGE):
    for path in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, kind):
                yield path.relative_to(PACKAGE).as_posix(), node


def called(call):
    return ast.unparse(call.func).rpartition(".")[2]


def test_cli_has_one_file_for_each_command():
    files = {path.stem for path in (PACKAGE / "cli").glob("*.py")} - {"__init__", "main"}
    assert files == COMMANDS.keys()


def test_one_file_makes_megatrons_namespace_or_reaches_it():
    names = {"Namespace", "set_args", "validate_args", "load_args_from_checkpoint"}
    users = {path for path, call in nodes(ast.Call) if called(call) in names or called(call).endswith("_from_args")}
    assert users == {"config/megatron_args.py"}
    imported = {(node.module, name.name) for _, node in nodes(ast.ImportFrom) for name in node.names}
    assert not [module for module, name in imported if name == "get_args" and module.startswith("megatron.")]


def test_flags_cannot_be_changed():
    flags = Flags({"lr": 1.0, "seed": 1}, {"lr": "--lr"}, {"lr": 1.0}, {"lr": None, "seed": 1}, {})
    with pytest.raises(dataclasses.FrozenInstanceError):
        flags.lr = 2.0
    derived = flags.with_defaults(lr=3.0, seed=2)
    assert (derived.lr, derived.seed, flags.seed) == (1.0, 2, 1)


def test_no_derived_flags_are_dropped():
    """A call that returns new flags does nothing if its result is unused, and no type checker says so."""
    functions = [node for _, node in nodes(ast.FunctionDef, PACKAGE / "config") if node.returns]
    deriving = {node.name for node in functions if any(word in ast.unparse(node.returns) for word in ("Flags", "Self"))}
    assert {"with_defaults", "resolve_start"} <= deriving
    statements = nodes(ast.Expr, PACKAGE / "config")
    calls = [(path, node.value) for path, node in statements if isinstance(node.value, ast.Call)]
    assert not [(path, call.lineno) for path, call in calls if called(call) in deriving]


def test_the_architecture_page_names_files_and_functions_that_exist():
    page = (PACKAGE.parent / "docs" / "architecture.md").read_text()
    for name in re.findall(r"`([\w/]+(?:\.py|/))`", page):
        assert (PACKAGE / name).exists() or (PACKAGE.parent / name).exists(), name
    steps = re.findall(r"^\| \d+ \| `(\S+)` \| `(\S+)` \|", page, re.MULTILINE)
    assert len(steps) > 10
    for file, function in steps:
        scope = ast.parse((PACKAGE / file).read_text())
        for name in function.split("."):
            (scope,) = (node for node in scope.body if getattr(node, "name", None) == name)
