"""The `megatron-rl` command."""

import importlib
import signal
import sys

import megatron_rl
from megatron_rl.errors import suggestion
from megatron_rl.rehearsal.call_log import record_and_exit_if_asked

COMMANDS = {
    "train": "train a model",
    "plan": "show a job's memory and step time on given GPUs, or propose layouts",
    "rehearse": "run a job on CPUs with a shrunken model, and check its results",
    "diagnose": "say how a run failed, from which step, and how to go on",
    "check": "show what an environment file gives, and try its rewards on the gold answers",
    "score": "apply an environment's rewards to completions in a file",
    "eval": "measure a model's pass@k on held-out prompts",
    "report": "write one HTML page of runs' curves, time, groups and usual failures",
    "export": "convert a checkpoint to a Hugging Face folder",
    "examples": "write out the examples and the launch scripts",
    "doctor": "show versions, devices and the kernels that will be used",
    "preflight": "check gradients, generation and resuming on this machine and layout",
}


def main() -> None:
    record_and_exit_if_asked(sys.argv[1:])
    command = sys.argv.pop(1) if len(sys.argv) > 1 else "--help"
    if command == "--version":
        print(megatron_rl.__version__)
    elif command in ("--help", "-h"):
        print("usage: megatron-rl COMMAND [flags]\n\ncommands, each with its own --help:")
        for name, text in (COMMANDS | {"--version": "print the version"}).items():
            print(f"  {name:12}{text}")
    elif command in COMMANDS:
        try:
            importlib.import_module(f"megatron_rl.cli.{command}").main()
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)
    else:
        hint = suggestion(command, [*COMMANDS, "--version", "--help"])
        print(f"error: unknown command {command!r}; {hint}", file=sys.stderr)
        sys.exit(2)
