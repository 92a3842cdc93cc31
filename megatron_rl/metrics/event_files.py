"""Finding the steps that a run will repeat in TensorBoard's event files.

TensorBoard's own `purge_step` would also hide Megatron's curves over samples, whose "steps" are all larger.
"""

import struct
from pathlib import Path

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event

_HEADER, _CHECKSUM_BYTES = struct.Struct("<Q4x"), 4


def offset_of_step(path: Path, step: int) -> int | None:
    """Where the scalars of this step and the later ones begin. None if there are none before the end, or any damage."""
    offset, size = 0, path.stat().st_size
    with path.open("rb") as file:
        while offset + _HEADER.size <= size:
            (length,) = _HEADER.unpack(file.read(_HEADER.size))
            if (end := offset + _HEADER.size + length + _CHECKSUM_BYTES) > size:
                break
            try:
                event = Event.FromString(file.read(length))
            except DecodeError:
                break
            scalars = (value.tag for value in event.summary.value if value.HasField("simple_value"))
            if event.step >= step and any(not tag.endswith(" vs samples") for tag in scalars):
                return offset
            offset = file.seek(end)
    return None
