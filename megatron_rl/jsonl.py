"""Reading text and JSON Lines files, with errors that name the line."""

import contextlib
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from megatron_rl.errors import UserError

type JsonObject = dict[str, Any]
"""An object as `json` parses it, before its fields are checked."""

MAX_ROW_CHARACTERS = 2**24
_UNDECODED = re.compile("[\udc80-\udcff]")


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[gzip.GzipFile | io.BufferedReader]:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield file
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}; check the path") from None


@contextlib.contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[TextIO]:
    """The file as text, by default in one of JSON's encodings. Other bytes pass, for `check_decoded` to find."""
    try:
        with open_bytes(path) as file:
            yield io.TextIOWrapper(file, encoding or json.detect_encoding(file.peek(4)), "surrogateescape")
    except UnicodeError:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def check_decoded(text: str, path: Path, line: int) -> None:
    if not text.isascii() and _UNDECODED.search(text):
        raise UserError(f"{path} line {line} is not UTF-8 text; save the file as UTF-8")


def read_lines(path: Path, limit: int = -1, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """Yield (line number, line). A line of `limit` characters is refused without reading the rest of it."""
    with open_text(path, encoding) as file:
        for number, line in enumerate(iter(lambda: file.readline(limit), ""), 1):
            if len(line) == limit:
                raise too_large(path, number, limit)
            check_decoded(line, path, number)
            yield number, line


def too_large(path: Path, line: int, limit: int) -> UserError:
    return UserError(f"{path} line {line}: the row passes the limit of {limit:,} characters; shorten or remove it")


def read_jsonl(path: Path, limit: int = -1) -> Iterator[tuple[int, JsonObject]]:
    """Yield (line number, object), passing over blank lines."""
    for number, line in read_lines(path, limit):
        if not line.isspace():
            yield number, parse_object(line, path, number)


def parse_object(text: str, path: Path | str, line: int) -> JsonObject:
    try:
        record = json.loads(text)
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise UserError(f"{path} line {line} is not valid JSON ({cause}); write one JSON object a line") from None
    if not isinstance(record, dict):
        raise UserError(f"{path} line {line} holds a {type(record).__name__}; each row must be a JSON object")
    return record
