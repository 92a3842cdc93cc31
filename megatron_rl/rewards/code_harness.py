"""The script that calls a program's function, or runs asserts against it, inside the sandbox.

Asserts hold the expected values, so they run in this process and the program in a child, which cannot read this one's
memory. Plain data is copied between the two; any other object stays in the child, behind a `Remote`. So a program
passes neither by exiting, nor by an object that equals everything, nor by looking at the test.

It runs from its source text, perhaps on a server's older Python, and so imports nothing from this package.
"""

from __future__ import annotations

import builtins
import contextlib
import ctypes
import json
import operator
import os
import sys
import types
import typing
from collections.abc import Callable
from typing import Any, NoReturn, TextIO

_PR_SET_DUMPABLE = 4
_MODULES = ("bisect", "collections", "functools", "heapq", "itertools", "math", "re", "sys")
_CONTAINERS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_NUMBERS = {"complex": "builtins", "Decimal": "decimal", "Fraction": "fractions"}
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{each.__name__: each for each in (getattr, setattr, iter, next, len, bool, str, repr)},
    "getitem": operator.getitem,
    "eq": operator.eq,
    "call": lambda function, args, kwargs: function(*args, **kwargs),
}


def encode(value: Any, refer: Callable[[Any], int]) -> Any:
    """As JSON, with each container's type. `refer` numbers an object that is no plain data."""
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        value = value.tolist()
    if value is None or isinstance(value, (int, float, str)):
        return value
    if isinstance(value, dict):
        return ["dict", [encode(pair, refer) for pair in value.items()]]
    for name, kind in _CONTAINERS.items():
        if isinstance(value, kind):
            return [name, [encode(item, refer) for item in value]]
    if isinstance(value, bytes):
        return ["bytes", value.hex()]
    if type(value).__name__ in _NUMBERS:
        return [type(value).__name__, str(value)]
    return ["object", refer(value)]


def decode(data: Any, find: Callable[[int], Any]) -> Any:
    if not isinstance(data, list):
        return data
    name, content = data
    if name == "object":
        return find(content)
    if name == "bytes":
        return bytes.fromhex(content)
    if name in _NUMBERS:
        return getattr(__import__(_NUMBERS[name]), name)(content)
    return (dict if name == "dict" else _CONTAINERS[name])(decode(item, find) for item in content)


def prelude() -> dict[str, Any]:
    """What problems in LeetCode's style take as imported."""
    return {name: getattr(typing, name) for name in typing.__all__} | {name: __import__(name) for name in _MODULES}


def serve(requests: TextIO, replies: TextIO) -> None:
    """The child's side: load the program, and then do what the test asks of its objects."""
    objects: list[Any] = []

    def refer(value: Any) -> int:
        objects.append(value)
        return len(objects) - 1

    def load(source: str) -> tuple[Any, list[str]]:
        module = sys.modules["solution"] = types.ModuleType("solution")
        vars(module).update(given := prelude())
        exec(compile(source, "solution.py", "exec", dont_inherit=True), vars(module))
        return module, [name for name, value in vars(module).items() if given.get(name) is not value]

    operations: dict[str, Callable[..., Any]] = {**_OPERATIONS, "load": load}
    for line in requests:
        name, arguments = decode(json.loads(line), objects.__getitem__)
        try:
            result = operations[name](*arguments)
            reply = encode((None, result, arguments[1] if name == "call" else ()), refer)
        except Exception as error:
            kind = next(each.__name__ for each in type(error).__mro__ if each.__module__ == "builtins")
            reply = encode((kind, str(error), ()), refer)
        print(json.dumps(reply), file=replies, flush=True)


class Child:
    """The program's process, as the test sees it."""

    def __init__(self) -> None:
        (their_requests, requests), (replies, their_replies) = os.pipe(), os.pipe()
        if os.fork() == 0:
            try:
                for descriptor in (0, 1, 2):
                    os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
                os.close(requests)
                serve(os.fdopen(their_requests), os.fdopen(their_replies, "w"))
            finally:
                os._exit(1)
        os.close(their_requests)
        os.close(their_replies)
        self._requests, self._replies = os.fdopen(requests, "w"), os.fdopen(replies)

    def ask(self, operation: str, *arguments: Any) -> Any:
        try:
            print(json.dumps(encode((operation, arguments), Remote.number)), file=self._requests, flush=True)
            error, result, changed = decode(json.loads(self._replies.readline()), lambda number: Remote(self, number))
            kind = getattr(builtins, error) if error else None
            assert kind is None or issubclass(kind, Exception)
            for ours, theirs in zip(arguments[1] if operation == "call" else (), changed):  # noqa: B905
                _update(ours, theirs)
        except Exception as broken:  # not raised, since the test may be waiting for an exception
            fail(f"the program ended, or a value could not be passed: {broken!r}")
        if kind:
            raise kind(result)
        return result


def _update(ours: Any, theirs: Any) -> None:
    """A function may change its argument in place."""
    if isinstance(ours, list):
        ours[:] = theirs
    elif isinstance(ours, (dict, set)):
        ours.clear()
        ours.update(theirs)


def _forwarded(operation: str) -> Any:
    return lambda self, *arguments: self._child.ask(operation, self, *arguments)


class Remote:
    """An object of the program's. It equals no plain value."""

    _child: Child
    _number: int

    def __init__(self, child: Child, number: int) -> None:
        vars(self).update(_child=child, _number=number)

    @staticmethod
    def number(value: Any) -> int:
        if not isinstance(value, Remote):
            raise TypeError(f"a test cannot give the program a {type(value).__name__}")
        return value._number

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._child.ask("call", self, args, kwargs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Remote) and self._child.ask("eq", self, other) is True

    def __hash__(self) -> int:
        return 0

    __getattr__, __setattr__, __getitem__ = _forwarded("getattr"), _forwarded("setattr"), _forwarded("getitem")
    __iter__, __next__, __len__ = _forwarded("iter"), _forwarded("next"), _forwarded("len")
    __bool__, __str__, __repr__ = _forwarded("bool"), _forwarded("str"), _forwarded("repr")


def fail(reason: str) -> NoReturn:
    print(reason, file=sys.stderr, flush=True)
    os._exit(1)


def main() -> None:
    if ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0) != 0:
        fail("the test's memory cannot be closed to the program")
    child = Child()  # before the test is read, so that the child has no copy of it
    request = json.load(sys.stdin)
    with contextlib.suppress(OSError):  # a pipe is empty by now
        os.ftruncate(0, 0)
    module, names = child.ask("load", request["program"])
    own = {}
    if function := request["function"]:
        own[function] = getattr(module if function in names else module.Solution(), function)
    if "arguments" in request:
        print(json.dumps(own[function](*request["arguments"])))
        return
    # The program must not redefine what the test checks with, such as `abs` or `math`.
    usable = (name for name in names if name in request["test"] and not (name in _MODULES or hasattr(builtins, name)))
    scope = prelude() | {name: getattr(module, name) for name in usable} | own | {"__name__": "__main__"}
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        try:
            exec(compile(request["test"], "test.py", "exec", dont_inherit=True), scope)
        except SystemExit as ending:  # as `unittest.main` ends
            if ending.code:
                raise
    print(request["password"])


if __name__ == "__main__":
    main()
