"""Finding a user's function or class from its import path."""

import functools
import hashlib
import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from megatron_rl.errors import UserError, suggestion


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
    sys.path.append(str(path.parent))
    spec.loader.exec_module(module)
    return module
