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
from megatron_rl.rehearsal import call_log
from megatron_rl.rehearsal.shell import commands_in

# These start ranks, or start them where the variable that stops the entry points may not arrive.
_LAUNCHERS = """
    torchrun deepspeed accelerate ray srun sbatch salloc qsub bsub jsrun mpirun mpiexec ssh pdsh docker podman enroot
    singularity apptainer kubectl sky tmux screen sudo su uvx"""
_LAUNCHES = re.compile(
    rf"(?:\S*/)?({'|'.join(_LAUNCHERS.split())}|torch\.distributed\.(?:run|launch)|train_rl\.py|local\.sh|megatron_rl"
    r"|(?:uv|conda|mamba|micromamba) run|env (?:-i?|--ignore-environment)|(?<=/)megatron-rl)(?!\S)"
)
_WRITES = re.compile(
    r"(?:\S*/)?(rm|rmdir|unlink|shred|truncate|dd|mv|tee|rsync|scp|sftp|rclone|gsutil|azcopy|s5cmd|aws s3"
    r"|gcloud storage|(?:hf|huggingface-cli) upload\S*|git (?:-C \S+ )?push|wandb (?:sync|artifact put)|sed -i\S*"
    r"|curl(?= (?:.* )?(?:-T|--upload-file|-F|--form) )|find(?= .* (?:-delete|-exec (?:rm|mv))\b)|> .*)(?!\S)"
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
    """Runs the script with `more` as its arguments, and with no GPU. All but its `megatron-rl` commands really run.

    What it leaves running, such as a server, ends with the block.
    """
    try:
        text = script.read_bytes().decode(errors="replace")  # read_text would hide a carriage return
    except OSError as error:
        raise UserError(
            f"cannot read the recipe {script} ({error.strerror}); give a script, or train's flags"
        ) from None
    _check_text(script, text)
    record, log, launched = folder / "calls.jsonl", folder / "recipe.txt", folder / "launched.txt"
    record.write_text("")
    stand_ins = _write_stand_ins(folder / "stand-ins", record, launched)
    path = f"{stand_ins}{os.pathsep}{os.environ['PATH']}"
    variables = os.environ | {"PATH": path, call_log.VARIABLE: str(record), "CUDA_VISIBLE_DEVICES": ""}
    shell = [] if text.startswith("#!") and os.access(script, os.X_OK) else ["bash"]
    command = [*shell, str(script.absolute()), *more]
    with running(command, log, variables) as process:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(seconds)
        calls = [Call(**call) for _, call in read_jsonl(record)]
        record.unlink()  # the environment may hold keys
        if launched.exists():
            raise _starts_the_job(script, launched.read_text().strip())
        if process.returncode != 0:
            ending = "did not end" if process.returncode is None else f"ended with status {process.returncode}"
            last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
            raise UserError(f"{script} {ending} ({last_line:.200}); correct it, or give train's flags")
        if more and more[0].startswith("--") and not any(set(more) <= set(call.words) for call in calls):
            raise UserError(f'{script} does not pass on {shlex.join(more)}; end its command with "$@"')
        yield calls


def _check_text(script: Path, text: str) -> None:
    commands = list(commands_in(text))
    if found := next(filter(None, map(_LAUNCHES.match, commands)), None):
        raise _starts_the_job(script, found[0])
    if "megatron-rl" not in re.sub(r"(?m)(^|\s)#.*", "", text):
        hint = "pass it as --config" if script.suffix in (".yaml", ".yml") else "give one that does, or train's flags"
        raise UserError(f"{script} is no script that runs megatron-rl train; {hint}")
    if "\r" in text:
        raise UserError(f"{script} has Windows line ends, which the shell takes as part of a word; run dos2unix on it")
    if found := next(filter(None, map(_WRITES.match, commands)), None):
        raise UserError(
            f"{script} has `{found[0]:.80}`, which would really run and could change or upload your files; "
            "give train's flags or --config in place of the script"
        )


def _starts_the_job(script: Path, launcher: str) -> UserError:
    return UserError(f"{script} has {launcher}, and so might start the real job; give a script of one rank's command")


def _write_stand_ins(folder: Path, record: Path, launched: Path) -> Path:
    """Those of the launchers stop what the text does not show, as in `$LAUNCHER` or in a file that is sourced."""
    bodies = {name: f"echo {name} > {shlex.quote(str(launched))}; exit 1" for name in _LAUNCHERS.split()}
    bodies["megatron-rl"] = f'exec {shlex.join([sys.executable, "-IS", call_log.__file__, str(record)])} "$@"'
    folder.mkdir(exist_ok=True)
    launched.unlink(missing_ok=True)
    for name, body in bodies.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    return folder
