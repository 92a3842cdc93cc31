"""What makes Transformer Engine's Python code take this CPU for an H100."""

import functools
import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from unittest import mock

import torch
import transformer_engine.common
import triton

from megatron_rl.device import backend
from megatron_rl.device.cpu.attention import CpuAttention
from megatron_rl.device.gpu import transformer_engine as offer
from megatron_rl.device.gpu.attention import TEAttention
from tests.te_on_cpu import caller_sees_a_gpu, extension, is_cuda

_H100 = SimpleNamespace(major=9, minor=0, multi_processor_count=132, name="stand-in", total_memory=2**33)


def adapt():
    sys.modules["transformer_engine_torch"] = extension
    transformer_engine.common.load_framework_extension = lambda framework: None
    for name in ("onnx", "onnx.defs", "onnxscript"):  # imported for an export that nothing here uses
        sys.modules.setdefault(name, mock.MagicMock(__spec__=ModuleSpec(name, None)))
    torch.cuda.get_device_properties = lambda device=None: _H100
    torch.cuda.current_device = lambda: 0
    torch.cuda.is_available = lambda: caller_sees_a_gpu()
    torch.Tensor.is_cuda = property(is_cuda)
    # Recomputation saves and restores the GPU's generator.
    lazy_init, lazy_call = torch.cuda._lazy_init, torch.cuda._lazy_call
    torch.cuda._lazy_init = lambda: None if caller_sees_a_gpu() else lazy_init()
    torch.cuda._lazy_call = lambda call, **options: call() if caller_sees_a_gpu() else lazy_call(call, **options)
    torch.cuda.default_generators = (torch.Generator(),)
    for name in ("allgather_into_tensor_coalesced", "all_gather_single_coalesced"):
        if gather := getattr(torch.distributed.ProcessGroup, name, None):
            setattr(torch.distributed.ProcessGroup, name, functools.partialmethod(_gather_one_by_one, gather))
    offer.has_gpu = lambda: True
    backend.cpu.attention = _attention
    autotune = triton.autotune  # timing the choices needs a GPU
    triton.autotune = lambda configs, *args, **options: autotune(configs[:1], *args, **options)


def _attention(spec, config, tensor_ranks):
    """The CPU's, but training goes through Transformer Engine wherever a GPU's would."""
    own, on_a_gpu = CpuAttention(spec), backend.gpu.attention(spec, config, tensor_ranks)
    if isinstance(on_a_gpu, TEAttention):
        own.over_bin = on_a_gpu.over_bin
    return own


def _gather_one_by_one(group, gather, outputs, inputs, *options):
    """Gloo would join FP8 bytes and bf16 weights in one tensor of one dtype. NCCL keeps them apart."""
    for output, own in zip(outputs, inputs, strict=True):
        (work := gather(group, [output], [own], *options)).wait()
    return work
