"""Short names for content. Checkpoints hold them, so a change here would make every stored run look foreign."""

import hashlib
import json


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=_plain).encode()).hexdigest()[:16]


def _plain(value: object) -> object:
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    # Any other object counts by its kind alone: its text may hold its address.
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__
