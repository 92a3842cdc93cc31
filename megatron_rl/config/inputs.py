"""Python objects as files in a run's folder, which ranks, reward workers and the run's config.yaml can name.

Each file is named for its content, so equal objects give the same names in any process, and none replaces another.
"""

import contextlib
import functools
import hashlib
import inspect
import io
import json
import keyword
import os
import pickle
import re
import sys
import types
from collections.abc import Callable, Mapping
from pathlib import Path

import cloudpickle
import datasets
import pyarrow.parquet as pq
import yaml

from megatron_rl.config.file import flag_of, with_file_placed
from megatron_rl.config.options import MEGATRON_COMMON
from megatron_rl.digests import digest
from megatron_rl.envs import Agent, DatasetAgent, SFTAgent
from megatron_rl.errors import UserError
from megatron_rl.rewards.call import TRL_HELPERS
from megatron_rl.storage.files import write_atomically

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_DATA_FILE = re.compile(r".*\.((nd)?jsonl?|[ct]sv|parquet|xlsx|gz)", re.IGNORECASE)
_HELD_OUT_SPLITS = ("validation", "test")
_BATCH_ROWS = 1000
_ADDRESS, _RANDOM_ID = re.compile(r" at 0x[0-9a-f]+>"), re.compile(r"[0-9a-f]{32}")
_LOADER = '''\
"""Written by megatron_rl, to load the pickle of the same name: {stem}."""

import inspect as _inspect
import pickle as _pickle
import sys as _sys

with open(__file__.removesuffix(".py") + ".pkl", "rb") as _file:
    _sys.path += [_folder for _folder in _pickle.load(_file) if _folder not in _sys.path]
    _loaded = _pickle.load(_file)
'''
_CLASS = """
{name} = _loaded
if {name}.__module__ == "__main__":
    {name}.__module__ = __name__
"""
# A reward is offered what its source speaks of, and the pickle has no source. So this file stands in for it.
_FUNCTION = '''

{async_}def {name}(*args, **kwargs):
    """Its code speaks of: {words}."""
    return {await_}_loaded(*args, **kwargs)


{name}.__signature__ = _inspect.signature(_loaded)
'''


