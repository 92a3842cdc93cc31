"""The `megatron-rl` commands of a shell script, caught by a stand-in that only writes them down."""

import contextlib
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from megatron_rl.errors import UserError
from megatron_rl.jsonl import read_jsonl
from megatron_rl.preflight.launching import running

_RECORDER = """
import json, os, sys
call = {"words": sys.argv[2:], "folder": os.getcwd(), "variables": dict(os.environ)}
print(json.dumps(call), file=open(sys.argv[1], "a"))
"""
# With any of these, the real job would start, out of the stand-in's reach.
_LAUNCHES = re.compile(
    r"\b(torchrun|torch\.distributed\.run|srun|sbatch|mpirun|train_rl\.py|local\.sh|uv run|conda run|uvx)\b"
    r"|-m\s+megatron_rl|/megatron-rl(?![\w/.-])|\bPATH=|\bactivate\b"
)


@dataclass(frozen=True)
class Call:
    words: list[str]
    """From the command's name on, such as `train`."""
    folder: str
    variables: dict[str, str]
    """The script's working folder and environment at that point."""


@contextlib.contextmanager
def calls_of(script: Path, more: Sequence[str], folder: Path, seconds: float = 600) -> Iterator[list[Call]]:
    """Runs the script with `more` as its arguments. What it leaves running, such as a server, ends with the block."""
    try:
        text = script.read_text(errors="replace")
    except OSError as error:
        raise UserError(
            f"cannot read the recipe {script} ({error.strerror}); give a script, or train's flags"
        ) from None
    code = re.sub(r"(?m)(^|\s)#.*", "", text)
    if found := _LAUNCHES.search(code):
        raise UserError(
            f"{script} has {found[0]}, and so might start the real job; give a script of one rank's command"
        )
    if "megatron-rl" not in code:
        hint = "pass it as --config" if script.suffix in (".yaml", ".yml") else "give one that does, or train's flags"
        raise UserError(f"{script} is no script that runs megatron-rl train; {hint}")
    record, log, stand_in = folder / "calls.jsonl", folder / "recipe.txt", folder / "megatron-rl"
    record.write_text("")
    stand_in.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-IS", "-c", _RECORDER, str(record)])} "$@"\n')
    stand_in.chmod(0o755)
    shell = [] if text.startswith("#!") and os.access(script, os.X_OK) else ["bash"]
    command = [*shell, str(script.absolute()), *more]
    with running(command, log, os.environ | {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}) as process:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(seconds)
        stand_in.unlink()
        calls = [Call(**call) for _, call in read_jsonl(record)]
        record.unlink()  # the environment may hold keys
        if process.returncode != 0:
            ending = "did not end" if process.returncode is None else f"ended with status {process.returncode}"
            last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
            raise UserError(f"{script} {ending} ({last_line:.200}); correct it, or give train's flags")
        if more and more[0].startswith("--") and not any(set(more) <= set(call.words) for call in calls):
            raise UserError(f'{script} does not pass on {shlex.join(more)}; end its command with "$@"')
        yield calls
