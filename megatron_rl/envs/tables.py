"""A dataset's rows, wherever they come from. The `datasets` library holds them on disk, for all ranks to share."""

import contextlib
import functools
import hashlib
import itertools
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from megatron_rl.digests import digest
from megatron_rl.envs.mapped_files import MappedFiles
from megatron_rl.envs.text_files import READERS
from megatron_rl.errors import UserError, suggestion
from megatron_rl.jsonl import parse_object

_BATCH_ROWS, _BATCH_BYTES = 2048, 2**26
_ROWS_FOR_A_FINGERPRINT = 256
_CACHE_FORMAT = 1  # raise this when a reader would give other rows
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")

type Row = dict[str, Any]


class Table:
    is_ragged = False
    """Whether rows may differ in their columns."""

    def __init__(self, name: str, dataset: Any, file_digest: str | None = None) -> None:
        self._file_digest = file_digest
        self.name, self._dataset, self._files = name, dataset, MappedFiles(dataset)
        self._files.release()
        _leave_images_encoded(dataset.info.features)

    @functools.cached_property
    def folder(self) -> Path:
        """Where the paths in its rows start."""
        return Path(self.name).parent if Path(self.name).is_file() else Path(self.name)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Row:
        row = self._dataset[index]
        self._files.release()
        return row

    def where(self, index: int) -> str:
        return f"{self.name} row {index + 1}"

    def fingerprint(self) -> str:
        """Of a file's every byte. Of a folder or a Hub dataset, its size and rows from end to end."""
        sampled = [*range(0, len(self), -(-len(self) // _ROWS_FOR_A_FINGERPRINT)), len(self) - 1]
        return self._file_digest or digest([len(self), *(self[index] for index in sampled)])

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

    is_ragged = True

    def __getitem__(self, index: int) -> Row:
        stored = super().__getitem__(index)
        return parse_object(stored["json"], self.name, stored["line"])

    def where(self, index: int) -> str:
        return f"{self.name} line {self._dataset[index]['line']}"

    def scan(self, rows: range, columns: Collection[str]) -> Iterator[Row]:
        for batch in self._batches(rows, ["line", "json"]):
            yield from map(parse_object, batch["json"], itertools.repeat(self.name), batch["line"])


def open_table(source: str, folder: Path, config: str | None = None, split: str | None = None) -> Table:
    """`source` is a file or folder, relative to `folder`, or else a dataset's name on the Hub."""
    import datasets  # slow, and `megatron-rl score` has no use for it

    datasets.disable_progress_bars()
    path = folder / Path(source).expanduser()
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    is_data_file = suffix in READERS or suffix == ".parquet"
    if not path.exists() and (is_data_file or not _HUB_NAME.fullmatch(source)):
        raise UserError(f"cannot read {path}: there is no such file or folder; give a path, or a Hub name like a/b")
    if path.is_file() and not is_data_file:
        raise UserError(f"{path} has an unknown ending; use one of {', '.join(READERS)} or .parquet")
    name = str(path) if path.exists() else source
    file_digest = None
    with _explained(name, is_local=path.exists()):
        if path.is_file():
            with path.open("rb") as file:
                file_digest = hashlib.file_digest(file, "sha256").hexdigest()[:32]
            cache = Path(datasets.config.HF_DATASETS_CACHE)
            dataset = datasets.Dataset.from_file(str(_as_arrow(path, file_digest, suffix, cache)))
        elif (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
            dataset = datasets.load_from_disk(name)
        else:
            dataset = datasets.load_dataset(name, config, split=split or "train")
    if isinstance(dataset, dict):
        if (split or "train") not in dataset:
            raise UserError(f"{name} has no split {split or 'train'!r}; {suggestion(split, dataset)}")
        dataset = dataset[split or "train"]
    if not len(dataset):
        raise UserError(f"{name} has no rows; add some")
    kind = _TextTable if path.is_file() and suffix in READERS else Table
    return kind(name, dataset.with_format(None), file_digest)  # a saved dataset remembers a format, such as torch


def has_splits(source: str, folder: Path) -> bool:
    path = folder / Path(source).expanduser()
    return not (path.is_file() or (path / "state.json").is_file())


def _leave_images_encoded(feature: Any) -> None:
    """The library would decode them as it reads a batch, and could not say in which row one is damaged."""
    if type(feature).__name__ == "Image":
        feature.decode = False
    elif isinstance(feature, dict | list):
        for inner in feature.values() if isinstance(feature, dict) else feature:
            _leave_images_encoded(inner)
    elif hasattr(feature, "feature"):
        _leave_images_encoded(feature.feature)


def _batch_rows(rows: int, total_bytes: int) -> int:
    """Fewer if they are large, as with images."""
    return max(1, min(_BATCH_ROWS, _BATCH_BYTES * rows // max(1, total_bytes)))


def _as_arrow(path: Path, file_digest: str, suffix: str, cache: Path) -> Path:
    """The file's copy in the library's cache, named for its content. One rank writes it, a batch at a time."""
    import pyarrow as pa
    from filelock import FileLock

    target = cache / "megatron_rl" / f"{file_digest}{suffix}.{_CACHE_FORMAT}.arrow"
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_suffix(f".{os.urandom(4).hex()}")  # locks need not hold between nodes
        with FileLock(target.with_suffix(".lock")), contextlib.ExitStack() as cleanup:
            cleanup.callback(partial.unlink, missing_ok=True)
            if not target.exists():
                schema, batches = _record_batches(path, suffix)
                with pa.OSFile(str(partial), "wb") as sink, pa.ipc.new_stream(sink, schema) as writer:
                    for batch in batches:
                        writer.write_batch(batch)
                partial.replace(target)
    return target


def _record_batches(path: Path, suffix: str) -> tuple[Any, Iterator[Any]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    if suffix == ".parquet":  # the library would hold a whole row group, which is often the whole file
        file = pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
        total = sum(file.metadata.row_group(group).total_byte_size for group in range(file.num_row_groups))
        return file.schema_arrow, file.iter_batches(_batch_rows(file.metadata.num_rows, total), use_threads=False)
    schema = pa.schema({"line": pa.int64(), "json": pa.large_string()})
    batches = itertools.batched(READERS[suffix](path), _BATCH_ROWS)
    return schema, (pa.record_batch(list(map(list, zip(*rows, strict=True))), schema) for rows in batches)


@contextlib.contextmanager
def _explained(name: str, is_local: bool) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the library passes on those of Arrow, the Hub's client and the file system
        cause = error.__cause__ if type(error).__name__ == "DatasetGenerationError" else error
        fix = (
            "check the file, and that HF_DATASETS_CACHE names a writable folder with room for a copy"
            if is_local
            else "it is no local path either; check the name, or download the data and give its path"
        )
        raise UserError(f"cannot load the dataset {name} ({str(cause).strip()[:300]}); {fix}") from error
