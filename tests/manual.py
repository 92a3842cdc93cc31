"""Runs a page's blocks as a reader would: in bash, in a scratch checkout, with tiny models under the real ones' names.

A few commands on PATH are one script, which sends its arguments here and runs the shell code that comes back. That
is how `megatron-rl` gets tiny sizes and the launcher's quick start, and why no block reaches SLURM, Docker or pip.
"""

import argparse
import collections
import contextlib
import functools
import itertools
import json
import os
import re
import shlex
import socketserver
import subprocess
import sys
import tempfile
import threading
import traceback
from dataclasses import dataclass
from pathlib import Path

from tests.launcher import command

ROOT = Path(__file__).parent.parent
SHELLS = ("sh", "bash", "shell", "console")
_FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
_LARGEST = {
    "--grpo-prompts-per-step": 2,
    "--grpo-group-size": 2,
    "--global-batch-size": 2,
    "--rl-max-new-tokens": 4,
    "--rl-prompts-per-eval": 2,
    "--rl-eval-samples": 2,
    "--train-iters": 12,  # pages name the folder of the twelfth step
}
_TINY_TOWER = {"--rl-image-size": 16, "--rl-image-tile-size": 16}
_RELAY = f"""#!{sys.executable} -S
import json, os, socket, sys
with socket.socket(socket.AF_UNIX) as line:
    line.connect(os.environ["MANUAL_SOCKET"])
    line.sendall(json.dumps([os.path.basename(sys.argv[0]), sys.argv[1:], os.getcwd(), dict(os.environ)]).encode())
    line.shutdown(socket.SHUT_WR)
    os.execvp("bash", ["bash", "-c", line.makefile().read()])
"""


@dataclass(frozen=True)
class Block:
    language: str
    text: str

    @property
    def file(self):
        """A block that begins with a file's name, as a comment, is that file."""
        named = re.match(r"# ([\w./-]+\.\w+)\n", self.text)
        return named and named[1]


def blocks(page):
    return [
        Block(language, re.sub(f"(?m)^{indent}", "", text))
        for indent, language, text in _FENCE.findall(page.read_text())
    ]


def prose(page):
    return _FENCE.sub("", page.read_text())


def _enter(env):
    os.environ.update(env)


def _capped(words, largest):
    words = list(words)
    for index, flag in enumerate(words[:-1]):
        if flag in largest and int(words[index + 1]) > largest[flag]:
            words[index + 1] = str(largest[flag])
    return words