class Inputs:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.new_files: list[Path] = []
        """Those that no earlier call had written."""
        self.labels: dict[str, str] = {}
        """For messages: each file's path, and what the caller knows it as."""

    def take_environment(self, keywords: dict[str, object], only_evaluates: bool) -> Path | None:
        """Remove the keywords that describe an environment, and write its file. None if there are none."""
        if not keywords.keys() & {"dataset", "eval_dataset", "rewards", "agent_type", "agent_args"}:
            return None
        if "langrl_env_config" in keywords:
            raise UserError("dataset, rewards and agent_type stand for langrl_env_config; give those, or the file")
        kind, further = keywords.pop("agent_type", "DatasetAgent"), keywords.pop("agent_args", {})
        if not isinstance(further, Mapping):
            raise UserError("agent_args must be a mapping")
        usual = SFTAgent if kind == "SFTAgent" or keywords.get("rl_algorithm") == "sft" else DatasetAgent
        keys = set((kind if isinstance(kind, type) and issubclass(kind, Agent) else usual).keys())
        common_flags = " ".join(MEGATRON_COMMON).split()
        also_flags = {key for key in keys & keywords.keys() if flag_of(key) in common_flags}  # such as seed
        if unclear := sorted(also_flags - further.keys()):
            raise UserError(f"{unclear[0]} is both a flag and a key of agent_type; give the key in agent_args")
        keys -= also_flags
        given = {**further, **{key: keywords.pop(key) for key in list(keywords) if key in keys}}
        arguments = _with_splits_chosen({key: value for key, value in given.items() if value is not None})
        if "rewards" in arguments and not isinstance(arguments["rewards"], list | tuple):
            arguments["rewards"] = [arguments["rewards"]]
        if not _is_named(arguments.get("dataset", arguments.get("eval_dataset", ""))):
            arguments.setdefault("env_id", "dataset")  # by default it is the file's name, which holds a digest
        entry = {
            "agent_type": self._plain("agent_type", kind),
            "agent_args": {key: self._argument(key, arguments[key]) for key in sorted(arguments)},
            "evaluation_only": only_evaluates,
        }
        text = yaml.safe_dump([entry], sort_keys=False, allow_unicode=True)
        path = self._write(f"env-{digest(text)}.yaml", text.encode())
        self.labels = {f"{path} entry 1: ": "", str(path): "the environment", **self.labels}
        return path

    def store_callable(self, key: str, function: Callable[..., object]) -> str:
        """Returns `file.py:name`, relative to the folder."""
        name = _name_of(function)
        try:
            pickled, fingerprint = _pickled(function), _fingerprint(function)
        except Exception as error:  # whatever the objects that it refers to may raise
            raise UserError(
                f"{key}: {name} cannot be pickled for the run's processes ({error}); open connections, locks and "
                "files inside it, or keep it in a module"
            ) from error
        source = _users_source(function)
        stem = f"{name}-{digest([fingerprint, source])}"
        if isinstance(function, type) or key == "tools":  # a tool's own hints and docstring make its schema
            definition = _CLASS.format(name=name)
        else:
            is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
            words = [word for word in (*TRL_HELPERS, "Verdict") if word.encode() in pickled + source]
            definition = _FUNCTION.format(
                name=name,
                async_="async " if is_async else "",
                await_="await " if is_async else "",
                words=", ".join(words) or "nothing special",
            )
        search_path = pickle.dumps([os.path.abspath(folder) for folder in sys.path])
        self._write(f"{stem}.pkl", search_path + pickled).chmod(0o600)  # a closure may hold a key
        path = self._write(f"{stem}.py", (_LOADER.format(stem=stem) + definition).encode())
        self.labels |= {f"{path}:": "", f"{path.name}:": ""}
        return f"{path.name}:{name}"

    def _argument(self, key: str, value: object) -> object:
        if key in ("dataset", "eval_dataset"):
            return self._dataset(key, value)
        if key == "chat_template" and isinstance(value, str) and "{" not in value:
            value = Path(value)
        if key == "rewards" and isinstance(value, list | tuple):
            value = _with_distinct_names(value)
        return self._plain(key, value)

    def _plain(self, key: str, value: object) -> object:
        """What YAML can hold, with paths that do not depend on the working folder."""
        if isinstance(value, Mapping):
            return {name: self._plain(key, item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._plain(key, item) for item in value]
        if isinstance(value, os.PathLike):
            return str(Path(value).expanduser().absolute())
        if isinstance(value, str):
            return with_file_placed(str(value), Path.cwd())
        if callable(value):
            return self.store_callable(key, value)
        if hasattr(value, "tolist"):
            return value.tolist()
        if value is None or isinstance(value, int | float):
            return value
        raise UserError(f"{key} holds a {type(value).__name__}; give text, numbers, lists, mappings or functions")

    def _dataset(self, key: str, data: object) -> object:
        if isinstance(data, str | os.PathLike):
            name = os.fspath(data)
            is_on_the_hub = _HUB_NAME.fullmatch(name) and not _DATA_FILE.fullmatch(name) and not os.path.exists(name)
            return name if is_on_the_hub else self._plain(key, Path(name))
        if isinstance(data, list | tuple) and _is_named(data):
            return [self._dataset(key, each) for each in data]
        if isinstance(data, datasets.Dataset) and data.format["type"] == "custom":  # a transform makes its rows
            data = list(data)
        if isinstance(data, list | tuple) and all(isinstance(row, dict) for row in data):
            content, suffix = _rows_as_file(key, list(data))
        elif isinstance(data, datasets.Dataset):
            content, suffix = _as_parquet(data), ".parquet"
        else:
            raise UserError(f"{key} must be a datasets.Dataset, a list of dicts, a path or a name on the Hub")
        if not len(data):
            raise UserError(f"{key} has no rows; add some")
        path = self._write(f"data-{hashlib.sha256(content).hexdigest()[:16]}{suffix}", content)
        self.labels |= {f"{path} line ": f"{key} row ", str(path): key}
        return path.name

    def _write(self, name: str, content: bytes) -> Path:
        path = self._folder / name
        if not path.exists():
            self.new_files.append(path)
        elif path.read_bytes() == content:  # a dataset's caches go by its time stamp
            return path
        try:
            write_atomically(path, content)
        except OSError as error:
            raise UserError(f"cannot write {path}: {error.strerror}; choose another rl_output_dir") from None
        return path


def _is_named(data: object) -> bool:
    """Whether it is a path or a name on the Hub, or a list of those."""
    items = data if isinstance(data, list | tuple) and data else [data]
    return all(isinstance(item, str | os.PathLike) for item in items)


def _with_splits_chosen(arguments: dict[str, object]) -> dict[str, object]:
    """With one split in place of a `DatasetDict`. Its validation or test split is held out, unless other rows are."""
    arguments, whole = dict(arguments), arguments.get("dataset")
    if isinstance(whole, datasets.DatasetDict) and not arguments.keys() & {"eval_dataset", "hold_out"}:
        others = whole.keys() - {arguments.get("split")}
        if "eval_split" in arguments or others & set(_HELD_OUT_SPLITS):
            arguments["eval_dataset"] = datasets.DatasetDict({name: whole[name] for name in sorted(others)})
    for key, split_key, usual in (("dataset", "split", ("train",)), ("eval_dataset", "eval_split", _HELD_OUT_SPLITS)):
        if isinstance(splits := arguments.get(key), datasets.DatasetDict):
            name = arguments.pop(split_key, next((each for each in usual if each in splits), usual[-1]))
            if name not in splits:
                raise UserError(f"{key} has no split {name!r}; set {split_key} to one of {', '.join(splits)}")
            arguments[key] = splits[name]
    return arguments


def _rows_as_file(key: str, rows: list[dict[str, object]]) -> tuple[bytes, str]:
    """JSON Lines keep rows of any shape as they are. Parquet is for what JSON cannot hold, such as images."""
    with contextlib.suppress(TypeError):
        return "".join(json.dumps(row) + "\n" for row in rows).encode(), ".jsonl"
    columns = {name: [row.get(name) for row in rows] for name in dict.fromkeys(name for row in rows for name in row)}
    try:
        return _as_parquet(datasets.Dataset.from_dict(columns)), ".parquet"
    except (TypeError, ValueError, OverflowError) as error:
        raise UserError(f"{key} holds what neither JSON nor Arrow can ({error!s:.200}); convert it") from error


def _as_parquet(dataset: datasets.Dataset) -> bytes:
    file = io.BytesIO()
    with pq.ParquetWriter(file, dataset.features.arrow_schema) as writer:
        for batch in dataset.with_format("arrow").iter(_BATCH_ROWS):
            writer.write_table(batch.combine_chunks())  # equal rows give equal bytes, however they were put together
    return file.getvalue()


def _inner(function: object) -> object:
    while isinstance(function, functools.partial):
        function = function.func
    return function


def _name_of(function: object) -> str:
    inner = _inner(function)
    name = str(getattr(function, "__name__", None) or getattr(inner, "__name__", type(inner).__name__))
    return name if name.isidentifier() and not keyword.iskeyword(name) and not name.startswith("__") else "reward"


def _with_distinct_names(rewards: list[object] | tuple[object, ...]) -> list[object]:
    """Lambdas, and closures from one factory, share a name. The second becomes name_2."""
    entries, seen = [], []
    for reward in rewards:
        entry = reward if isinstance(reward, Mapping) else {"function": reward}
        if callable(entry.get("function")) and "name" not in entry:
            seen.append(name := _name_of(entry["function"]))
            if seen.count(name) > 1:
                reward = {**entry, "name": f"{name}_{seen.count(name)}"}
        entries.append(reward)
    return entries


class _Pickler(cloudpickle.Pickler):
    """Keeps each function's file for tracebacks, where cloudpickle would write <dynamic-code>."""

    def reducer_override(self, value: object) -> object:
        if not isinstance(value, types.CodeType):
            return super().reducer_override(value)
        maker, arguments = self.dispatch_table[types.CodeType](value)
        return maker, tuple(value.co_filename if each == "<dynamic-code>" else each for each in arguments)


def _pickled(value: object) -> bytes:
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


class _Fingerprinter(cloudpickle.Pickler):
    """Writes what an object means, and not what differs between two processes. Nothing can load the result."""

    def persistent_id(self, value: object) -> object:
        if isinstance(value, str):  # as new bytes, or it would matter which equal strings are one object
            return _ADDRESS.sub("", value).encode(errors="replace")
        if isinstance(value, set | frozenset):
            return sorted(map(_fingerprint, value))
        if isinstance(value, types.CodeType):  # without its file and lines
            return value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_argcount
        return None

    def reducer_override(self, value: object) -> object:
        reduced = super().reducer_override(value)
        if reduced is NotImplemented or len(reduced) < 3:  # by its name
            return reduced
        maker, arguments, (attributes, slots), *_ = reduced
        slots.pop("_cloudpickle_submodules", None)  # those that happen to be imported
        if isinstance(value, types.FunctionType):  # the other arguments hold its file's path
            return maker, (value.__code__,), (attributes, slots)
        kept = tuple(each for each in arguments if not (isinstance(each, str) and _RANDOM_ID.fullmatch(each)))
        return maker, kept, (attributes, slots)


def _fingerprint(value: object) -> str:
    _Fingerprinter(file := io.BytesIO()).dump(value)
    return digest(file.getvalue())


def _users_source(function: object) -> bytes:
    """A function from a module is pickled by its name alone."""
    module = sys.modules.get(getattr(_inner(function), "__module__", None) or "")
    file = getattr(module, "__file__", None)
    if module is None or module.__name__.partition(".")[0] in ("__main__", "megatron_rl") or not file:
        return b""
    return Path(file).read_bytes() if Path(file).is_file() else b""
