"""`Rollout` to and from JSON, for rollout files, checkpoints and the bank. docs/formats.md lists the fields.

A new field of `Rollout` is written everywhere as it is. It needs an entry in `_CONVERSIONS` if JSON cannot hold it, and
one in `_LINE` for a replay to read it.
"""

import base64
import dataclasses
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike
from pydantic_core import core_schema as schema

from megatron_rl.errors import UserError
from megatron_rl.jsonl import JsonObject
from megatron_rl.keys import ANYTHING, Kind, Validator
from megatron_rl.rollout import Group, Image, Rollout


def _packed(values: ArrayLike) -> JsonObject:
    array = np.asarray(values)
    return {"dtype": array.dtype.str, "shape": array.shape, "base64": base64.b64encode(array.tobytes()).decode()}


def _unpacked(record: JsonObject) -> np.ndarray:
    return np.frombuffer(bytearray(base64.b64decode(record["base64"])), record["dtype"]).reshape(record["shape"])


# Field: (to JSON, from JSON), for any value but None.
_CONVERSIONS: dict[str, tuple[Callable[..., object], Callable[..., object]]] = {
    "policy_versions": (list, lambda runs: list(map(tuple, runs))),
    "routes": (_packed, _unpacked),
    "old_logprobs": (_packed, _unpacked),
    "token_notes": (
        lambda notes: {name: _packed(values) for name, values in notes.items()},
        lambda notes: {name: _unpacked(values) for name, values in notes.items()},
    ),
}
_FIELDS = [field.name for field in dataclasses.fields(Rollout)]
_GROUP_FIELDS = [*(name for name in _FIELDS if name != "images"), "images"]
_LINE_FIELDS = [name for name in _FIELDS if name not in ("routes", "notes", "token_notes", "old_logprobs")]
_ABSENT_IF_EMPTY = ("images", "logged")

_COUNT = schema.int_schema(ge=0)
_NUMBER = schema.union_schema([schema.float_schema(allow_inf_nan=False), schema.bool_schema()])
_BIT = schema.literal_schema([0, 1, False, True, 0.0, 1.0])
_MESSAGE = schema.typed_dict_schema({"role": schema.typed_dict_field(schema.any_schema())})
_IMAGE = schema.union_schema([schema.str_schema(min_length=1), schema.dict_schema(min_length=1)])
# `advantage` and `kept` are not read: the replaying run's algorithm works out its own.
_LINE = Validator(
    {
        "group": Kind("a number or a name", schema.is_instance_schema((int, str))),
        "prompt_tokens": Kind("one or more token ids", schema.list_schema(_COUNT, min_length=1)),
        "response_tokens": Kind("a list of token ids", schema.list_schema(_COUNT)),
        "reward": Kind("a finite number or null", schema.nullable_schema(_NUMBER)),
        "loss_mask": Kind("a list of 0 and 1", schema.list_schema(_BIT)),
        "logprobs": Kind("a list of finite numbers", schema.list_schema(_NUMBER)),
        "finish_reason": Kind("stop or length", schema.literal_schema(["stop", "length"])),
        "correct": Kind("true or false", _BIT),
        **dict.fromkeys(("env_id", "failure"), Kind("text", schema.str_schema())),
        "turns": Kind("a list of messages", schema.list_schema(_MESSAGE)),
        "rewards": Kind("scores by name", schema.dict_schema(values_schema=schema.nullable_schema(_NUMBER))),
        "policy_versions": Kind(
            "[token, version] pairs", schema.list_schema(schema.list_schema(_COUNT, min_length=2, max_length=2))
        ),
        "images": Kind("a list of paths, or as a run records it", schema.list_schema(_IMAGE)),
        **dict.fromkeys(("row", "columns", "prompt", "response"), ANYTHING),
    },
    required=("group", "prompt_tokens", "response_tokens", "reward"),
    record_name="a rollout",
)


def encode_lines(group: Group, version: int) -> str:
    """A rollout file's lines, one for each rollout, without what only training needs."""
    header = {"format": version, "group": group.index}
    return "".join(_line(header | record) for record in _records(group, _LINE_FIELDS))


def decode_line(record: JsonObject) -> Rollout:
    """A rollout file's line, which a user may have written. Its images are for the caller to read."""
    given = {name: value for name, value in record.items() if name not in _ABSENT_IF_EMPTY or value}
    if isinstance(given.get("reward"), float) and math.isnan(given["reward"]):
        given["reward"] = None
    rollout = Rollout(**{name: given[name] for name in _LINE(given) if name not in ("group", "images")})
    tokens = len(rollout.response_tokens)
    for name, values in (("loss_mask", rollout.loss_mask), ("logprobs", rollout.logprobs)):
        if values is not None and len(values) != tokens:
            raise UserError(f"{name} has {len(values)} entries for {tokens} response tokens; give one for each")
    if "correct" not in record and rollout.reward is not None:
        rollout.correct = rollout.reward > 0
    return rollout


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
                if record[name] is not None:
                    record[name] = from_json(record[name])
            record["images"] = tuple(decode_image(image, seen) for image in record.get("images", ()))
            rollouts.append(Rollout(**record))
        return Group(group["group"], rollouts)
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"not a group: {error!r}") from error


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