class Commands:
    """Each method stands for one command, and returns the shell code to run in its place."""

    def __init__(self, only_checks):
        self.only_checks, self._numbers = only_checks, itertools.count()

    def megatron_rl(self, words, cwd, env):
        words, ranks = _capped(words, _TINY_TOWER), int(env.get("MANUAL_RANKS", 1))
        if words[:1] == ["preflight"] and self.only_checks:
            words = self._preflights_run(words[1:])
        if words[:1] not in (["train"], ["eval"]) or {"--help", "--help-all", "--rl-dry-run"} & set(words):
            return self._run(words, cwd, env)
        # First at the page's own sizes, which must fit together, and with no flag that does nothing.
        shown = self._run([*words, "--rl-dry-run", str(ranks)], cwd, env)
        assert "no effect" not in shown, shown
        # The tiny model gets no sum right, so filters keep nothing, for which a real run would rightly stop.
        small = [*_capped(words, _LARGEST), *["--rl-max-empty-batches", "0"] * (words[0] == "train")]
        return shown if self.only_checks else self._run(small, cwd, env, ranks)

    def torchrun(self, words, cwd, env):
        from torch.distributed.run import parse_args

        args = parse_args(words)
        script = [args.training_script, *args.training_script_args]
        if not args.no_python:
            assert script[0] == "train_rl.py", script
            script[0:1] = "megatron-rl", "train"
        return f"MANUAL_RANKS={int(args.nproc_per_node)} {shlex.join(script)}"

    def srun(self, words, cwd, env):
        self._needs_a_reason()
        parser = argparse.ArgumentParser(allow_abbrev=False)
        for option in ("--nodes", "--ntasks-per-node", "--gpus-per-node"):
            parser.add_argument(option, type=int, default=1)
        parser.add_argument("--time")
        parser.add_argument("script", nargs=argparse.REMAINDER)
        args = parser.parse_args(words)
        assert (cwd / args.script[0]).is_file(), args.script
        batch = {"launch/train.sbatch": [], "launch/preflight.sbatch": ["megatron-rl", "preflight"]}
        script = [*batch.get(args.script[0], args.script[:1]), *args.script[1:]]
        nodes = args.nodes - int(env.get("GENERATOR_NODES", 0)) - int(env.get("REFERENCE_NODES", 0))
        return f"MANUAL_RANKS={nodes * args.ntasks_per_node} {shlex.join(script)}"

    sbatch = srun

    def make(self, words, cwd, env):
        """`.venv` counts as built, and holds these commands."""
        if words[:1] != ["quickstart"]:
            self._needs_a_reason()
        real = ["env", f"PATH={os.environ['PATH']}", "make"] if self.only_checks else ["command", "-p", "make"]
        options = ["--dry-run", "--directory", str(ROOT)] if self.only_checks else ["--old-file", "setup"]
        return shlex.join([*real, *options, *words])

    def python(self, words, cwd, env):
        if self.only_checks or any(word.startswith("benchmarks") for word in words):
            return self._elsewhere(words, cwd, env)
        return shlex.join([sys.executable, *words])

    def _elsewhere(self, words, cwd, env):
        """All that can be checked is that the checkout's files which it names are there."""
        self._needs_a_reason()
        assert all((ROOT / word).exists() for word in words if word.startswith(("launch/", "benchmarks/"))), words
        return "true"

    pip = docker = enroot = vllm = hf = _elsewhere

    def _needs_a_reason(self):
        assert self.only_checks, "this command cannot run here; name its block in NOT_RUN, with the reason"

    def _preflights_run(self, words):
        """Its own parser of layouts, and then the same flags on a model that they fit."""
        from megatron_rl.preflight.layout import Layout

        run = "train --hf-model Qwen/Qwen3-8B --bf16 --langrl-env-config env.yaml --train-iters 2 --lr 1e-6"
        return [*run.split(), *Layout.parse(words).words()]

    def _run(self, words, cwd, env, ranks=1):
        whole = map(collections.UserString, words)  # or the launcher would split them at spaces
        enter = functools.partial(_enter, {name: value for name, value in env.items() if name != "PWD"})
        run = command(cwd / f".command-{next(self._numbers)}", *whole, ranks=ranks, before=enter)
        return f"printf %s {shlex.quote(run.out)}; printf %s {shlex.quote(run.err)} >&2"


class _Handler(socketserver.StreamRequestHandler):
    def handle(self):
        name, words, cwd, env = json.load(self.rfile)
        try:
            code = getattr(self.server.commands, name.replace("-", "_"))(words, Path(cwd), env)
        except (Exception, SystemExit):
            self.server.errors.append(f"{shlex.join([name, *words])}\n{traceback.format_exc()}")
            code = "exit 1"
        self.wfile.write(code.encode())


def install_commands(folder):
    """Into the scratch checkout's own `.venv`."""
    (binaries := folder / ".venv" / "bin").mkdir(parents=True)
    for name in (name.replace("_", "-") for name in vars(Commands) if not name.startswith("_")):
        (binaries / name).write_text(_RELAY)
        (binaries / name).chmod(0o755)


def run_shell(text, folder, only_checks=False):
    """Fails unless every command succeeds, also one in the background."""
    with contextlib.ExitStack() as stack:
        address = f"{stack.enter_context(tempfile.TemporaryDirectory())}/socket"
        server = stack.enter_context(socketserver.UnixStreamServer(address, _Handler))
        server.commands, server.errors = Commands(only_checks), []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        stack.callback(server.shutdown)
        path = f"{folder}/.venv/bin:{os.environ['PATH']}"
        env = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT), "MANUAL_SOCKET": address}
        shell = ["bash", "-euo", "pipefail", "-c", f"{text}\nwait"]
        done = subprocess.run(
            shell, cwd=folder, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=600
        )
    assert done.returncode == 0 and not server.errors, "\n".join([text, done.stdout, done.stderr, *server.errors])
    return done.stdout + done.stderr
