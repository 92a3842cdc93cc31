"""The `megatron-rl` command."""

import importlib
import runpy
import signal
import sys
from collections.abc import Callable
from pathlib import Path

import megatron_rl
from megatron_rl.config.file import CommandLine
from megatron_rl.config.options import evaluation_help
from megatron_rl.errors import suggestion

_USAGE = """usage: megatron-rl COMMAND [flags]

commands, each with its own --help:
  train       train a model
  check       show what an environment file gives, and try its rewards on the gold answers
  score       apply an environment's rewards to completions in a file
  eval        measure a model's pass@k on held-out prompts
  report      write one HTML page of runs' curves, time, groups and usual failures
  export      convert a checkpoint to a Hugging Face folder
  examples    write out the examples and the launch scripts
  doctor      show versions, devices and the kernels that will be used
  preflight   check gradients, generation and resuming on this machine and layout
  --version   print the version"""


def _train() -> None:
    # By its path, not by import: Megatron-LM has a train_rl.py too, which may come first on PYTHONPATH.
    runpy.run_path(str(Path(megatron_rl.__file__).parent.parent / "train_rl.py"))["main"]()


def _evaluate() -> None:
    """Training's own program, with no steps."""
    words = sys.argv[1:]
    if not words or {"-h", "--help"} & set(words):
        print(evaluation_help())
        return
    for index, word in enumerate(words):
        is_a_value = words[index - 1] in ("--langrl-env-config", "--config")
        is_positional = index == 0 or (word.endswith((".yaml", ".yml")) and not is_a_value)
        if is_positional and not word.startswith("-"):
            words.insert(index, "--langrl-env-config")
            break
    if CommandLine.read_if_sound(words).value("--rl-prompts-per-eval") is None:
        words.append("--rl-prompts-per-eval=-1")
    sys.argv[1:] = ["--skip-train", *words]
    _train()


def _imported_when_run(name: str) -> Callable[[], None]:
    return lambda: importlib.import_module(f"megatron_rl.{name}").main()


_COMMANDS = {
    "train": _train,
    "eval": _evaluate,
    **{
        name: _imported_when_run(f"cli.{name}") for name in ("check", "score", "report", "export", "examples", "doctor")
    },
    "preflight": _imported_when_run("preflight.command"),
    "--version": lambda: print(megatron_rl.__version__),
    "--help": lambda: print(_USAGE),
    "-h": lambda: print(_USAGE),
}


def main() -> None:
    command = sys.argv.pop(1) if len(sys.argv) > 1 else "--help"
    if command not in _COMMANDS:
        print(f"error: unknown command {command!r}; {suggestion(command, _COMMANDS)}", file=sys.stderr)
        sys.exit(2)
    try:
        _COMMANDS[command]()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
