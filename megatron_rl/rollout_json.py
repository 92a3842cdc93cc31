"""`Rollout` to and from JSON, for rollout files, checkpoints and the bank. docs/formats.md lists the fields.

A new field of `Rollout` is written everywhere as it is. It needs an entry in `_CONVERSIONS` if JSON cannot hold it, and
one in `_LINE` for a replay to read it.
"""

import base64
import dataclasses
import itertools
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike
from pydantic_core import core_schema as schema

from megatron_rl.calls import Call, rollout_of
from megatron_rl.errors import UserError, located
from megatron_rl.jsonl import JsonObject
from megatron_rl.keys import ANYTHING, Kind, Validator
from megatron_rl.rollout import Completion, Group, Image, Rollout, SamplingMask


def _packed(values: ArrayLike) -> JsonObject:
    array = np.asarray(values)
    return {"dtype": array.dtype.str, "shape": array.shape, "base64": base64.b64encode(array.tobytes()).decode()}


def decode_array(record: JsonObject) -> np.ndarray:
    """Raises ValueError if the text is not base64, or its bytes do not fill the shape."""
    data = bytearray(base64.b64decode(record["base64"], validate=True))
    return np.frombuffer(data, record["dtype"]).reshape(record["shape"])


def _packed_mask(mask: SamplingMask) -> JsonObject:
    return {name: _packed(_narrowest(values)) for name, values in vars(mask).items()}


def _narrowest(values: np.ndarray) -> np.ndarray:
    return values.astype(np.min_scalar_type(values.max(initial=0)))


def _decode_mask(record: JsonObject) -> SamplingMask:
    """Raises ValueError unless the arrays fit each other."""
    sizes, ids = (decode_array(record[name]) for name in ("sizes", "ids"))
    for values in (sizes, ids):
        if values.ndim != 1 or values.min(initial=0) < 0 or int(values.max(initial=0)) >= _ID_LIMIT:
            raise ValueError(f"sizes and ids must each have one axis, and be from 0 to {_ID_LIMIT - 1:,}")
    if sizes.sum() != len(ids):
        raise ValueError(f"its sizes add up to {sizes.sum():,}, and it has {len(ids):,} ids")
    return SamplingMask(sizes.astype(np.int32), ids.astype(np.int32))


# Field: (to JSON, from JSON), for any value but None.
_CONVERSIONS: dict[str, tuple[Callable[..., object], Callable[..., object]]] = {
    **dict.fromkeys(("policy_versions", "forks", "call_spans"), (list, lambda pairs: list(map(tuple, pairs)))),
    "routes": (_packed, decode_array),
    "old_logprobs": (_packed, decode_array),
    "sampling_mask": (_packed_mask, _decode_mask),
    "token_notes": (
        lambda notes: {name: _packed(values) for name, values in notes.items()},
        lambda notes: {name: decode_array(values) for name, values in notes.items()},
    ),
}
_FIELDS = [field.name for field in dataclasses.fields(Rollout)]
_GROUP_FIELDS = [*(name for name in _FIELDS if name != "images"), "images"]
_LINE_FIELDS = [name for name in _FIELDS if name not in ("routes", "notes", "token_notes", "old_logprobs")]
_ABSENT_IF_EMPTY = ("images", "logged", "forks", "call_spans", "turn_rewards", "reward_weights", "sampling_mask")
_NOT_AS_GIVEN = ("group", "images", "sampling_mask")
_MOST_CALLS = 10_000
_ID_LIMIT = 2**31
INTEGER_TYPE = r"^([<>|]?[iu][1248]|u?int(8|16|32|64))$"

