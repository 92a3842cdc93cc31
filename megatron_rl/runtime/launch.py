"""Starting a process: the version of Megatron, and its place among the ranks, alone or under torchrun or srun."""

import atexit
import contextlib
import gc
import importlib.util
import itertools
import os
import pickle
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import metadata
from typing import TYPE_CHECKING, Any

from megatron_rl.device.cpu.memory import ask_for_huge_pages
from megatron_rl.errors import UserError

if TYPE_CHECKING:
    from torch.distributed import Store

MEGATRON_VERSION = "0.21"
"""The one release whose internals the hooks and patches rely on."""


@dataclass(frozen=True)
class Launch:
    rank: int
    world_size: int

    @classmethod
    def from_environment(cls) -> "Launch":
        """Also sets the variables that Megatron and torch read, so call it before importing them."""
        env = os.environ
        # sbatch sets SLURM_NTASKS for the script itself; only srun starts a step.
        if "RANK" not in env and "SLURM_STEP_NUM_TASKS" in env:
            _translate_slurm()
        for name, value in (("RANK", "0"), ("WORLD_SIZE", "1"), ("LOCAL_RANK", "0")):
            env.setdefault(name, value)
        env.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")  # Megatron demands it for tensor parallelism
        ask_for_huge_pages()
        if env["WORLD_SIZE"] == "1":
            listen_on_loopback()
        return cls(int(env["RANK"]), int(env["WORLD_SIZE"]))

    def connect(self) -> "Store":
        """The key-value store through which the ranks find one another."""
        import torch.distributed as dist

        if self.world_size == 1:
            return dist.HashStore()
        if not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
            raise UserError(f"{self.world_size} ranks need MASTER_ADDR and MASTER_PORT; set them, or use torchrun")
        store, _, _ = next(dist.rendezvous("env://", self.rank, self.world_size))
        # torchrun keeps its store across restarts.
        return dist.PrefixStore(f"megatron_rl/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)

    def disconnect(self, stop_using_store: Callable[[], None]) -> None:
        import torch.distributed as dist

        dist.barrier()  # nobody can fail any more
        stop_using_store()
        dist.barrier()  # so the store's host may leave
        dist.destroy_process_group()


class FirstRank:
    """Work for rank 0 alone, before there are process groups. Every rank makes the same calls, and gets the result."""

    def __init__(self, store: "Store", rank: int, ranks: int = 1) -> None:
        self._store, self._rank, self._ranks, self._calls = store, rank, ranks, itertools.count()

    def __call__[T](self, work: Callable[[], T]) -> T:
        key = f"first_rank/{next(self._calls)}"
        if self._rank == 0:
            put(self._store, key, result := work())
            return result
        return wait_for(self._store, key)

    def first_finding(self, search: Callable[[int, int], str | None]) -> str | None:
        """Each rank calls `search(rank, ranks)`. All get the finding of the lowest rank that has one."""
        key = f"findings/{next(self._calls)}"
        put(self._store, f"{key}/{self._rank}", search(self._rank, self._ranks))
        findings = (wait_for(self._store, f"{key}/{rank}") for rank in range(self._ranks))
        return self(lambda: next(filter(None, list(findings)), None))


def put(store: "Store", key: str, value: object) -> None:
    store.set(key, pickle.dumps(value))  # type: ignore[arg-type]  # torch's stub omits bytes


def wait_for(store: "Store", key: str) -> Any:
    """With no time limit: the rank that will put it may be downloading a model, or saving one."""
    while not store.check([key]):
        time.sleep(0.02)
    return pickle.loads(store.get(key))


def is_one_of_several() -> bool:
    """Whether torchrun or srun has started this process beside others."""
    return any(os.environ.get(name, "1") != "1" for name in ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS"))


def listen_on_loopback() -> None:
    """For a process that is alone, and so need not be reachable from the network."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")


def _translate_slurm() -> None:
    env = os.environ
    env.update(RANK=env["SLURM_PROCID"], WORLD_SIZE=env["SLURM_STEP_NUM_TASKS"], LOCAL_RANK=env["SLURM_LOCALID"])
    env.setdefault("MASTER_PORT", str(20000 + int(env["SLURM_JOB_ID"]) % 10000))
    if "MASTER_ADDR" in env or env.get("SLURM_STEP_NUM_NODES") == "1":
        env.setdefault("MASTER_ADDR", "127.0.0.1")
        return
    try:
        first_node = _scontrol_show("hostnames", env["SLURM_STEP_NODELIST"]).split()[0]
        # A node's name in SLURM need not be a name on the network.
        address = re.search(r"NodeAddr=(\S+)", _scontrol_show("node", first_node))
    except (OSError, subprocess.CalledProcessError):
        raise UserError("scontrol cannot name the first node here; export MASTER_ADDR before srun") from None
    env["MASTER_ADDR"] = address[1] if address else first_node


def _scontrol_show(kind: str, name: str) -> str:
    return subprocess.check_output(["scontrol", "show", kind, name], text=True)


def check_megatron_version() -> None:
    """Every command calls this before it imports Megatron."""
    try:
        found = metadata.version("megatron-core")
    except metadata.PackageNotFoundError:
        found = "none"
    if found.split(".")[:2] != MEGATRON_VERSION.split("."):
        raise UserError(
            f"megatron_rl needs megatron-core {MEGATRON_VERSION}, and found {found}; "
            f"run: pip install 'megatron-core=={MEGATRON_VERSION}.*'"
        )
    if importlib.util.find_spec("transformer_engine") is not None:
        from megatron_rl.device.gpu.transformer_engine import hide_if_broken  # it imports torch, which --help must not

        hide_if_broken()


def take_turns_on_the_cores() -> None:
    """For this process and its children, when they are more than the cores.

    Linux lets a thread that wakes interrupt the one that woke it. Ranks over gloo are faster without that.
    """
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@contextlib.contextmanager
def never_collected() -> Iterator[None]:
    """Imports make a million objects, and Megatron's engine runs a full garbage collection after each generation.

    In a forked process, each collection would also copy all that it shares.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # or Triton would list its objects as leaks
