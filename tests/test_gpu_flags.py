"""What a machine cannot do is refused by name, and the GPU's side of a step never waits for the host."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from megatron_rl.device.cpu.native import library
from tests import gpu_on_cpu
from tests.launcher import command, train
from tests.test_mistakes import BASE, refused

GRAPHS, TRAINING = "--cuda-graph-impl local", "--cuda-graph-impl local --rl-training-cuda-graphs"
SEPARATE = "--rl-inference-tensor-model-parallel-size 1"


@pytest.fixture
def flags(model, env):
    return "--hf-model", model, "--langrl-env-config", env, BASE


@pytest.mark.parametrize(
    ("more", "words"),
    [
        (GRAPHS, ["--cuda-graph-impl needs a GPU"]),
        ("--enable-cuda-graph", ["--enable-cuda-graph needs a GPU"]),
        ("--rl-training-cuda-graphs", ["add --cuda-graph-impl local"]),
        ("--cuda-graph-impl full_iteration", ["no graphs for generation"]),
        ("--inference-dynamic-batching-unified-memory-level 1", ["unified-memory-level needs a GPU"]),
        ("--flash-attention-version 3", ["--flash-attention-version 3 is not installed"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refused_on_a_cpu(out, flags, more, words):
    refused(out, *flags, more, words=words)


@pytest.mark.parametrize(
    ("more", "words"),
    [
        (f"{TRAINING} --hidden-dropout 0.1", ["does not go with --hidden-dropout"]),
        (f"{TRAINING} --rl-kv-cache-management-mode recompute", ["--rl-persist-cuda-graphs"]),
        (f"{TRAINING} --inference-cuda-graph-scope block", ["block does not go with --rl-training-cuda-graphs"]),
        (f"{TRAINING} --context-parallel-size 2 --rl-dry-run 2", ["context parallelism"]),
        (f"{GRAPHS} --inference-cuda-graph-scope block --pipeline-model-parallel-size 2 --rl-dry-run 2", ["stages"]),
        (f"{GRAPHS} --rl-kv-cache-management-mode offload", ["pip install torch_memory_saver"]),
        (f"{GRAPHS} {SEPARATE} --rl-offload-inference-model-weights", ["pip install torch_memory_saver"]),
        (f"{GRAPHS} --inference-dynamic-batching-num-cuda-graphs 0", ["must be positive"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refused_on_any_machine(out, flags, more, words):
    refused(out, *flags, more, words=words, before=gpu_on_cpu.graphs)


def test_nccl_stops_a_run_on_a_cpu_but_not_its_dry_run(out, flags):
    refused(out, *flags, "--distributed-backend nccl", words=["--distributed-backend needs a GPU"])
    servers = "--rl-generator vllm --rl-vllm-url http://127.0.0.1:1 --rl-vllm-push nccl"  # a dry run calls none
    for more in (f"--distributed-backend nccl {SEPARATE} --refit-method nccl", servers):
        run = train(out, *flags, more, "--rl-dry-run 8")
        assert run.err.count("a real run would stop here") == more.count("nccl") and "accepted" in run.out


def test_a_dry_run_checks_a_gpu_job_on_a_login_node(out, flags):
    run = train(out, *flags, GRAPHS, "--rl-dry-run 8 --rl-offload-inference-model-weights --cuda-graph-modules attn")
    assert "a real run would stop here: --cuda-graph-impl needs a GPU" in run.err and "accepted" in run.out
    assert "--rl-offload-inference-model-weights has no effect" in run.err
    assert "--cuda-graph-modules has no effect" in run.err


def test_steps_on_fake_cuda_tensors():
    done = subprocess.run(
        [sys.executable, "-m", "tests.fake_cuda"], cwd=Path(__file__).parents[1], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-4000:]
    assert {"mistakes", "algorithms", "decoding", "layouts", "windows"} <= set(done.stdout.splitlines())


def rows(run):
    return {line[:24].strip(): line[24:] for line in run.out.splitlines()}


def test_doctor_on_this_machine(out):
    found = rows(command(out, "doctor"))
    assert found["torch"] == torch.__version__.partition("+")[0] and found["megatron-core"].startswith("0.21")
    assert found["generation attention"] == ("PyTorch" if library.lack() else "C++") and "FP8" in found["need a GPU"]


def as_on_an_h100_with_pip_packages():
    from types import SimpleNamespace

    from megatron_rl.device import machine
    from megatron_rl.device.gpu import kernels, transformer_engine

    machine.has_gpu = transformer_engine.has_gpu = lambda: True
    machine.capability, kernels.lack = lambda: (9, 0), lambda: None
    torch.cuda.device_count = lambda: 1
    torch.cuda.get_device_properties = lambda _: SimpleNamespace(name="H100", total_memory=2**36, major=9, minor=0)
    torch.cuda.nccl.version = lambda: (2, 30)


def test_doctor_says_what_to_install(out):
    found = rows(command(out, "doctor", before=as_on_an_h100_with_pip_packages))
    assert found["GPU 0"] == "H100, 64 GiB, capability 9.0" and found["generation attention"] == "Triton"
    assert "variable-length" in found["training attention"]
    optional = "Transformer Engine", "flash-attn", "a hybrid model", "torch_memory_saver"
    assert all("pip install" in found[name] for name in optional)


def test_a_transformer_engine_that_does_not_load_is_left_out(tmp_path, out, flags):
    """As the package of that name is without its compiled parts."""
    (tmp_path / "site" / "transformer_engine").mkdir(parents=True)
    (tmp_path / "site" / "transformer_engine" / "__init__.py").write_text("raise RuntimeError('no core library')")
    words = " ".join(map(str, ["train --rl-dry-run 1 --rl-output-dir", out, *flags])).split()
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [tmp_path / "site", Path(__file__).parents[1]]))}
    done = subprocess.run([sys.executable, "-m", "megatron_rl", *words], env=variables, capture_output=True, text=True)
    assert done.returncode == 0 and "accepted" in done.stdout, done.stderr
