"""Runs Triton kernels, on a GPU if there is one and otherwise in the interpreter, and builds them for any GPU."""

import contextlib
import importlib.util
import multiprocessing
import re
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

needs_triton = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="Triton is not installed")

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
HALF = torch.bfloat16 if GPU else torch.float16
# TF32 would miss the first by a factor of a hundred. The others are two steps of the type.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2**-9, torch.bfloat16: 2**-6}
SHARED_MEMORY = {90: 227 * 1024, 80: 163 * 1024, 89: 99 * 1024}
needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")


def on_gpu(*case):
    """Cases too large for the interpreter."""
    return [case] if GPU else []


@contextlib.contextmanager
def own_process(**environment):
    """Triton decides between interpreting and compiling when it is imported."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict("os.environ", OMP_NUM_THREADS="1", **environment):
            pool.submit(int)
        yield lambda function, *args: pool.submit(function, *args).result()


def prepare_language_once_a_launch():
    """The interpreter prepares Triton's language again at each call within a kernel, which takes most of its time."""
    from triton.runtime import interpreter

    prepare, launch, prepared = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def prepare_once(function):
        if function.__module__ not in prepared:
            prepared.add(function.__module__)
            return prepare(function)

    def launch_afresh(*args, **kwargs):
        prepared.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = prepare_once, launch_afresh


def running():
    """For a fixture that calls a function where kernels run."""
    if GPU:
        yield lambda function, *args: function(*args)
    else:
        with own_process(TRITON_INTERPRET="1") as run:
            run(prepare_language_once_a_launch)
            yield run


def compiling():
    """For a fixture that calls a function where kernels are compiled."""
    with own_process(TRITON_INTERPRET="0") as run:
        yield run


def assert_close(actual, expected, dtype):
    assert actual.dtype == dtype
    torch.testing.assert_close(actual.cpu().double(), expected.double(), atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])


@contextlib.contextmanager
def compiling_for(architecture):
    """Triton's own launch, stopped after `triton.compile`: the same constants, options and specialisations."""
    import triton
    from triton.backends.compiler import GPUTarget

    built, launch = {}, triton.JITFunction.run

    def build(kernel, *args, grid, warmup, **options):
        compiled = launch(kernel, *args, grid=grid, warmup=True, **options)
        built[compiled.hash] = SimpleNamespace(
            name=compiled.name, shared=compiled.metadata.shared, ptx=compiled.asm["ptx"], cubin=compiled.asm["cubin"]
        )

    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: architecture,  # Triton keeps one target for each device
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        )
    )
    try:
        with mock.patch.object(triton.JITFunction, "run", build):
            yield built
    finally:
        triton.runtime.driver.set_active(None)


def resources(kernel):
    """Of a thread, as ptxas assigned them: REG is its registers, and STACK the bytes that it spills to."""
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.cubin)
        file.flush()
        report = subprocess.check_output([knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name], text=True)
    return {name: int(value) for name, value in re.findall(r"\b(REG|STACK):(\d+)", report)}