_COUNT = schema.int_schema(ge=0)
_NUMBER = schema.union_schema([schema.float_schema(allow_inf_nan=False), schema.bool_schema()])
_BIT = schema.literal_schema([0, 1, False, True, 0.0, 1.0])
_MESSAGE = schema.typed_dict_schema({"role": schema.typed_dict_field(schema.any_schema())})
_IMAGE = schema.union_schema([schema.str_schema(min_length=1), schema.dict_schema(min_length=1)])
_PAIRS = schema.list_schema(schema.list_schema(schema.int_schema(ge=-1), min_length=2, max_length=2))
_INTEGERS = schema.typed_dict_schema(
    {
        "dtype": schema.typed_dict_field(schema.str_schema(pattern=INTEGER_TYPE)),
        "shape": schema.typed_dict_field(schema.list_schema(_COUNT)),
        "base64": schema.typed_dict_field(schema.str_schema()),
    }
)
_SETS = schema.union_schema(
    [
        schema.list_schema(schema.nullable_schema(schema.list_schema(schema.int_schema(ge=0, lt=_ID_LIMIT)))),
        schema.typed_dict_schema(dict.fromkeys(("sizes", "ids"), schema.typed_dict_field(_INTEGERS))),
    ]
)
_TOKENS = {
    "prompt_tokens": Kind("one or more token ids", schema.list_schema(_COUNT, min_length=1)),
    "response_tokens": Kind("a list of token ids", schema.list_schema(_COUNT)),
    "loss_mask": Kind("a list of 0 and 1", schema.list_schema(_BIT)),
    "logprobs": Kind("a list of finite numbers", schema.list_schema(_NUMBER)),
    "sampling_mask": Kind("a list of token ids for each response token, or {sizes, ids} as a run records it", _SETS),
}
_CALL = Validator(_TOKENS, required=("prompt_tokens", "response_tokens"), record_name="a call")
# `advantage` and `kept` are not read: the replaying run's algorithm works out its own.
_LINE = Validator(
    {
        "group": Kind("a number or a name", schema.is_instance_schema((int, str))),
        **_TOKENS,
        "reward": Kind("a finite number or null", schema.nullable_schema(_NUMBER)),
        "forks": Kind("[token, place] pairs", _PAIRS),
        "call_spans": Kind("[start, stop] pairs", _PAIRS),
        "turn_rewards": Kind("a list of finite numbers", schema.list_schema(_NUMBER)),
        "finish_reason": Kind("stop or length", schema.literal_schema(["stop", "length"])),
        "correct": Kind("true or false", _BIT),
        **dict.fromkeys(("env_id", "failure"), Kind("text", schema.str_schema())),
        "turns": Kind("a list of messages", schema.list_schema(_MESSAGE)),
        "rewards": Kind("scores by name", schema.dict_schema(values_schema=schema.nullable_schema(_NUMBER))),
        "reward_weights": Kind("weights by name", schema.dict_schema(values_schema=_NUMBER)),
        "policy_versions": Kind(
            "[token, version] pairs", schema.list_schema(schema.list_schema(_COUNT, min_length=2, max_length=2))
        ),
        "images": Kind("a list of paths, or as a run records it", schema.list_schema(_IMAGE)),
        **dict.fromkeys(("row", "columns", "prompt", "response"), ANYTHING),
    },
    required=("group", "prompt_tokens", "response_tokens", "reward"),
    record_name="a rollout",
)


def encode_lines(group: Group, version: int, with_routes: bool = True) -> str:
    """A rollout file's lines, one for each rollout, without what a replay works out again."""
    header, lines = {"format": version, "group": group.index}, []
    for rollout, record in zip(group.rollouts, _records(group, _LINE_FIELDS), strict=True):
        if with_routes and (routes := rollout.routes) is not None:
            # Routes are most of a line, so they take the narrowest type, and come after all that people read.
            record["routes"] = _packed(_narrowest(routes))
        lines.append(_line(header | record))
    return "".join(lines)


