"""JSON Lines, JSON and CSV files as (line number, row as JSON).

The `datasets` library's own readers know no lines, and change answers: "007" becomes 7.0, "1e3" becomes 1000.0,
"None" goes missing and "2020-01-01" becomes a time.
"""

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from megatron_rl.errors import UserError
from megatron_rl.jsonl import check_decoded, open_text, read_lines, too_large

MAX_ROW_CHARACTERS = 2**24
_CHUNK = 2**20
_BLANK = re.compile(r"\s*")
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,17})(\.[0-9]+)?")
_COMMA_NUMBER = re.compile(r"(-?[0-9]+(,[0-9]+)?)?")

type Rows = Iterator[tuple[int, str]]


def _json_lines(path: Path) -> Rows:
    rows = ((number, line) for number, line in read_lines(path, MAX_ROW_CHARACTERS) if not line.isspace())
    for first in itertools.islice(rows, 1):
        yield from _json(path) if first[1].lstrip().startswith("[") else itertools.chain([first], rows)


def _json(path: Path) -> Rows:
    """An array of objects, or objects one after another, without holding more than one of them."""
    with open_text(path) as file:
        decoder, text, at, line = json.JSONDecoder(), "", 0, 1
        opened, closed, rows, expects_comma = False, False, 0, False
        while True:
            start = _BLANK.match(text, at).end()  # type: ignore[union-attr]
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
                try:
                    _, end = decoder.raw_decode(text, at)
                except (ValueError, RecursionError) as error:
                    if _may_continue(error, text) and (more := file.read(max(_CHUNK, len(text) - at))):
                        if len(text) - at >= MAX_ROW_CHARACTERS:
                            raise too_large(path, line, MAX_ROW_CHARACTERS) from None
                        text, at = text[at:] + more, 0
                        continue
                    line += text.count("\n", at, getattr(error, "pos", at))
                    cause = getattr(error, "msg", error)
                    raise UserError(f"{path} line {line} is not valid JSON ({cause}); correct it") from None
                if end - at >= MAX_ROW_CHARACTERS:
                    raise too_large(path, line, MAX_ROW_CHARACTERS)
                check_decoded(row := text[at:end], path, line)
                yield line, row
                line, at, rows, expects_comma = line + row.count("\n"), end, rows + 1, opened
    if opened and not closed:
        raise UserError(f"{path} line {line}: the file ends before its list does; copy or write it again")


def _may_continue(error: Exception, text: str) -> bool:
    """Whether the error may come from the text ending where a chunk does."""
    return isinstance(error, json.JSONDecodeError) and ("Unterminated" in error.msg or error.pos > len(text) - 16)


def _csv(path: Path) -> Rows:
    """A column holds numbers if that changes none of its cells' spelling. An empty cell is None."""
    records = _csv_records(path)
    line, header = next(records, (1, []))
    header = [name.strip() for name in header]
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise UserError(f"{path} line {line}: the header has {repeated[0]!r} twice; rename one")
    numeric = _columns_where(_is_number_or_empty, len(header), records)
    decimal_commas = _decimal_comma_columns(path, len(header)) if _separator(path)[0] == ";" else set()
    encode, named = json.JSONEncoder(ensure_ascii=False).encode, len(header) - header.count("")
    for line, cells in itertools.islice(_csv_records(path), 1, None):
        if len(cells) < named or "".join(cells[len(header) :]).strip():
            raise UserError(
                f"{path} line {line} has {len(cells)} cells and the header {len(header)}; the header must be the "
                "first row, and text that holds the separator needs quotes"
            )
        for index in decimal_commas & {*range(len(cells))}:
            cells[index] = cells[index].replace(",", ".")
        row = {
            name: None
            if not cell.strip()
            else json.loads(cell.strip())
            if index in numeric or (index in decimal_commas and _is_number_or_empty(cell))
            else cell
            for index, (name, cell) in enumerate(zip(header, cells, strict=False))
            if name
        }
        yield line, encode(row)


def _columns_where(holds: Callable[[str], object], count: int, records: Iterator[tuple[int, list[str]]]) -> set[int]:
    columns = set(range(count))
    for _, cells in records:
        columns -= {index for index in columns if index < len(cells) and not holds(cells[index].strip())}
        if not columns:
            break
    return columns


def _decimal_comma_columns(path: Path, count: int) -> set[int]:
    """Spreadsheets use semicolons where numbers are written 2,5."""
    columns = _columns_where(_COMMA_NUMBER.fullmatch, count, itertools.islice(_csv_records(path), 1, None))
    certain, unsure = set[int](), dict[int, str]()
    for line, cells in itertools.islice(_csv_records(path), 1, None if columns else 0):
        for index in (index for index in columns if index < len(cells) and "," in cells[index]):
            if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cells[index].strip()):
                unsure.setdefault(index, f"{path} line {line}: {cells[index].strip()}")
            else:
                certain.add(index)
    for index in unsure.keys() - certain:
        raise UserError(f"{unsure[index]} may have a decimal comma or a thousands one; write it with a point, or bare")
    return certain


def _is_number_or_empty(cell: str) -> bool:
    number = _NUMBER.fullmatch(cell)
    return not cell or (number is not None and (number[1] is None or repr(float(cell)) == cell))


def _separator(path: Path) -> tuple[str, int]:
    """The commonest in the header, and the number of lines before that."""
    lines = read_lines(path, MAX_ROW_CHARACTERS)
    number, first = next(((number, line) for number, line in lines if line.strip()), (1, ""))
    if hint := re.fullmatch(r"sep=(.)\s*", first):  # Excel's
        return hint[1], number
    return "\t" if ".tsv" in path.suffixes else max(",;\t|", key=re.sub(r'"[^"]*"', "", first).count), number - 1


def _csv_records(path: Path) -> Iterator[tuple[int, list[str]]]:
    separator, skipped = _separator(path)
    lines = (line for number, line in read_lines(path, MAX_ROW_CHARACTERS) if number > skipped)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=True)
    line = skipped + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path} line {line} is not valid CSV ({error}); check its quotes") from None


READERS: dict[str, Callable[[Path], Rows]] = {
    **dict.fromkeys((".jsonl", ".ndjson"), _json_lines),
    **dict.fromkeys((".csv", ".tsv"), _csv),
    ".json": _json,
}
