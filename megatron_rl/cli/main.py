"""The `megatron-rl` command."""

import runpy
import sys
from pathlib import Path

import megatron_rl
from megatron_rl.cli import export
from megatron_rl.errors import suggestion

_USAGE = """usage: megatron-rl COMMAND [flags]

commands:
  train       train a model; see `megatron-rl train --help`
  export      convert a checkpoint to a Hugging Face folder; see `megatron-rl export --help`
  --version   print the version"""


def _train() -> None:
    # By its path, not by import: Megatron-LM has a train_rl.py too, which may come first on PYTHONPATH.
    runpy.run_path(str(Path(megatron_rl.__file__).parent.parent / "train_rl.py"))["main"]()


_COMMANDS = {
    "train": _train,
    "export": export.main,
    "--version": lambda: print(megatron_rl.__version__),
    "--help": lambda: print(_USAGE),
    "-h": lambda: print(_USAGE),
}


def main() -> None:
    command = sys.argv.pop(1) if len(sys.argv) > 1 else "--help"
    if command not in _COMMANDS:
        print(f"error: unknown command {command!r}; {suggestion(command, _COMMANDS)}", file=sys.stderr)
        sys.exit(2)
    _COMMANDS[command]()
