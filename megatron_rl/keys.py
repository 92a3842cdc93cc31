"""Checking a mapping from a user's file against type annotations."""

import contextlib
import inspect
import math
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

from megatron_rl.errors import UserError, suggestion

_KINDS = {str: "text", int: "a whole number", float: "a number", bool: "true or false", dict: "a mapping"}


def checked(mapping: Any, kinds: Mapping[str, Any], required: Iterable[str] = ()) -> dict[str, Any]:
    """The mapping without its empty values, each converted to its kind. No message shows a value: it may be secret."""
    if not isinstance(mapping, dict):
        raise UserError(f"found a {type(mapping).__name__}; write a mapping with {' and '.join(required)}")
    result = {}
    for key, value in mapping.items():
        if key not in kinds:
            raise UserError(f"unknown key {key!r}; {suggestion(key, kinds)}")
        if value is not None:
            try:
                result[key] = _converted(value, kinds[key])
            except (TypeError, ValueError, OverflowError):
                raise UserError(f"{key} must be {_described(kinds[key])}") from None
    for key in required:
        if key not in result:
            raise UserError(f"{key} is missing; add it")
    return result


def parameter_kinds(function: Callable[..., Any]) -> dict[str, Any]:
    """Each parameter that can be passed by name, with its annotation."""
    try:
        parameters = inspect.signature(function, eval_str=True).parameters
    except Exception:  # an annotation may be prose, or name what only a type checker imports
        parameters = inspect.signature(function).parameters
    return {
        name: parameter.annotation
        for name, parameter in parameters.items()
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY) and name != "self"
    }


def _converted(value: Any, kind: Any) -> Any:
    origin, parts = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        for part in parts:
            if part is not types.NoneType:
                with contextlib.suppress(TypeError, ValueError):
                    return _converted(value, part)
    elif origin is list:  # one item may stand for a list of one
        return [_converted(item, parts[0] if parts else Any) for item in (value if type(value) is list else [value])]
    elif origin is Literal:
        if value in parts:
            return value
    elif origin is dict and parts and type(value) is dict:
        return {_converted(key, parts[0]): _converted(item, parts[1]) for key, item in value.items()}
    elif origin not in _KINDS or (type(value) is origin and origin is not float):
        return value
    elif origin is str and type(value) is int:
        return str(value)
    elif origin is float and type(value) is not bool and math.isfinite(float(value)):
        return float(value)  # YAML 1.1 reads 1e-3 as text
    raise TypeError(kind)


def _described(kind: Any) -> str:
    origin, parts = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return ", or ".join(_described(part) for part in parts if part is not types.NoneType)
    if origin is Literal:
        return " or ".join(map(str, parts))
    if origin is list:
        return f"a list, each item {_described(parts[0])}" if parts else "a list"
    if origin is dict and parts and parts[1] is not Any:
        return f"a mapping, each value {_described(parts[1])}"
    return _KINDS.get(origin, "any value")
