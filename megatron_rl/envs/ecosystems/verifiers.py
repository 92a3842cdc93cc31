"""`VerifiersAgent`: verifiers plays a taskset's episodes against the endpoint, from a Python environment of its own."""

import asyncio
import atexit
import contextlib
import dataclasses
import functools
import itertools
import json
import os
import random
import selectors
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megatron_rl.digests import digest
from megatron_rl.envs.agent import Context
from megatron_rl.envs.ecosystems.remote import play_remotely
from megatron_rl.envs.ecosystems.service import MOST_HELD_OUT, Json, ServiceAgent, connect
from megatron_rl.envs.episode import Episode
from megatron_rl.errors import Outage, UserError
from megatron_rl.rewards.verdict import Score
from megatron_rl.rollout import Prompt

_WORKER = Path(__file__).with_name("verifiers_worker.py")
_MOST_TASKS, _DRAWS = 1_000_000, 200
_SECONDS_TO_STOP, _LAST_OUTPUT_BYTES = 10, 2000


class VerifiersAgent(ServiceAgent):
    python: str | None = None
    env: dict[str, Any] | None = None
    max_tasks: int = 10_000
    hold_out: int = 0
    startup_timeout: float = 600.0

    def configure(self, folder: Path) -> None:
        if not self.python:
            raise UserError("python is missing; name the interpreter of an environment that has verifiers")
        path = folder.absolute() / Path(self.python).expanduser() if "/" in self.python else self.python
        if (python := shutil.which(path)) is None:
            raise UserError(f"python is {self.python}, which is no program on PATH or in {folder}")
        taskset = (self.env or {}).get("taskset")
        if not isinstance(taskset, dict) or not isinstance(taskset.get("id"), str):
            raise UserError("env names no taskset; add one, as in env: {taskset: {id: my_tasks}}")
        if not 1 <= self.max_tasks <= _MOST_TASKS or not 0 <= self.hold_out <= MOST_HELD_OUT:
            raise UserError(f"max_tasks must be from 1 to {_MOST_TASKS:,}, and hold_out from 0 to {MOST_HELD_OUT:,}")
        if self.startup_timeout <= 0:
            raise UserError("startup_timeout must be positive")
        self.refuse(["system_prompt", "instruction"], "the taskset writes the prompts")
        self.env_id = self.env_id or taskset["id"].rpartition("/")[2]
        self._worker = _Worker(python, folder.absolute(), self.env or {}, self.startup_timeout)
        super().configure(folder)

    def open(self, context: Context, trains: bool) -> None:
        super().open(context, trains)
        self.check_chats(has_tools=False)
        for reward in self.rubric.rewards.values():
            reward.check_columns(["task"])
        tasks = self._worker.list_tasks(self.max_tasks + 1)
        if len(tasks) > self.max_tasks and "max_tasks" not in self._given:
            context.warn(f"{self.env_id}: only the first {self.max_tasks:,} tasks are used; set max_tasks")
        self._tasks = tasks[: self.max_tasks]
        if len(self._tasks) <= (self.hold_out if trains else 0):
            raise UserError(f"the taskset has {len(self._tasks)} tasks, and hold_out is {self.hold_out}; none is left")
        rows = range(len(self._tasks))
        held = self.hold_out or (0 if trains else len(rows))
        self._training, self._held_out = rows[: max(0, len(rows) - held)], rows[-held:] if held else range(0)

    def train_prompt(self, position: int, seed: int) -> Prompt:
        """An over-long task gives its place to one drawn at random."""
        epoch, offset = divmod(position, len(self._training))
        row, draws = _shuffled(self._training, seed, epoch)[offset], random.Random(f"{seed} {position}")
        for skipped in range(_DRAWS):
            if prompt := self._prompt(row):
                return dataclasses.replace(prompt, skipped=skipped)
            row = draws.choice(self._training)
        raise UserError(f"{_DRAWS} prompts of {self.env_id} in a row leave no room to answer; raise --seq-length")

    def epoch_order(self, epoch: int, seed: int) -> Sequence[int]:
        return _shuffled(self._training, seed, epoch)

    def eval_prompts(self, limit: int) -> list[Prompt]:
        return list(itertools.islice(filter(None, map(self._prompt, self._held_out)), limit))

    def facts(self) -> dict[str, str]:
        return {"rows": f"{len(self._training):,} to train on, {len(self._held_out):,} held out"}

    def fingerprint(self) -> str:
        return digest([self._tasks[row]["messages"] for row in self._training])

    async def play(self, episode: Episode) -> Score:
        with episode.untimed():
            url = await asyncio.to_thread(self._worker.url)
        async with connect(url, name="verifiers") as client:
            return await play_remotely(client, episode, {"task": episode.prompt.columns["task"]})

    def _prompt(self, row: int) -> Prompt | None:
        task = self._tasks[row]
        if self.prompting.tokens(task["messages"]) is None:
            return None
        return self.prompt(task["messages"], row=row, task=task["data"])