def decode_line(record: JsonObject) -> Rollout:
    """A rollout file's line, which a user may have written. Its images and routes are for the caller to read."""
    given = {name: value for name, value in record.items() if name not in _ABSENT_IF_EMPTY or value}
    if isinstance(given.get("reward"), float) and math.isnan(given["reward"]):
        given["reward"] = None
    sets = None
    if given.get("calls") is not None:
        fields = _fields_of_calls(given)
        sets = fields.pop("sampling_mask")
        given |= fields
    rollout = Rollout(**{name: given[name] for name in _LINE(given) if name not in _NOT_AS_GIVEN})
    rollout.sampling_mask = sets or _sampling_mask_of(given)
    _check_lengths(rollout)
    _check_tree(rollout)
    if "correct" not in record and rollout.reward is not None:
        rollout.correct = rollout.reward > 0
    return rollout


def _fields_of_calls(line: JsonObject) -> JsonObject:
    """The fields that `calls` stands for."""
    records, calls = line["calls"], []
    if both := [name for name in (*_TOKENS, "forks", "call_spans", "policy_versions") if line.get(name)]:
        raise UserError(f"it has both calls and {both[0]}; keep one of them")
    if not (isinstance(records, list) and records and all(isinstance(each, dict) for each in records)):
        raise UserError(f"calls is {records!r:.60}; it must list one or more of {{prompt_tokens, response_tokens}}")
    if len(records) > _MOST_CALLS:
        raise UserError(f"it has {len(records):,} calls, and a rollout may have {_MOST_CALLS:,}")
    for number, record in enumerate(records, 1):
        with located(f"call {number}"):
            fields = {name: record[name] for name in _CALL(record) if name not in _NOT_AS_GIVEN}
            calls.append(Call(**fields, sampling_mask=_sampling_mask_of(record)))
            _check_lengths(calls[-1])
    calls = [call for call in calls if call.response_tokens] or calls[:1]
    if len({call.logprobs is None for call in calls}) > 1:
        raise UserError("only some of its calls have logprobs; give them for all, or for none")
    rollout = rollout_of(calls)
    pairs = {name: list(map(list, getattr(rollout, name))) for name in ("forks", "call_spans")}
    return {name: getattr(rollout, name) for name in _TOKENS} | pairs


def _sampling_mask_of(record: JsonObject) -> SamplingMask | None:
    """Of a line or a call that has been validated."""
    if not (given := record.get("sampling_mask")):
        return None
    try:
        mask = _decode_mask(given) if isinstance(given, dict) else SamplingMask.of([ids or () for ids in given])
    except ValueError as error:
        raise UserError(f"sampling_mask is damaged ({error}); write the line again") from None
    tokens = record["response_tokens"]
    if len(mask.sizes) != len(tokens):
        raise UserError(
            f"sampling_mask has {len(mask.sizes)} sets for {len(tokens)} response tokens; give one for each"
        )
    if (index := mask.first_outside(tokens)) is not None:
        raise UserError(f"sampling_mask[{index}] lacks token {tokens[index]}, which was drawn from it; add that")
    return mask


def _check_lengths(record: Rollout | Call) -> None:
    tokens = len(record.response_tokens)
    for name, values in (("loss_mask", record.loss_mask), ("logprobs", record.logprobs)):
        if values is not None and len(values) != tokens:
            raise UserError(f"{name} has {len(values)} entries for {tokens} response tokens; give one for each")


def _check_tree(rollout: Rollout) -> None:
    prompt, tokens, mask = len(rollout.prompt_tokens), len(rollout.response_tokens), rollout.loss_mask
    indices = [-1, *(index for index, _ in rollout.forks), tokens]
    if indices != sorted(set(indices)) or any(parent >= prompt + index for index, parent in rollout.forks):
        raise UserError("its forks must be in order, lie in the response, and each name an earlier place")
    if any(parent < 0 and (mask is None or mask[index]) for index, parent in rollout.forks):
        raise UserError("a token that starts a sequence cannot carry a loss; give it 0 in loss_mask")
    edges = [0, *itertools.chain.from_iterable(rollout.call_spans), tokens]
    if edges != sorted(edges):
        raise UserError("its call_spans must be in order, and lie in the response")
    if len(rollout.turn_rewards) not in (0, calls := len(rollout.call_spans) or 1):
        raise UserError(f"turn_rewards has {len(rollout.turn_rewards)} entries for {calls} calls; give one for each")


