"""`megatron-rl doctor`: what is installed, which kernels a run would use, and what to install for the rest."""

import contextlib
import io
import os
import platform
import sys
import warnings
from collections.abc import Iterable, Iterator
from importlib import metadata
from importlib.util import find_spec

import torch

import megatron_rl
from megatron_rl.device import backend, machine
from megatron_rl.device.gpu import kernel_choice, kernels, transformer_engine
from megatron_rl.errors import UserError
from megatron_rl.rewards.sandbox import Limits
from megatron_rl.rewards.sandbox.bubblewrap import Bubblewrap
from megatron_rl.runtime.command import Parser, mistakes_exit_2
from megatron_rl.runtime.launch import check_megatron_version

_PACKAGES = "megatron-core torch triton transformers transformer-engine flash-attn mamba-ssm torch-memory-saver vllm"
_RECIPES = ("tensorwise", "delayed", "blockwise", "mxfp8")
_HEAD_DIM = 128


def main() -> None:
    with mistakes_exit_2():
        Parser(prog="megatron-rl doctor", description=__doc__.partition(": ")[2]).parse_args()
        _show("versions", _versions())
        _show("devices", _devices())
        check_megatron_version()
        if machine.has_gpu() and (lack := kernels.lack()):
            raise UserError(f"the GPU kernels cannot be built: {lack}")
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            used = list(_kernels())  # importing Megatron warns of each optional package
        _show("a run would use", used)
        _show("features", _features())


def _show(title: str, rows: Iterable[tuple[str, str]]) -> None:
    print(title, *(f"  {name:22}{text}" for name, text in rows), sep="\n", flush=True)


def _versions() -> Iterator[tuple[str, str]]:
    yield "megatron-rl", megatron_rl.__version__
    yield "python", f"{platform.python_version()} ({sys.executable})"
    for name in _PACKAGES.split():
        try:
            yield name, metadata.version(name)
        except metadata.PackageNotFoundError:
            yield name, "not installed"
    if machine.has_gpu():
        yield "CUDA", f"{torch.version.cuda}, NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}"


def _devices() -> Iterator[tuple[str, str]]:
    yield "CPU", f"{platform.machine()}, {torch.get_num_threads()} threads"
    if machine.has_gpu():
        for index in range(torch.cuda.device_count()):
            gpu = torch.cuda.get_device_properties(index)
            yield f"GPU {index}", f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, capability {gpu.major}.{gpu.minor}"
    elif torch.version.cuda is None:
        yield "GPU", "none: this build of torch has no CUDA"
    elif os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        yield "GPU", "none: CUDA_VISIBLE_DEVICES hides them"
    else:
        yield "GPU", f"none, or no driver for CUDA {torch.version.cuda}"


def _kernels() -> Iterator[tuple[str, str]]:
    has_gpu, has_engine = machine.has_gpu(), transformer_engine.lack() is None
    dtype = torch.bfloat16 if has_gpu else torch.float32
    yield "precision", str(dtype).removeprefix("torch.")
    yield "layers", "Transformer Engine's" if has_engine else "Megatron's local ones"
    yield "training attention", backend.current().training_kernel(has_engine, dtype, _HEAD_DIM)
    block_size = kernel_choice.FLASH_BLOCK_SIZE if kernel_choice.best_flash_version() else 16
    yield "generation attention", backend.current().generation_kernel(dtype, _HEAD_DIM, block_size)
    yield backend.current().other_kernels()
    yield "optimizer", transformer_engine.adam_name()
    yield "collectives", "NCCL" if has_gpu else "gloo"


def _features() -> Iterator[tuple[str, str]]:
    yield "code sandbox", Bubblewrap().lack(Limits()) or "ready: bubblewrap"
    if not machine.has_gpu():
        yield "need a GPU", "Transformer Engine, FP8, CUDA graphs, flash-attn and unified memory"
        return
    from megatron_rl.device import delta_rule, mamba  # they import Megatron

    flash = ", ".join(map(str, kernel_choice.flash_versions()))
    saver = "keeps CUDA graphs while the KV cache or weights are away; run: pip install torch_memory_saver"
    yield "CUDA graphs", "ready"
    yield "Transformer Engine", transformer_engine.lack() or "ready"
    for recipe in _RECIPES if transformer_engine.lack() is None else ():
        yield f"FP8 {recipe}", transformer_engine.fp8_lack(recipe) or "ready"
    yield "flash-attn", f"ready: {flash}" if flash else "optional; run: pip install --no-build-isolation flash-attn"
    yield "a hybrid model", mamba.lack() or "ready"
    yield "gated delta layers", delta_rule.fla_lack() or "ready"
    yield "torch_memory_saver", "ready" if find_spec("torch_memory_saver") else saver
