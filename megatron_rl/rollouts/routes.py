"""The routes in a rollout file's line: reading them, and checking that they fit its tokens and the model."""

import itertools
import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from pydantic_core import core_schema as schema

from megatron_rl.calls import Call, RolloutBuilder, leaf_places
from megatron_rl.errors import UserError, located
from megatron_rl.jsonl import JsonObject
from megatron_rl.keys import Kind, Validator
from megatron_rl.rollout import Rollout
from megatron_rl.rollout_json import INTEGER_TYPE, decode_array

FLAG = "--moe-enable-routing-replay"
_AXES = "[tokens but the last, expert layers, top-k]"
_ARRAY = Validator(
    {
        "dtype": Kind("an integer type, such as uint8 or <i2", schema.str_schema(pattern=INTEGER_TYPE)),
        "shape": Kind(_AXES, schema.list_schema(schema.int_schema(ge=0), min_length=3, max_length=3)),
        "base64": Kind("text", schema.str_schema()),
    },
    required=("dtype", "shape", "base64"),
    record_name="an array",
)


def has_routes(line: JsonObject) -> bool:
    """Of a line that `decode_line` has accepted."""
    return any(each.get("routes") for each in (line, *(line.get("calls") or ())))


@dataclass(frozen=True)
class RouteReader:
    """Reads routes for a model with this many layers of experts, experts for a token, and experts in a layer."""

    layers: int
    top_k: int
    experts: int

    def read(self, line: JsonObject, rollout: Rollout) -> np.ndarray | None:
        """`rollout` is what `decode_line` made of the line. One without a loss is never computed, and needs none."""
        if not has_routes(line) and not rollout.loss_tokens:
            return None
        if line.get("calls") is None:
            tokens = len(rollout.prompt_tokens) + len(rollout.response_tokens)
            return self._checked(line.get("routes"), tokens, unread=leaf_places(rollout) - {tokens - 1})
        if line.get("routes"):
            raise UserError("it has both calls and routes; give each call its own routes")
        builder = RolloutBuilder(Rollout([], []))
        for number, record in enumerate(line["calls"], 1):
            call = Call(record["prompt_tokens"], record["response_tokens"])
            if call.response_tokens:
                with located(f"call {number}"):
                    tokens = len(call.prompt_tokens) + len(call.response_tokens)
                    builder.add(call, self._checked(record.get("routes"), tokens))
        return builder.rollout.routes

    def _checked(self, value: object, tokens: int, unread: Collection[int] = ()) -> np.ndarray:
        """The model chose no experts at the `unread` places, so their rows may repeat one."""
        if not value:
            raise UserError(f"it has no routes, which {FLAG} needs; record with that flag too, or remove it")
        with located("routes"):
            routes = _from_base64(value) if isinstance(value, dict) else _from_lists(value)
            self._check_shape(routes.shape, tokens)
            if routes.min(initial=0) < 0 or routes.max(initial=0) >= self.experts:
                place, layer, rank = np.argwhere((routes < 0) | (routes >= self.experts))[0]
                raise UserError(
                    f"[{place}][{layer}] has expert {routes[place, layer, rank]}; "
                    f"the model's are 0 to {self.experts - 1}"
                )
            routes = routes.astype(np.min_scalar_type(self.experts - 1), copy=False)
            repeats = _repeats(routes)
            repeats[list(unread)] = False
            if repeats.any():
                place, layer = np.argwhere(repeats)[0]
                raise UserError(
                    f"[{place}][{layer}] is {routes[place, layer].tolist()}; a token's experts in a layer must differ"
                )
        return routes

    def _check_shape(self, shape: tuple[int, ...], tokens: int) -> None:
        if shape[0] != tokens - 1:
            raise UserError(
                f"they have {shape[0]} rows for {tokens} tokens of prompt and response; give one for each but the last"
            )
        if shape[1:] != (self.layers, self.top_k):
            raise UserError(
                f"they are for {shape[1]} expert layers and top-{shape[2]}, and the model has {self.layers} and "
                f"top-{self.top_k}; leave out dense layers, and use the model that sampled them"
            )


def _from_base64(record: JsonObject) -> np.ndarray:
    _ARRAY(record)
    try:
        return decode_array(record)
    except ValueError:
        size = math.prod(record["shape"]) * np.dtype(record["dtype"]).itemsize
        raise UserError(
            f"base64 is damaged, or is not the {size:,} bytes that dtype and shape ask for; write the line again"
        ) from None


def _from_lists(value: object) -> np.ndarray:
    try:
        routes = np.array(value)
    except ValueError:
        raise UserError(f"their lists differ in length; they must be {_AXES}") from None
    if routes.ndim != 3 or routes.dtype.kind not in "iu":
        raise UserError(f"they must be whole numbers in lists of {_AXES}, or {{dtype, shape, base64}}")
    return routes


def _repeats(routes: np.ndarray) -> np.ndarray:
    """[tokens, layers]: whether an expert comes twice. Comparing whole columns is faster than sorting short rows."""
    repeats = np.zeros(routes.shape[:2], bool)
    for first, second in itertools.combinations(np.moveaxis(routes, 2, 0).copy(), 2):
        repeats |= first == second
    return repeats
