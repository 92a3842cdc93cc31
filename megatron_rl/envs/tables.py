"""A dataset's rows, wherever they come from. The `datasets` library holds them on disk, for all ranks to share."""

import bisect
import contextlib
import ctypes
import itertools
import json
import mmap
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_rl.digests import digest
from megatron_rl.endpoints import raise_if_outage
from megatron_rl.envs.row_cache import cached, file_digest, stamp
from megatron_rl.envs.spreadsheets import Rows
from megatron_rl.envs.text_files import READERS
from megatron_rl.errors import UserError, suggestion
from megatron_rl.jsonl import parse_object
from megatron_rl.rollout import Row

if TYPE_CHECKING:
    import pyarrow as pa
    from datasets import Dataset

_BATCH_ROWS, _BATCH_BYTES = 2048, 2**26
_ROWS_FOR_A_FINGERPRINT = 256
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SHARD_NUMBER = re.compile(r"\d+(-of-\d+(-[0-9a-f]{8,})?)?|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_LISTS_FILES = re.compile(rb"^\W*data_(files|dir):", re.M)
_SETS_THE_READER = re.compile(
    rb"^[ -]+(field|sep|delimiter|column_names|header|skiprows|encoding|columns|filters):", re.M
)
_MAPS = Path("/proc/self/maps")
_SMALL_BYTES = 2**24


class _MappedFiles:
    """Keeps a memory-mapped dataset out of the resident set, which job schedulers count against every rank.

    Linux maps megabytes around each row that is read, so a few hundred prompts would take in a whole file.
    """

    def __init__(self, dataset: "Dataset") -> None:
        self._table = dataset.data  # its mappings last as long as it does
        self._regions: list[tuple[int, int]] = []
        if _MAPS.exists() and sum(Path(file["filename"]).stat().st_size for file in dataset.cache_files) > _SMALL_BYTES:
            ours = [buffer.address for chunk in self._table.column(0).chunks for buffer in chunk.buffers() if buffer]
            for line in _MAPS.read_text(errors="replace").splitlines():
                span, permissions, _, _, inode, *_ = line.split()
                start, stop = (int(address, 16) for address in span.split("-"))
                # Only a read-only mapping of a file: any other would lose its content.
                if "w" not in permissions and inode != "0" and any(start <= address < stop for address in ours):
                    self._regions.append((start, stop - start))
            self._madvise = ctypes.CDLL(None).madvise

    def release(self) -> None:
        """The pages stay in the system's cache, and come back when they are read."""
        for start, size in self._regions:
            self._madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


class Table:
    def __init__(
        self, name: str, dataset: "Dataset", file_digest: str | None = None, notes: Sequence[str] = ()
    ) -> None:
        self._file_digest = file_digest
        self._folder = Path(name).parent if Path(name).is_file() else Path(name)
        self.name, self._dataset, self._files = name, dataset, _MappedFiles(dataset)
        self.notes = notes
        """What the user should hear of how the table was read."""
        self._files.release()
        _leave_images_encoded(dataset.info.features)

    def folder(self, index: int) -> Path:
        """Where the paths in this row start."""
        return self._folder

    def is_padded(self, index: int) -> bool:
        """Whether this row has None for every key that only other rows have, at any depth."""
        return True

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Row:
        row = self._dataset[index]
        self._files.release()
        return row

    def where(self, index: int) -> str:
        return f"{self.name} row {index + 1}"

    def fingerprint(self) -> str:
        """A digest of a file's every byte, or of a saved or Hub dataset's size and rows from end to end."""
        sampled = [*range(0, len(self), -(-len(self) // _ROWS_FOR_A_FINGERPRINT)), len(self) - 1]
        return self._file_digest or digest([len(self), *(self[index] for index in sampled)])

    def cache_key(self) -> object:
        """A key that is quick to get, and equal only for equal rows."""
        return [self._dataset._fingerprint, *(stamp(Path(file["filename"])) for file in self._dataset.cache_files)]

    def scan(self, rows: range, columns: Collection[str]) -> Iterator[Row]:
        """The rows in order. Columns that are not asked for may be left out."""
        for batch in self._batches(rows, [name for name in self._dataset.column_names if name in columns]):
            yield from (dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True))

    def _batches(self, rows: range, columns: list[str]) -> Iterator[dict[str, list[Any]]]:
        size = _batch_rows(len(self), self._dataset.data.nbytes)
        for batch in self._dataset.select(rows).select_columns(columns).iter(size):
            self._files.release()
            yield batch


class _TextTable(Table):
    """The dataset holds each row's line number and its JSON, so that every value comes back as it was written."""

    def is_padded(self, index: int) -> bool:
        return False

    def __getitem__(self, index: int) -> Row:
        stored = super().__getitem__(index)
        return parse_object(stored["json"], self.name, abs(stored["line"]))

    def where(self, index: int) -> str:
        line = self._dataset[index]["line"]
        return f"{self.name} line {line}" if line > 0 else f"{self.name} row {-line}"

    def scan(self, rows: range, columns: Collection[str]) -> Iterator[Row]:
        for batch in self._batches(rows, ["line", "json"]):
            yield from map(parse_object, batch["json"], itertools.repeat(self.name), map(abs, batch["line"]))


class _Joined(Table):
    """Rows of several tables, one after another."""

    def __init__(self, name: str, parts: Sequence[tuple[Table, range]], root: Path | None = None) -> None:
        self.name, self._parts, self._root = name, parts, root
        self.notes = list(dict.fromkeys(note for part, _ in parts for note in part.notes))
        self._starts = [0, *itertools.accumulate(len(rows) for _, rows in parts)]

    @classmethod
    def of(cls, name: str, tables: Sequence[Table], root: Path | None = None) -> "_Joined":
        return cls(name, [(table, range(len(table))) for table in tables], root)

    def _find(self, index: int) -> tuple[Table, int]:
        """The table that holds this row, and the row's index there."""
        place = bisect.bisect_right(self._starts, index) - 1
        part, rows = self._parts[place]
        return part, rows[index - self._starts[place]]

    def folder(self, index: int) -> Path:
        part, row = self._find(index)
        return self._root or part.folder(row)

    def is_padded(self, index: int) -> bool:
        part, row = self._find(index)
        return part.is_padded(row)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Row:
        part, row = self._find(index)
        return part[row]

    def where(self, index: int) -> str:
        part, row = self._find(index)
        return part.where(row)

    def fingerprint(self) -> str:
        return digest([(part.fingerprint(), rows.start, rows.stop) for part, rows in self._parts])

    def cache_key(self) -> object:
        return [(part.cache_key(), rows.start, rows.stop) for part, rows in self._parts]

    def scan(self, rows: range, columns: Collection[str]) -> Iterator[Row]:
        for (part, whole), start in zip(self._parts, self._starts, strict=False):
            if own := whole[max(0, rows.start - start) : max(0, rows.stop - start)]:
                yield from part.scan(own, columns)


def open_table(source: str | list[str], folder: Path, config: str | None = None, split: str | None = None) -> Table:
    """`source` is a file or folder, relative to `folder`, or else a dataset's name on the Hub; or a list of those."""
    import datasets  # slow, and `megatron-rl score` has no use for it

    datasets.disable_progress_bars()
    if isinstance(source, list):
        return _Joined.of(" and ".join(source), [open_table(each, folder, config, split) for each in source])
    path = folder / Path(source).expanduser()
    if not path.exists() and (_is_data_file(path) or not _HUB_NAME.fullmatch(source)):
        raise UserError(f"cannot read {path}: there is no such file or folder; give a path, or a Hub name like a/b")
    if path.is_file() and not _is_data_file(path):
        raise UserError(f"{path} has an unknown ending; use one of {', '.join(READERS)} or .parquet")
    name = str(path) if path.exists() else source
    with _explained(name, is_local=path.exists()):
        if path.is_file():
            table = _open_file(path, split)
        elif (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
            dataset = datasets.load_from_disk(name)
            dataset = _one_split(name, dataset, split) if isinstance(dataset, dict) else dataset
            table = Table(name, dataset.with_format(None))  # it remembers a format, such as torch
        elif path.is_dir():
            table = _open_folder(path, config, split)
        else:
            table = as_the_library_reads(name, config, split)
    if not len(table):
        raise UserError(f"{name} has no rows; add some")
    return table


def as_the_library_reads(name: str, config: str | None, split: str | None) -> Table:
    import datasets

    return Table(name, datasets.load_dataset(name, config, split=split or "train"))


def has_splits(source: str | list[str], folder: Path) -> bool:
    """Whether `split` can choose a part of the source. A workbook's splits are its sheets."""
    if isinstance(source, list):
        return any(has_splits(each, folder) for each in source)
    path = folder / Path(source).expanduser()
    return _suffix(path) == ".xlsx" or not (path.is_file() or (path / "state.json").is_file())


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _is_data_file(path: Path) -> bool:
    return _suffix(path) in (*READERS, ".parquet")


def _one_split[T](name: str, splits: dict[str, T], split: str | None) -> T:
    if (split or "train") not in splits:
        raise UserError(f"{name} has no split {split or 'train'!r}; {suggestion(split, splits)}")
    return splits[split or "train"]


def _open_folder(folder: Path, config: str | None, split: str | None) -> Table:
    """The library says which files make a split, and reads those that only it can."""
    import datasets

    found = [path for path in folder.rglob("[!~.]*") if _is_data_file(path)]
    if len(found) == 1 and found[0].suffix == ".xlsx":  # the library reads no workbooks
        return _open_file(found[0], split)
    card = (folder / "README.md").read_bytes() if (folder / "README.md").is_file() else b""
    splits = datasets.load_dataset_builder(str(folder), config).config.data_files
    names = [part.strip().partition("[")[0] for part in (split or "train").split("+")]  # such as train[:100]+test
    files = {name: list(map(Path, _one_split(str(folder), splits, name))) for name in names}
    if _SETS_THE_READER.search(card) or not all(_is_data_file(file) for own in files.values() for file in own):
        return as_the_library_reads(str(folder), config, split)
    if "train" in files and not _LISTS_FILES.search(card):
        _check_all_are_for_training(folder, files["train"])
    tables = {
        name: _Joined.of(str(folder), [_open_file(file, None) for file in own], folder) for name, own in files.items()
    }
    pieces = datasets.ReadInstruction.from_spec(split or "train").to_absolute({n: len(t) for n, t in tables.items()})
    return _Joined(str(folder), [(tables[each.splitname], range(each.from_, each.to)) for each in pieces], folder)


def _check_all_are_for_training(folder: Path, files: list[Path]) -> None:
    """Where no name says "train" or "test", the library takes every file for training, a held-out one too."""
    names = [
        str(file).removeprefix(str(folder.absolute())).removeprefix(str(folder.resolve())).lower() for file in files
    ]
    are_named = all("train" in name and not re.search("held|holdout", name) for name in names)
    if not are_named and len({_SHARD_NUMBER.sub("0", name) for name in names}) > 1:
        raise UserError(
            f"{folder} holds {', '.join(file.name for file in files):.200}, and all would be rows of its train split; "
            "name the file that you mean, or list several"
        )


def _open_file(path: Path, sheet: str | None) -> Table:
    """Opens the file's copy in the library's cache, which is written a batch at a time."""
    import datasets
    import pyarrow as pa

    content, suffix, notes = file_digest(path), _suffix(path), list[str]()
    options = {"sheet": sheet} if suffix == ".xlsx" else {}

    def notes_file() -> Path:
        return cached([content, suffix, options, "notes"], ".json", lambda target: target.write_text(json.dumps(notes)))

    def write(target: Path) -> None:
        schema, batches = _record_batches(path, lambda: READERS[suffix](path, notes.append, **options))
        with pa.OSFile(str(target), "wb") as sink, pa.ipc.new_stream(sink, schema) as writer:
            for batch in batches:
                writer.write_batch(batch)
        notes_file()

    dataset = datasets.Dataset.from_file(str(cached([content, suffix, options], ".arrow", write)))
    notes = json.loads(notes_file().read_text())
    content = digest([content, sheet]) if options else content
    return (_TextTable if suffix in READERS else Table)(str(path), dataset, content, [f"{path} {n}" for n in notes])


def _leave_images_encoded(feature: object) -> None:
    """The library would decode images as it reads a batch, and could not say in which row one is damaged."""
    import datasets

    if isinstance(feature, datasets.Image):
        feature.decode = False
    elif isinstance(feature, dict | list):
        for inner in feature.values() if isinstance(feature, dict) else feature:
            _leave_images_encoded(inner)
    elif hasattr(feature, "feature"):
        _leave_images_encoded(feature.feature)


def _batch_rows(rows: int, total_bytes: int) -> int:
    """How many rows to read at once: fewer if they are large, as with images."""
    return max(1, min(_BATCH_ROWS, _BATCH_BYTES * rows // max(1, total_bytes)))


def _record_batches(path: Path, read: Callable[[], Rows]) -> tuple["pa.Schema", Iterator["pa.RecordBatch"]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    if _suffix(path) == ".parquet":  # the library would hold a whole row group, which is often the whole file
        file = pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
        total = sum(file.metadata.row_group(group).total_byte_size for group in range(file.num_row_groups))
        return file.schema_arrow, file.iter_batches(_batch_rows(file.metadata.num_rows, total), use_threads=False)
    schema = pa.schema({"line": pa.int64(), "json": pa.large_string()})
    batches = itertools.batched(read(), _BATCH_ROWS)
    return schema, (pa.record_batch(list(map(list, zip(*rows, strict=True))), schema) for rows in batches)


@contextlib.contextmanager
def _explained(name: str, is_local: bool) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the library passes on those of Arrow, the Hub's client and the file system
        if not is_local:
            raise_if_outage(error, f"the dataset {name}")
        cause = error.__cause__ if type(error).__name__ == "DatasetGenerationError" else error
        fix = (
            "check the file, and that HF_DATASETS_CACHE names a writable folder with room for a copy"
            if is_local
            else "it is no local path either; check the name, or download the data and give its path"
        )
        raise UserError(f"cannot load the dataset {name} ({str(cause).strip()[:300]}); {fix}") from error
