"""Finding a user's function or class from its import path."""

import functools
import hashlib
import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from megatron_rl.errors import UserError, suggestion

_folders: list[Path] = []


def is_import_path(name: str) -> bool:
    return ":" in name or "." in name


def load_object(name: str, folder: Path) -> Any:
    """Resolve `file.py:name` (relative to `folder`), `package.module:name` or `package.module.name`."""
    if ":" not in name and name.endswith(".py"):
        raise UserError(f"{name} is only a file; add what to take from it, as in {name}:name")
    source, _, attribute = name.rpartition(":" if ":" in name else ".")
    path = folder / Path(source).expanduser()
    if source.endswith(".py") and not path.is_file():
        raise UserError(f"{name}: there is no file {path}; paths start from {folder}")
    try:
        module = _import_file(path.resolve()) if source.endswith(".py") else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise UserError(
            f"{name}: importing {source} raised {type(error).__name__}: {error}; fix or install it"
        ) from error
    found = getattr(module, attribute, None)
    if not callable(found):
        known = [key for key, value in vars(module).items() if callable(value)]
        hint = suggestion(attribute, known) if known else "define it"
        raise UserError(f"{name}: {source} has no function or class {attribute!r}; {hint}")
    return found


@functools.cache
def _import_file(path: Path) -> ModuleType:
    # Two environments may each have their own rewards.py, so the module is named for its whole path.
    name = f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    # Dataclasses and pickle look a module up by name, and the file may import its neighbours.
    sys.modules[name] = module
    _prefer_neighbours(path.parent)
    spec.loader.exec_module(module)
    return module


def _prefer_neighbours(folder: Path) -> None:
    """Two folders may each have a utils.py too. Installed packages still come first."""
    others = [str(other) for other in _folders if other != folder]
    for name, module in list(sys.modules.items()) if others else ():
        top, file = name.partition(".")[0], vars(module).get("__file__") if isinstance(module, ModuleType) else None
        is_anothers = file and any(str(file).startswith(os.path.join(other, top)) for other in others)
        if is_anothers and ((folder / f"{top}.py").is_file() or (folder / top / "__init__.py").is_file()):
            del sys.modules[name]
    sys.path[:] = own_search_path()
    _folders[:] = [folder, *(other for other in _folders if other != folder)]
    sys.path += map(str, _folders)


def own_search_path() -> list[str]:
    """`sys.path` without the folders that were added for users' files."""
    path = sys.path[::-1]
    for folder in map(str, _folders):
        if folder in path:
            path.remove(folder)
    return path[::-1]
