"""CSV files and Excel workbooks as rows: where the table starts, which rows are data, and which cells are numbers."""

import contextlib
import csv
import datetime
import functools
import itertools
import json
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_rl.envs.layouts import PROMPT_COLUMNS, as_text
from megatron_rl.errors import UserError, suggestion
from megatron_rl.jsonl import MAX_ROW_CHARACTERS, open_bytes, read_lines

MAX_WORKBOOK_BYTES = 2**30
"""The limit on a workbook's unpacked size."""
_ROWS_ABOVE_A_HEADER = 20
_BYTES_FOR_AN_ENCODING = 2**24
# Among all code pages, a few accents would be guessed wrongly as often as not.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,17})(\.[0-9]+)?")
_DECIMAL_COMMA = re.compile(r"-?(?:[0-9]+|[1-9][0-9]{0,2}(?:\.[0-9]{3})+),[0-9]+ ?%?")
_THOUSANDS_COMMA = re.compile(r"-?[1-9][0-9]{0,2},[0-9]{3}")
_POINT_OR_LIST = re.compile(r"-?[0-9]*\.[0-9]+|-?[0-9]+(?:, ?-?[0-9]+)+")
_TOTAL = re.compile(r"(?:(?:grand |sub-?)?totals?|sum|summe|gesamt|totale|totaal|average|合计|总计)\W*", re.I)
_FIGURE = re.compile(r"[-$€£]{0,2} ?\d+(?:[.,\s]\d+)* ?[%€]?|=[A-Z]+\(.*\)")

type Record = tuple[int, list[str]]
"""A row's number, and its cells."""
type Rows = Iterator[tuple[int, str]]
"""Each row's line number, or minus its number where rows have no lines; and the row as JSON."""
type Note = Callable[[str], None]


def csv_rows(path: Path, note: Note) -> Rows:
    import chardet

    with open_bytes(path) as file:
        sample = file.read(_BYTES_FOR_AN_ENCODING)
    encoding = chardet.detect(sample, max_bytes=len(sample) + 1, include_encodings=_ENCODINGS)["encoding"] or "utf-8"
    if not encoding.lower().startswith("utf"):
        if words := re.search(rb"[ -~]{0,20}[^\0-\x7f].{0,20}", sample):
            example = words[0].decode(encoding, "replace").strip()
            note(f"is not UTF-8, and is read as {encoding}; if {example!r} is not what it says, save it as UTF-8")
        else:  # a sample in ASCII says nothing of the rest
            encoding = "utf-8"
    dialect = _Dialect.of(path, encoding, note)
    return _rows(dialect.records, f"{path} line", note, dialect.separator)


def workbook_rows(path: Path, note: Note, sheet: str | None = None) -> Rows:
    import openpyxl

    with zipfile.ZipFile(path) as archive:
        if sum(part.file_size for part in archive.infolist()) > MAX_WORKBOOK_BYTES:
            raise UserError(f"{path} unpacks to more than {MAX_WORKBOOK_BYTES >> 30} GiB; save the sheet as CSV")
    with (
        warnings.catch_warnings(action="ignore"),  # of styles and extensions that it does not keep
        contextlib.closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book,
    ):
        sheets = {each.title: functools.partial(_sheet_records, each) for each in book.worksheets}
        if sheet is None:
            headers = {name: _header(records()) for name, records in sheets.items()}
            filled = [name for name, (_, header) in headers.items() if header]
            sheet, *others = [name for name in filled if _names_a_prompt(headers[name][1])] or filled or sheets
            if others and filled:
                raise UserError(f"{path} has the sheets {', '.join([sheet, *others]):.200}; name one with split")
        if sheet not in sheets:
            raise UserError(f"{path} has no sheet {sheet!r}; {suggestion(sheet, sheets)}")
        yield from ((-number, row) for number, row in _rows(sheets[sheet], f"{path} row", note, None))


def _sheet_records(sheet: Any) -> Iterator[Record]:
    sheet.reset_dimensions()  # some programs declare too few rows
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        if any(map(str.strip, cells := list(map(_cell_text, values)))):
            yield number, cells


def _cell_text(value: object) -> str:
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(value, datetime.time):
        return value.isoformat().removesuffix(":00").removeprefix("0")
    return "" if value is None else str(as_text(value))


