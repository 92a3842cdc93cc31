"""Checking a mapping from a user's file with pydantic, and saying in one line what is wrong with it."""

import inspect
import types
import typing
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, NamedTuple

# Reward workers may import this module, and pydantic's core loads in a fifth of the whole library's time.
from pydantic_core import CoreSchema, SchemaValidator, ValidationError, core_schema

from megatron_rl.errors import UserError, suggestion


class Kind(NamedTuple):
    """What a value must be."""

    description: str
    schema: CoreSchema


class Validator:
    """Checks mappings strictly. A null stands for an absent key, except under a line's required ones.

    With a `record_name`, such as "a rollout", they are lines of data: other keys are passed over, and a message shows
    the value. Without, they are settings: other keys are refused, and no value is shown, as it may be secret.
    """

    def __init__(self, kinds: Mapping[str, Kind], required: Collection[str] = (), record_name: str = "") -> None:
        self._kinds, self._required, self._record_name = kinds, required, record_name
        fields = {key: core_schema.typed_dict_field(kinds[key].schema, required=key in required) for key in kinds}
        self._validator = SchemaValidator(core_schema.typed_dict_schema(fields, config={"strict": True}))

    def __call__(self, mapping: Mapping[str, object]) -> dict[str, Any]:
        unknown = [key for key in mapping if key not in self._kinds]
        if unknown and not self._record_name:
            raise UserError(f"unknown key {unknown[0]!r}; {suggestion(unknown[0], self._kinds)}")
        nullable = self._required if self._record_name else ()
        given = {key: value for key, value in mapping.items() if value is not None or key in nullable}
        try:
            return self._validator.validate_python(given)
        except ValidationError as error:
            raise UserError(self._problem(str(error.errors()[0]["loc"][0]), given)) from None

    def _problem(self, key: str, given: Mapping[str, object]) -> str:
        wanted = self._kinds[key].description
        if not self._record_name:
            return f"{key} is missing; add it" if key not in given else f"{key} must be {wanted}"
        if key not in given:
            return f"{key} is missing; {self._record_name} needs {', '.join(self._required)}"
        return f"{key} is {given[key]!r:.60}; it must be {wanted}"


def checked(settings: object, annotations: Mapping[str, object], required: Collection[str] = ()) -> dict[str, Any]:
    """A mapping of settings without its nulls, each value converted to its annotation."""
    if not isinstance(settings, dict):
        raise UserError(f"found a {type(settings).__name__}; write a mapping with {' and '.join(required)}")
    converted = Validator({key: _kind_of(each) for key, each in annotations.items()}, required)(settings)
    return {key: converted[key] for key in settings if key in converted}


def parameter_kinds(function: Callable[..., object]) -> dict[str, object]:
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


ANYTHING = Kind("any value", core_schema.any_schema())
_converting = core_schema.no_info_before_validator_function
_FINITE = core_schema.float_schema(allow_inf_nan=False)
_SCALARS: dict[object, Kind] = {
    str: Kind("text", _converting(lambda value: str(value) if type(value) is int else value, core_schema.str_schema())),
    int: Kind("a whole number", core_schema.int_schema()),
    # YAML 1.1 reads 1e-3 as text.
    float: Kind("a number", _converting(lambda value: float(value) if type(value) is str else value, _FINITE)),
    bool: Kind("true or false", core_schema.bool_schema()),
}


def _kind_of(annotation: object) -> Kind:
    """An annotation that YAML has no form for, such as a user's own class, takes any value."""
    origin, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if origin is Literal:
        return Kind(" or ".join(map(str, arguments)), core_schema.literal_schema(list(arguments)))
    parts = [_kind_of(argument) for argument in arguments]
    if origin in (types.UnionType, typing.Union):
        choices = [part for part, argument in zip(parts, arguments, strict=True) if argument is not types.NoneType]
        schema = core_schema.union_schema([choice.schema for choice in choices], mode="left_to_right")
        return Kind(", or ".join(choice.description for choice in choices), schema)
    if origin is list:  # one item may stand for a list of one
        item = parts[0] if parts else ANYTHING
        items = _converting(
            lambda value: value if type(value) is list else [value], core_schema.list_schema(item.schema)
        )
        return Kind(f"a list, each item {item.description}" if parts else "a list", items)
    if origin is dict:
        key, item = parts if len(parts) == 2 else (ANYTHING, ANYTHING)
        description = "a mapping" if item is ANYTHING else f"a mapping, each value {item.description}"
        return Kind(description, core_schema.dict_schema(key.schema, item.schema))
    return _SCALARS.get(origin, ANYTHING) if isinstance(origin, type) else ANYTHING
