"""One run to a folder. The lock dies with its process, so a killed run never blocks its own requeue."""

import contextlib
import errno
import fcntl
import os
import socket
import threading
import time
from pathlib import Path
from typing import Literal

from megatron_rl.errors import UserError

_BEAT_SECONDS = 3.0
_BEATS_TO_WAIT = 10


class FolderLock:
    """Cluster file systems often lock within one node only, or not at all. So the holder also rewrites the file every
    few seconds, and a run that finds another node named there watches it for a sign of life."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder / ".lock"
        self._host = socket.gethostname()
        self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            self._take()
        except UserError:
            os.close(self._descriptor)
            raise
        self._released = threading.Event()
        self._beat()
        self._thread = threading.Thread(target=self._keep_beating, name="folder-lock", daemon=True)
        self._thread.start()

    def release(self) -> None:
        self._released.set()
        self._thread.join()
        os.ftruncate(self._descriptor, 0)
        os.close(self._descriptor)

    def _take(self) -> None:
        holder = self._read()
        outcome = self._lock()
        if holder and (outcome == "unsupported" or f" on {self._host}," not in holder):
            for _ in range(_BEATS_TO_WAIT):
                time.sleep(_BEAT_SECONDS)
                if self._read() not in (holder, ""):
                    raise self._refusal(holder)
            if outcome == "held":  # by a lost node, whose lock the server may keep for hours
                self._path.unlink()
                os.close(self._descriptor)
                self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
            outcome = self._lock()  # again, since closing any descriptor of a file releases it
        if outcome == "held":
            raise self._refusal(holder)

    def _lock(self) -> Literal["taken", "held", "unsupported"]:
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)  # unlike flock's, it stays with no child
        except OSError as error:
            return "held" if error.errno in (errno.EAGAIN, errno.EACCES) else "unsupported"
        return "taken"

    def _read(self) -> str:
        return self._path.read_text(errors="replace").strip()  # opened anew, which makes NFS ask its server

    def _refusal(self, holder: str) -> UserError:
        who = holder.partition(",")[0] or "starting"
        return UserError(f"another run ({who}) is using {self._folder}; stop it, or choose another --rl-output-dir")

    def _beat(self) -> None:
        job = f"job {job} " if (job := os.environ.get("SLURM_JOB_ID")) else ""
        line = f"{job}process {os.getpid()} on {self._host}, alive at {time.time():.1f}"
        with contextlib.suppress(OSError):  # a full disk is for the run's own writes to report
            os.pwrite(self._descriptor, f"{line:511}\n".encode(), 0)
            os.fsync(self._descriptor)

    def _keep_beating(self) -> None:
        while not self._released.wait(_BEAT_SECONDS):
            self._beat()