@dataclass(frozen=True)
class _Dialect:
    path: Path
    encoding: str
    separator: str
    skipped: int = 0
    """Lines before the first that may be a row."""
    has_quotes: bool = True

    @classmethod
    def of(cls, path: Path, encoding: str, note: Note) -> "_Dialect":
        """The header decides, since sniffers are misled by titles, and split a lone column at its punctuation."""
        lines = read_lines(path, MAX_ROW_CHARACTERS, encoding)
        number, first = next(((number, line) for number, line in lines if line.strip()), (1, ""))
        if hint := re.fullmatch(r"sep=(.)\s*", first):  # Excel's
            return cls(path, encoding, hint[1], number)
        separators = "\t" if ".tsv" in path.name.lower() else ",;\t|"
        best = max((cls(path, encoding, separator) for separator in separators), key=cls._fit)
        if best.separator == "\t":
            # Most programs write tabs with no quoting, and a cell may then open with a quotation mark of its own.
            plain = cls(path, encoding, "\t", has_quotes=False)
            if (count := plain._even_rows()) and count != (rows := best._even_rows()):
                if rows is None:
                    return plain
                note(
                    f"has {rows} rows, as quotation marks join some of its {count} lines; "
                    "if they are text, use JSON Lines"
                )
        return best

    def records(self, strict: bool = True) -> Iterator[Record]:
        lines = read_lines(self.path, MAX_ROW_CHARACTERS, self.encoding)
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
        reader = csv.reader(
            (line for number, line in lines if number > self.skipped),
            delimiter=self.separator,
            quoting=csv.QUOTE_MINIMAL if self.has_quotes else csv.QUOTE_NONE,
            strict=strict,
            skipinitialspace=True,
        )
        line = self.skipped + 1
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield line, cells
                line = self.skipped + reader.line_num + 1
        except csv.Error as error:
            raise UserError(f"{self.path} line {line} is not valid CSV ({error}); check its quotes") from None

    def _fit(self) -> tuple[bool, bool, int]:
        """How much the file looks like a table with this separator."""
        records = self.records(strict=False)
        _, header = _header(top := list(itertools.islice(records, _ROWS_ABOVE_A_HEADER)))
        return _names_a_prompt(header), len(header) > 1 and len(top[-1][1]) == len(header), len(header)

    def _even_rows(self) -> int | None:
        """How many rows follow the header, if each has as many cells as it has."""
        try:
            start, header = _header(self.records())
            cell_counts = [len(cells) for line, cells in self.records() if line > start]
        except UserError:
            return None
        return len(cell_counts) if len(header) > 1 and set(cell_counts) == {len(header)} else None


def _names_a_prompt(cells: list[str]) -> bool:
    return any(cell.strip().casefold() in PROMPT_COLUMNS for cell in cells)


def _header(records: Iterator[Record] | list[Record]) -> Record:
    """The row that names the columns. Titles may stand above it, and fill fewer cells than it does."""
    top = list(itertools.islice(records, _ROWS_ABOVE_A_HEADER))
    filled = [sum(map(bool, map(str.strip, cells))) for _, cells in top]
    is_fullest_so_far = [
        count == 1 == max(filled) or count > max(filled[:at], default=0) for at, count in enumerate(filled)
    ]
    named = (each for each, fits in zip(top, is_fullest_so_far, strict=True) if fits and _names_a_prompt(each[1]))
    wide = (each for each, count in zip(top, filled, strict=True) if count > 1)
    line, cells = next(itertools.chain(named, wide, top), (1, []))
    return line, [cell.strip() for cell in cells]


def _is_total(cells: list[str]) -> bool:
    first, *figures = (cell for cell in map(str.strip, cells) if cell)
    return bool(_TOTAL.fullmatch(first)) and len(cells) > 1 and all(map(_FIGURE.fullmatch, figures))


