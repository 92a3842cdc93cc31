"""A group as one line of JSON that reads back bit for bit, arrays included."""

import base64
import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from megatron_rl.rollout import Group, Image, Rollout


def encode_group(group: Group) -> str:
    written: set[Image] = set()

    def record(rollout: Rollout) -> dict[str, Any]:
        own = {field.name: getattr(rollout, field.name) for field in dataclasses.fields(rollout)}
        own |= {name: _packed(own[name]) for name in ("routes", "old_logprobs")}
        own |= stored_images(own.pop("images"), written)
        if not rollout.logged:
            del own["logged"]
        return own | {"token_notes": {name: _packed(values) for name, values in rollout.token_notes.items()}}

    return json.dumps({"group": group.index, "rollouts": list(map(record, group.rollouts))}, default=stand_in) + "\n"


def decode_group(line: str | bytes) -> Group:
    """Raises ValueError for anything but a whole record."""
    seen: dict[str, Image] = {}

    def rollout(own: dict[str, Any]) -> Rollout:
        own |= {name: _unpacked(own[name]) for name in ("routes", "old_logprobs")}
        own["token_notes"] = {name: _unpacked(values) for name, values in own["token_notes"].items()}
        own["policy_versions"] = list(map(tuple, own["policy_versions"]))
        own["images"] = tuple(restored_image(record, seen) for record in own.get("images", ()))
        return Rollout(**own)

    try:
        record = json.loads(line)
        return Group(record["group"], list(map(rollout, record["rollouts"])))
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"not a group: {error!r}") from error


def stored_images(images: Sequence[Image], written: set[Image]) -> dict[str, Any]:
    """A rollout's `images` field, if it has any. Only an image that is not yet in `written` brings its file."""
    records = []
    for image in images:
        file = {} if image in written else {"base64": base64.b64encode(image.data).decode()}
        records.append({"sha256": image.digest, **file})
        written.add(image)
    return {"images": records} if records else {}


def restored_image(record: dict[str, str], seen: dict[str, Image]) -> Image:
    if "base64" in record:
        image = Image.of(base64.b64decode(record["base64"]))
        seen.setdefault(image.digest, image)
    if record["sha256"] not in seen:
        raise ValueError(f"no file so far has the digest {record['sha256']:.16}")
    return seen[record["sha256"]]


def stand_in(value: Any) -> Any:
    """For a dataset's times, bytes and the like, which JSON cannot hold."""
    return value.tolist() if hasattr(value, "tolist") else str(value)[:200]


def _packed(values: Any) -> dict[str, Any] | None:
    if values is None:
        return None
    array = np.asarray(values)
    return {"dtype": array.dtype.str, "shape": array.shape, "base64": base64.b64encode(array.tobytes()).decode()}


def _unpacked(record: dict[str, Any] | None) -> np.ndarray | None:
    if record is None:
        return None
    return np.frombuffer(bytearray(base64.b64decode(record["base64"])), record["dtype"]).reshape(record["shape"])
