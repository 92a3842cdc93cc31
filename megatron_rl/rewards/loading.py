"""Finding a user's function from its name in an environment file."""

import functools
import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from megatron_rl.errors import UserError, suggestion


def load_function(name: str, folder: Path) -> Callable[..., Any]:
    """Resolve `file.py:function` (relative to `folder`) or `package.module:function`."""
    source, _, attribute = name.rpartition(":")
    if not source:
        raise UserError(f"unknown reward {name!r}; write it as file.py:function or package.module:function")
    path = folder / Path(source).expanduser()
    if source.endswith(".py") and not path.is_file():
        raise UserError(f"reward {name}: there is no file {path}; paths are relative to the environment file")
    try:
        module = _import_file(path.resolve()) if source.endswith(".py") else importlib.import_module(source)
    except Exception as error:
        raise UserError(
            f"reward {name}: importing {source} raised {type(error).__name__}: {error}; fix or install it"
        ) from error
    function = getattr(module, attribute, None)
    if not callable(function):
        known = [key for key, value in vars(module).items() if callable(value)]
        hint = suggestion(attribute, known) if known else "define it"
        raise UserError(f"reward {name}: {source} has no function {attribute!r}; {hint}")
    return function


@functools.cache
def _import_file(path: Path) -> ModuleType:
    # Two environments may each have their own rewards.py, so the module is named for its whole path.
    name = f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    # Dataclasses and pickle look a module up by name, and the file may import its neighbours.
    sys.modules.setdefault(name, module)
    sys.path.append(str(path.parent))
    spec.loader.exec_module(module)
    return module