def _rows(records: Callable[[], Iterator[Record]], place: str, note: Note, separator: str | None) -> Rows:
    """The rows below the header, with None for an empty cell. `separator` is None for a workbook."""
    start, header = _header(records())
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise UserError(f"{place} {start}: the header has {repeated[0]!r} twice; rename one")
    totals: set[int] = set()

    def data() -> Iterator[Record]:
        for line, cells in records():
            if line <= start or [cell.strip("\ufeff \t") for cell in cells] == header:  # joined files repeat it
                continue
            if _is_total(cells):
                totals.add(line)
            else:
                yield line, cells

    columns = [_Column(name) for name in header]
    for line, cells in data():
        for column, cell in zip(columns, cells, strict=False):
            column.see(cell.strip(), line)
    unit = place.rpartition(" ")[2]
    for column in columns:
        column.settle(separator, place, note)
    if totals:
        others = f", like {len(totals) - 1} more" if len(totals) > 1 else ""
        note(f"{unit} {min(totals)} holds totals, and is left out{others}")
    encode, named = json.JSONEncoder(ensure_ascii=False).encode, len(header) - header.count("")
    for line, cells in data():
        if (separator and len(cells) < named) or "".join(cells[len(header) :]).strip():
            raise UserError(
                f"{place} {line} has {len(cells)} cells and the header {len(header)}; every column needs a name in "
                "the header, and text that holds the separator needs quotes"
            )
        padded = itertools.chain(cells, itertools.repeat(""))
        yield (
            line,
            encode({each.name: each.value(cell) for each, cell in zip(columns, padded, strict=False) if each.name}),
        )


@dataclass
class _Column:
    """A column's cells so far. It holds numbers if that changes none of its cells' spelling."""

    name: str
    has_only_numbers: bool = True
    has_only_figures: bool = True
    """Whether each cell is a number, or would be if its comma is a decimal one."""
    has_points_or_lists: bool = False
    decimal: tuple[int, str] | None = None
    """The first cell like 2,5."""
    undecided: tuple[int, str] | None = None
    """The first cell like 1,250."""
    has_decimal_commas: bool = False

    def see(self, cell: str, line: int) -> None:
        if not cell:
            return
        if len(cell) > 40:
            self.has_only_numbers = self.has_only_figures = False
        elif "," in cell and _DECIMAL_COMMA.fullmatch(cell):
            self.has_only_numbers = False
            if _THOUSANDS_COMMA.fullmatch(cell):
                self.undecided = self.undecided or (line, cell)
            else:
                self.decimal = self.decimal or (line, cell)
        else:
            self.has_points_or_lists = self.has_points_or_lists or bool(_POINT_OR_LIST.fullmatch(cell))
            self.has_only_numbers = self.has_only_numbers and _is_number(cell)
            self.has_only_figures = self.has_only_figures and cell.removeprefix("-").isdecimal()

    def settle(self, separator: str | None, place: str, note: Note) -> None:
        """Spreadsheets use semicolons, or tabs, where numbers are written 2,5. Elsewhere that may list two values."""
        if self.decimal is None:
            if self.undecided and separator == ";" and self.has_only_figures:
                line, cell = self.undecided
                raise UserError(
                    f"{place} {line}: {cell} may have a decimal comma or a thousands one; "
                    "write it with a point, or bare"
                )
            return
        is_likely = separator == ";" or (separator == "\t" and not self.undecided)
        self.has_decimal_commas = is_likely and not self.has_points_or_lists
        if not (self.has_decimal_commas and separator == ";" and self.has_only_figures):
            line, cell = self.decimal
            number, values = _with_a_point(cell), cell.replace(",", ", ")
            reading, other = (number, values) if self.has_decimal_commas else (values, number)
            note(
                f"{place.rpartition(' ')[2]} {line}: {cell} in the column {self.name!r} may be one number or two, and "
                f"such cells are read as {reading}; if they mean {other}, write them so"
            )

    def value(self, cell: str) -> str | float | None:
        if not (bare := cell.strip()):
            return None
        if self.has_decimal_commas and _DECIMAL_COMMA.fullmatch(bare):
            cell = bare = _with_a_point(bare)
        is_number = self.has_only_numbers or (self.has_decimal_commas and self.has_only_figures and _is_number(bare))
        return json.loads(bare) if is_number else cell


def _with_a_point(cell: str) -> str:
    return cell.replace(".", "").replace(",", ".")


def _is_number(cell: str) -> bool:
    number = _NUMBER.fullmatch(cell)
    return number is not None and (number[1] is None or repr(float(cell)) == cell)
