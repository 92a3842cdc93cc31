"""Runs the real command in real processes, forked from one that has already paid for importing Megatron."""

import gc
import json
import multiprocessing
import os
import socket
import sys
import time
from dataclasses import dataclass
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "datasets",
        "megatron.core.tokenizers.text",
        "megatron_rl.config.assemble",
        "megatron_rl.rewards.math_answers",
        "megatron_rl.config.folders",
        "numpy.ctypeslib",
        "tests.warm",
        "torch.utils.tensorboard",
        "transformers.models.auto.tokenization_auto",
        "transformers.models.llama.configuration_llama",
        "transformers.models.qwen3_moe.configuration_qwen3_moe",
    ]
)
_TIMEOUT = 180


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@dataclass
class Run:
    folder: Path
    statuses: list[int]
    outs: list[str]
    errs: list[str]

    @property
    def out(self):
        return "".join(self.outs)

    @property
    def err(self):
        return "".join(self.errs)

    @property
    def log(self):
        return (self.folder / "logs" / "rank_0.log").read_text()

    @property
    def metrics(self):
        return read_lines(self.folder / "metrics.jsonl")

    @property
    def steps(self):
        return [line for line in self.metrics if line["iteration"] > 0]

    def rollouts(self, iteration):
        return read_lines(self.folder / "rollouts" / f"iter_{iteration:07d}.jsonl")


def untimed(run):
    measured = ("time/", "throughput/", "memory/", "bank/")
    return [{name: value for name, value in line.items() if not name.startswith(measured)} for line in run.metrics]


def wait_until(holds):
    """The limit only ends a test that has failed."""
    deadline = time.monotonic() + _TIMEOUT / 2
    while not holds():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun_variables(rank, ranks, port):
    return {"RANK": rank, "WORLD_SIZE": ranks, "LOCAL_RANK": rank, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}


def _process(argv, env, streams, before):
    import torch

    from megatron_rl.cli.main import main

    for descriptor, path in enumerate(streams, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
    os.chdir(streams[0].parent)
    os.environ.update({name: str(value) for name, value in env.items()})
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    gc.freeze()  # or each collection would walk, and so copy, all that the fork shares
    sys.argv = ["megatron-rl", *argv]
    if before is not None:
        before()
    main()


def command(folder, *argv, ranks=1, check=True, before=None, variables=torchrun_variables):
    """`before` is a picklable function that each rank calls first, to watch or disturb the run."""
    words = [word for item in argv for word in (item.split() if isinstance(item, str) else [str(item)])]
    folder.parent.mkdir(parents=True, exist_ok=True)
    port = free_port()
    streams = [[folder.with_name(f"{folder.name}.{rank}.{kind}") for kind in ("out", "err")] for rank in range(ranks)]
    processes = [
        _CONTEXT.Process(target=_process, args=(words, variables(rank, ranks, port) if ranks > 1 else {}, own, before))
        for rank, own in enumerate(streams)
    ]
    deadline = time.monotonic() + _TIMEOUT
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
        statuses = [process.exitcode for process in processes]
    finally:
        for process in processes:
            if process.is_alive():
                process.kill()
    run = Run(folder, statuses, *([own[kind].read_text() for own in streams] for kind in (0, 1)))
    assert None not in statuses, f"hung: {run.out}{run.err}"
    assert not (check and any(statuses)), f"exited with {statuses}:\n{run.out}{run.err}"
    return run


def train(folder, *flags, **options):
    return command(folder, "train --rl-output-dir", folder, *flags, **options)
