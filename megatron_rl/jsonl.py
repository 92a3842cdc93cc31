"""Reading JSON Lines files, with errors that name the line."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatron_rl.errors import UserError

_BYTE_ORDER_MARKS = {b"\xff\xfe": "utf-16", b"\xfe\xff": "utf-16"}


def read_jsonl(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield (line number, object), passing over blank lines."""
    try:
        with path.open("rb") as raw:
            encoding = _BYTE_ORDER_MARKS.get(raw.read(2), "utf-8-sig")
        with path.open(encoding=encoding) as lines:
            for number, line in enumerate(lines, 1):
                if line.strip():
                    yield number, _parse(line, f"{path} line {number}")
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}; check the path") from None
    except UnicodeError:
        raise UserError(f"{path} is not UTF-8 text; save it as JSON Lines in UTF-8") from None


def _parse(line: str, where: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise UserError(f"{where} is not valid JSON ({cause}); write one JSON object a line") from None
    if not isinstance(record, dict):
        raise UserError(f"{where} holds a {type(record).__name__}; write one JSON object a line")
    return record
