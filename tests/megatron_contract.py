"""Finds every name of Megatron's or torch's that the package patches or overrides, and checks that it still fits.

Nothing is listed by hand. `python -m tests.megatron_contract` writes the parameters that those names have today to
`megatron_contract.json`, so that a new version of Megatron shows each one that it changes.
"""

import ast
import contextlib
import functools
import importlib
import inspect
import json
import pkgutil
from pathlib import Path
from unittest import mock

import megatron_rl

PACKAGE = Path(megatron_rl.__file__).parent
RECORD = Path(__file__).with_suffix(".json")
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


@functools.cache
def sources():
    """Each module's syntax tree, by its name."""
    paths = {path: path.relative_to(PACKAGE.parent).with_suffix("") for path in sorted(PACKAGE.rglob("*.py"))}
    return {".".join(name.parts).removesuffix(".__init__"): ast.parse(path.read_text()) for path, name in paths.items()}


def _definitions(node, path=()):
    """(Qualified name, node) of a module's functions and classes, and of what those classes define."""
    for child in node.body:
        if isinstance(child, ast.FunctionDef | ast.ClassDef):
            yield ".".join((*path, child.name)), child
        if isinstance(child, ast.ClassDef):
            yield from _definitions(child, (*path, child.name))


def _patching_lines(node):
    calls = (each for each in ast.walk(node) if isinstance(each, ast.Call) and isinstance(each.func, ast.Name))
    return {call.lineno for call in calls if call.func.id in ("wrap", "intercept", "replace")}


@functools.cache
def patches():
    """(Target, wrapper) of every patch, for any device. Each function that patches is called, with none applied."""
    found, reached = [], set()

    def wrap(target, wrapper):
        found.append((target, wrapper))
        reached.add(inspect.currentframe().f_back.f_lineno)

    def intercept(target, function):
        found.append((target, lambda original: functools.partial(function, original)))
        reached.add(inspect.currentframe().f_back.f_lineno)

    def replace(target, value):
        found.append((target, lambda original: value))
        reached.add(inspect.currentframe().f_back.f_lineno)

    for name, tree in sources().items():
        if not any(getattr(node, "module", None) == "megatron_rl.device.patching" for node in ast.walk(tree)):
            continue
        reached.clear()
        with (
            mock.patch.dict(vars(importlib.import_module(name)), wrap=wrap, intercept=intercept, replace=replace),
            mock.patch("torch.distributed.new_group"),
        ):
            for path, node in _definitions(tree):
                if isinstance(node, ast.FunctionDef) and _patching_lines(node):
                    inspect.unwrap(pkgutil.resolve_name(f"{name}:{path}"))(*(mock.Mock() for _ in node.args.args))
        assert reached == _patching_lines(tree), f"{name} has patches that calling their functions does not reach"
    return found


def _is_megatrons(value):
    return (getattr(value, "__module__", None) or "").startswith("megatron.")


@functools.cache
def subclasses():
    """(Class, its syntax tree) for each of our classes that descends from one of Megatron's."""
    found = []
    for name, tree in sources().items():
        for path, node in _definitions(tree):
            if isinstance(node, ast.ClassDef) and node.bases:
                own = pkgutil.resolve_name(f"{name}:{path}")
                if any(map(_is_megatrons, own.__mro__)):
                    found.append((own, node))
    return found


def _is_of_super(node):
    return isinstance(node, ast.Attribute) and ast.unparse(node.value) == "super()"


def _members(node):
    """The names of a class's methods and constants."""
    for child in node.body:
        if isinstance(child, ast.FunctionDef):
            yield child.name
        elif isinstance(child, ast.Assign):
            yield from (target.id for target in child.targets)


def _definer(own, name):
    return next((base for base in own.__mro__[1:] if name in vars(base)), None)


def _target(base, name):
    return f"{base.__module__}:{base.__qualname__}.{name}"


def _parameters(value):
    """Without annotations or the defaults' values, which no call depends on."""
    if not (inspect.isfunction(value) or inspect.ismethod(value)) or not _is_megatrons(value):
        return "exists"
    bare = (
        each.replace(annotation=each.empty, default=each.empty if each.default is each.empty else ...)
        for each in inspect.signature(value).parameters.values()
    )
    return str(inspect.Signature(list(bare))).replace("Ellipsis", "...")


