"""JSON Lines, JSON and spreadsheets as (line number, row as JSON). Where rows have no lines, it is minus their number.

The `datasets` library's own readers know no lines, and change answers: "007" becomes 7.0, "1e3" becomes 1000.0,
"None" goes missing and "2020-01-01" becomes a time.
"""

import itertools
import json
import re
from collections.abc import Callable
from pathlib import Path

from megatron_rl.envs.layouts import PROMPT_COLUMNS
from megatron_rl.envs.spreadsheets import Rows, csv_rows, workbook_rows
from megatron_rl.errors import UserError
from megatron_rl.jsonl import MAX_ROW_CHARACTERS, check_decoded, open_text, read_lines, too_large

MAX_DOCUMENT_CHARACTERS = 2**28
"""The limit for one object that holds all the rows, and is read at once."""
_CHUNK = 2**20
_NOT_BLANK = re.compile(r"\S")


def _json_lines(path: Path, note: object = None) -> Rows:
    rows = ((number, line) for number, line in read_lines(path, MAX_ROW_CHARACTERS) if not line.isspace())
    if (first := next(rows, None)) is not None:
        is_a_document = first[1].lstrip().startswith("[") or first[1].strip() == "{"
        yield from _json(path) if is_a_document else itertools.chain([first], rows)


def _json(path: Path, note: object = None) -> Rows:
    values = _json_values(path)
    first = list(itertools.islice(values, 2))
    if len(first) == 1 and (rows := _rows_inside(json.loads(first[0][1]), path)) is not None:
        values, first = ((-number, json.dumps(row, ensure_ascii=False)) for number, row in enumerate(rows, 1)), []
    for line, row in itertools.chain(first, values):
        if len(row) >= MAX_ROW_CHARACTERS:
            raise too_large(path, abs(line), MAX_ROW_CHARACTERS)
        yield line, row


def _rows_inside(document: object, path: Path) -> list[object] | None:
    """The rows of an object that is a whole table, as pandas and web services write them. None if it is one row."""
    if not isinstance(document, dict) or not document:
        return None
    parts = list(document.values())
    prompt = next((value for key, value in document.items() if key.strip().casefold() in PROMPT_COLUMNS), None)
    if isinstance(document.get("columns"), list) and _is_list_of(list, document.get("data")):
        return [dict(zip(document["columns"], cells, strict=True)) for cells in document["data"]]
    if _is_list_of(dict, parts) and (prompt is not None or all(key.isdecimal() for part in parts for key in part)):
        labels = dict.fromkeys(label for column in parts for label in column)
        return [{name: column.get(label) for name, column in document.items()} for label in labels]
    tables = [key for key, value in document.items() if _is_list_of(dict, value) and "role" not in value[0]]
    if prompt is None and len(tables) > 1:
        raise UserError(f"{path} has rows under {' and '.join(tables):.200}; save those that you want as a file")
    if prompt is None and tables:
        return document[tables[0]]
    if (
        _is_list_of(list, parts)
        and len(set(map(len, parts))) == 1
        and not any(_is_list_of(dict, p) and "role" in p[0] for p in parts)
    ):
        return [dict(zip(document, cells, strict=True)) for cells in zip(*parts, strict=True)]
    return parts if len(parts) > 1 and _is_list_of(dict, parts) else None  # by their ids


def _is_list_of(kind: type, value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, kind) for item in value)


def _json_values(path: Path) -> Rows:
    """An array of objects, or objects one after another. `json` parses each in turn, so only one is held.

    Streaming parsers know no lines, and either refuse the NaN that Python writes or accept a missing comma. Reading
    the whole text first takes memory for twice the file.
    """
    with open_text(path) as file:
        decoder, text, at, line = json.JSONDecoder(), "", 0, 1
        opened, closed, rows, expects_comma = False, False, 0, False
        while True:
            start = found.start() if (found := _NOT_BLANK.search(text, at)) else len(text)
            line, at = line + text.count("\n", at, start), start
            if at == len(text):
                text, at = file.read(_CHUNK), 0
                if not text:
                    break
            elif text[at] == "[" and not opened and not rows:
                opened, at = True, at + 1
            elif text[at] == "]" and opened and not closed:
                closed, at = True, at + 1
            elif text[at] == "," and expects_comma and not closed:
                expects_comma, at = False, at + 1
            elif closed or expects_comma:
                raise UserError(f"{path} line {line} is not valid JSON (unexpected {text[at]!r}); correct it")
            else:
                limit = MAX_ROW_CHARACTERS if opened or rows else MAX_DOCUMENT_CHARACTERS
                try:
                    _, end = decoder.raw_decode(text, at)
                except (ValueError, RecursionError) as error:
                    if _may_continue(error, text) and (more := file.read(max(_CHUNK, len(text) - at))):
                        if len(text) - at >= limit:
                            raise too_large(path, line, limit) from None
                        text, at = text[at:] + more, 0
                        continue
                    line += text.count("\n", at, getattr(error, "pos", at))
                    cause = getattr(error, "msg", error)
                    raise UserError(f"{path} line {line} is not valid JSON ({cause}); correct it") from None
                check_decoded(row := text[at:end], path, line)
                yield line, row
                line, at, rows, expects_comma = line + row.count("\n"), end, rows + 1, opened
    if opened and not closed:
        raise UserError(f"{path} line {line}: the file ends before its list does; copy or write it again")


def _may_continue(error: Exception, text: str) -> bool:
    """Whether the error may come from the text ending where a chunk does."""
    return isinstance(error, json.JSONDecodeError) and ("Unterminated" in error.msg or error.pos > len(text) - 16)


READERS: dict[str, Callable[..., Rows]] = {
    **dict.fromkeys((".jsonl", ".ndjson"), _json_lines),
    **dict.fromkeys((".csv", ".tsv"), csv_rows),
    ".json": _json,
    ".xlsx": workbook_rows,
}
"""The reader for each ending. It takes the file, and a function to call with notes on how it was read."""