def encode_group(group: Group) -> str:
    """One line that reads back bit for bit, arrays included."""
    return _line({"group": group.index, "rollouts": list(_records(group, _GROUP_FIELDS))})


def decode_group(line: str | bytes) -> Group:
    """Raises ValueError for anything but a whole line from `encode_group`."""
    seen: dict[str, Image] = {}
    try:
        group, rollouts = json.loads(line), []
        for record in group["rollouts"]:
            for name, (_, from_json) in _CONVERSIONS.items():
                if record.get(name) is not None:
                    record[name] = from_json(record[name])
            record["images"] = tuple(decode_image(image, seen) for image in record.get("images", ()))
            rollouts.append(Rollout(**record))
        return Group(group["group"], rollouts)
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"not a group: {error!r}") from error


def encode_completion(completion: Completion) -> JsonObject:
    routes, mask = completion.routes, completion.sampling_mask
    return {
        "tokens": completion.tokens,
        "logprobs": _packed(np.array(completion.logprobs, np.float64)),
        "finish_reason": completion.finish_reason,
        "policy_versions": [(0, completion.policy_version), *completion.later_versions],
        "routes": None if routes is None else _packed(routes),
        "sampling_mask": None if mask is None else _packed_mask(mask),
    }


def decode_completion(record: JsonObject) -> Completion:
    """Raises ValueError, TypeError or KeyError for a damaged one."""
    tokens, logprobs = [int(token) for token in record["tokens"]], decode_array(record["logprobs"]).tolist()
    (_, version), *later = ((int(first), int(version)) for first, version in record["policy_versions"])
    if not tokens or len(tokens) != len(logprobs) or record["finish_reason"] not in ("stop", "length"):
        raise ValueError("its fields do not fit each other")
    routes = record["routes"] and decode_array(record["routes"])
    mask = record["sampling_mask"] and _decode_mask(record["sampling_mask"])
    return Completion(-1, tokens, logprobs, record["finish_reason"], version, routes, tuple(later), mask)


def decode_image(record: dict[str, str], seen: dict[str, Image]) -> Image:
    """`seen` gathers the images by digest, since only a group's first mention of one brings its file."""
    if "base64" in record:
        image = Image.of(base64.b64decode(record["base64"]))
        seen.setdefault(image.digest, image)
    if record["sha256"] not in seen:
        raise ValueError(f"no file so far has the digest {record['sha256']:.16}")
    return seen[record["sha256"]]


def _encode_image(image: Image, written: set[Image]) -> dict[str, str]:
    if image in written:
        return {"sha256": image.digest}
    written.add(image)
    return {"sha256": image.digest, "base64": base64.b64encode(image.data).decode()}


def _records(group: Group, fields: Sequence[str]) -> Iterator[dict[str, object]]:
    written: set[Image] = set()
    for rollout in group.rollouts:
        record = {name: getattr(rollout, name) for name in fields}
        for name, (to_json, _) in _CONVERSIONS.items():
            if record.get(name) is not None:
                record[name] = to_json(record[name])
        record["images"] = [_encode_image(image, written) for image in rollout.images]
        yield {name: value for name, value in record.items() if name not in _ABSENT_IF_EMPTY or value}


def _line(record: Mapping[str, object]) -> str:
    """Escaping all but ASCII keeps a line a line, whatever separators the model wrote."""
    return json.dumps(record, default=_stand_in) + "\n"


def _stand_in(value: object) -> object:
    """For a dataset's times, bytes and the like, which JSON cannot hold."""
    return value.tolist() if hasattr(value, "tolist") else str(value)[:200]
