"""Starting one run on every rank. Rank 0 leads, and the others start what it tells them to."""

import os
import socket
import sys
import time
from pathlib import Path

from megatron_rl.preflight.limited import killed, running
from megatron_rl.runtime.launch import FirstRank, Launch

RUN_SECONDS = 1200
_SECONDS_AFTER_A_FAILURE = 30
# With the first, a run would meet in torchrun's store among the last run's keys. The second is the batch script's.
_NOT_INHERITED = ("TORCHELASTIC_USE_AGENT_STORE", "MEGATRON_RL_STATUS_FILE")


class Processes:
    def __init__(self, run_seconds: float = RUN_SECONDS) -> None:
        self._run_seconds = run_seconds
        launch = Launch.from_environment()
        self.rank, self.ranks, self._store = launch.rank, launch.world_size, launch.connect()
        self._from_the_leader = FirstRank(self._store, self.rank)

    def launch(self, words: list[str], logs: Path) -> int:
        """A `Launcher`. The status is that of the first rank to fail."""
        with socket.socket() as probe:  # for a port of the run's own
            probe.bind(("", 0))
            port = probe.getsockname()[1]
        return self._run(*self._from_the_leader(lambda: (words, logs, port)))

    def follow(self) -> int:
        """Returns the status with which rank 0 ends."""
        while not isinstance(order := self._from_the_leader(lambda: 0), int):
            self._run(*order)
        self._store.add("left", 1)
        return order

    def dismiss(self, status: int) -> None:
        self._from_the_leader(lambda: status)
        deadline = time.monotonic() + _SECONDS_AFTER_A_FAILURE
        while self._store.add("left", 0) < self.ranks - 1 and time.monotonic() < deadline:  # this rank hosts the store
            time.sleep(0.05)

    def _run(self, words: list[str], logs: Path, port: int) -> int:
        env = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
        env |= {"MASTER_PORT": str(port), "HF_HUB_OFFLINE": "1"}
        failure, ended, deadline = f"{logs}/failure", f"{logs}/ended", time.monotonic() + self._run_seconds
        log = logs / f"{self.rank}.txt"
        with running([sys.executable, "-m", "megatron_rl", *words], log, env) as process:
            while process.poll() is None and time.monotonic() < deadline:
                if self._store.check([failure]):  # the rest may be waiting for a rank that has gone
                    deadline = min(deadline, time.monotonic() + _SECONDS_AFTER_A_FAILURE)
                time.sleep(0.1)
            status = process.returncode
        if status is None:
            status = killed(log, "the run took too long or another rank had failed")
        if status:
            self._store.compare_set(failure, "", str(status))
        self._store.add(ended, 1)
        while self._store.add(ended, 0) < self.ranks:
            time.sleep(0.1)
        return int(self._store.get(failure)) if self._store.check([failure]) else 0