@functools.lru_cache(8)
def _shuffled(rows: range, seed: int, epoch: int) -> Sequence[int]:
    return random.Random(f"{seed} epoch {epoch}").sample(rows, len(rows))


class _Worker:
    """Runs verifiers_worker.py. Only a rank that plays episodes keeps one, which ends when its stdin closes."""

    def __init__(self, python: str, folder: Path, env: Json, seconds: float) -> None:
        self._python, self._folder, self._env, self._seconds = python, folder, env, seconds
        self._lock, self._url = threading.Lock(), ""
        self._server: subprocess.Popen[bytes] | None = None

    def list_tasks(self, limit: int) -> list[Json]:
        process, answer = self._start({"list": limit})
        _stop(process)
        return answer["tasks"]

    def url(self) -> str:
        """Of a server that is started now, if none is running."""
        with self._lock:
            if self._server is None or self._server.poll() is not None:
                try:
                    self._server, answer = self._start({})
                except UserError as error:
                    raise Outage(str(error)) from None
                atexit.register(_stop, self._server)
                self._url = answer["url"]
            return self._url

    def _start(self, request: Json) -> tuple["subprocess.Popen[bytes]", Json]:
        """The process, and the one line that it answers."""
        search_path = os.pathsep.join(filter(None, [str(self._folder), os.environ.get("PYTHONPATH")]))
        with tempfile.TemporaryFile() as log:
            process = subprocess.Popen(
                [self._python, "-P", _WORKER],  # without -P, this file would be imported in the package's place
                cwd=self._folder,
                env=os.environ | {"PYTHONPATH": search_path},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
            )
            assert process.stdin is not None and process.stdout is not None
            with contextlib.suppress(BrokenPipeError):
                process.stdin.write(json.dumps(request | {"env": self._env}, default=str).encode() + b"\n")
                process.stdin.flush()
            with process.stdout as answers, selectors.DefaultSelector() as waiting:
                waiting.register(answers, selectors.EVENT_READ)
                is_in_time = bool(waiting.select(self._seconds))
                line = answers.readline() if is_in_time else b""
            if line.startswith(b"{") and "error" not in (answer := json.loads(line)):
                return process, answer
            process.kill()
            _stop(process)
            if not is_in_time:
                raise UserError(f"verifiers did not start within the startup_timeout of {self._seconds:g} s")
            if line.startswith(b"{"):
                raise UserError(answer["error"])
            log.seek(max(0, log.seek(0, os.SEEK_END) - _LAST_OUTPUT_BYTES))
            last_line = log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise UserError(f"{self._python} cannot run verifiers: {last_line:.300}")


def _stop(process: "subprocess.Popen[bytes]") -> None:
    assert process.stdin is not None
    with contextlib.suppress(BrokenPipeError):
        process.stdin.close()
    try:
        process.wait(_SECONDS_TO_STOP)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