def signatures():
    """Today's parameters of each name of Megatron's that we patch, override or call through `super()`."""
    targets = {target for target, _ in patches() if target.startswith("megatron.")}
    for own, node in subclasses():
        for name in {*_members(node), *(each.attr for each in ast.walk(node) if _is_of_super(each))}:
            if _is_megatrons(base := _definer(own, name)):
                targets.add(_target(base, name))
    return {target: _parameters(pkgutil.resolve_name(target)) for target in sorted(targets)}


def _check_stands_in(ours, theirs):
    """Raises TypeError unless `ours` takes what `theirs` requires, and names only what `theirs` could be given."""
    ours, theirs = (getattr(each, "__func__", each) for each in (ours, theirs))  # a class's or static method
    if not inspect.isfunction(theirs) or not (inspect.isfunction(ours) or isinstance(ours, functools.partial)):
        return
    own, given = inspect.signature(ours, follow_wrapped=False), inspect.signature(theirs).parameters
    required = [each for each in given.values() if each.default is each.empty and each.kind not in _VARIADIC]
    own.bind_partial(
        *(None for each in required if each.kind in _POSITIONAL),
        **{each.name: None for each in required if each.kind not in _POSITIONAL},
    )
    if not any(each.kind in _VARIADIC for each in given.values()):
        places = sum(each.kind in _POSITIONAL for each in given.values())
        for place, each in enumerate(own.parameters.values()):
            if not (each.name in given or each.kind in _VARIADIC or (each.kind in _POSITIONAL and place < places)):
                raise TypeError(f"nothing is passed as {each.name}")


def _check_call(call, base):
    """Raises TypeError if the arguments that a call through `super()` spells out do not fit."""
    method = vars(base)[call.func.attr]
    positional = [each for each in call.args if not isinstance(each, ast.Starred)]
    named = {each.arg: None for each in call.keywords if each.arg}
    signature = inspect.signature(method.__get__(mock.Mock(), base))
    is_whole = len(positional) + len(named) == len(call.args + call.keywords)
    (signature.bind if is_whole else signature.bind_partial)(*positional, **named)


def breaches():
    """A line for each patch or override that does not fit what is installed. It needs no record."""
    found = []

    @contextlib.contextmanager
    def checking(subject):
        try:
            yield
        except (ImportError, AttributeError, TypeError, ValueError) as error:
            found.append(f"{subject}: {error}")

    for target, wrapper in patches():
        with checking(target):
            original = pkgutil.resolve_name(target)
            _check_stands_in(wrapper(original), original)
    used = _attributes_read()
    for own, node in subclasses():
        for name in _members(node):
            with checking(f"{own.__name__}.{name}"):
                base = _definer(own, name)
                if base is None and name not in used and not name.startswith("__"):
                    raise AttributeError("it overrides nothing, and nothing of ours uses it")
                if _is_megatrons(base) and name != "__init__":  # we call our own constructors, or pass all on
                    _check_stands_in(getattr(own, name), getattr(base, name))
        for each in ast.walk(node):
            if _is_of_super(each):
                with checking(f"{own.__name__}, super().{each.attr}"):
                    getattr(super(own, own), each.attr)
            elif isinstance(each, ast.Call) and _is_of_super(each.func) and (base := _definer(own, each.func.attr)):
                with checking(f"{own.__name__}, super().{each.func.attr}"):
                    _check_call(each, base)
    return found


@functools.cache
def _attributes_read():
    trees = *sources().values(), ast.parse(PACKAGE.with_name("train_rl.py").read_text())
    nodes = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    return {node.attr for node in nodes if isinstance(node.ctx, ast.Load) and not _is_of_super(node)}


def changes():
    """A line for each recorded name that is gone, or has other parameters."""
    found = []
    for target, recorded in json.loads(RECORD.read_text()).items():
        try:
            now = _parameters(pkgutil.resolve_name(target))
        except (ImportError, AttributeError):
            now = "gone"
        if now != recorded:
            found.append(f"{target}: {recorded} is now {now}")
    return found


if __name__ == "__main__":
    RECORD.write_text(json.dumps(signatures(), indent=1) + "\n")
