"""Megatron assumes CUDA, so the CPU is presented to it as CUDA device 0.

`torch.cuda.is_available()` stays false, so torch itself never takes a CUDA path.
"""

import collections
import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from megatron_rl.device.machine import peak_memory_bytes
from megatron_rl.device.mamba import GatedNorm
from megatron_rl.device.patching import intercept, nothing, replace, wrap

_FACTORIES = (
    *("tensor", "as_tensor", "empty", "zeros", "ones", "full", "arange", "rand", "randn", "randint"),
    *("empty_like", "zeros_like", "ones_like", "full_like"),
    *("Tensor.new_tensor", "Tensor.new_empty", "Tensor.new_zeros", "Tensor.new_ones", "Tensor.new_full"),
)


def adapt_torch() -> None:
    # `with torch.device(...)` lists the factories that it steers when it is first used, and must list torch's own. If
    # it steered none, a model that an agent loads with transformers would be left with uninitialised RoPE buffers.
    with torch.device("meta"):
        torch.empty(0)
    # Wrapping these few functions costs less than a TorchFunctionMode, which taxes every operator.
    for name in _FACTORIES:
        wrap(f"torch:{name}", _with_host_device)
    wrap("torch:Tensor.to", _to_host)
    replace("torch:Tensor.cuda", lambda tensor, *args, **kwargs: tensor)
    replace("torch:Tensor.pin_memory", lambda tensor, *args, **kwargs: tensor)
    replace("torch:Generator", _HostGenerator)
    # The optimizers sort parameters by comparing `type()` with names such as "torch.cuda.FloatTensor".
    intercept("torch:Tensor.type", _with_cuda_type_name)
    # Experts cut by tensor parallelism gather pieces of unequal size, which NCCL can do and gloo cannot.
    wrap("torch.distributed:all_gather", _with_unequal_pieces)
    _answer_for_cuda()
    # Megatron decorates small functions with torch.compile, which needs a C++ compiler and minutes on a CPU.
    torch.compiler.set_stance("force_eager")


def adapt_megatron() -> None:
    # The RNG tracker forks "the device's" generator, which must not be the one that the host draws from.
    random = "megatron.core.tensor_parallel.random"
    replace(f"{random}:_get_cuda_rng_state", lambda *args, **kwargs: _device_generator.get_state())
    replace(f"{random}:_set_cuda_rng_state", _set_device_rng_state)
    # Argument validation asks for the GPU's generation, to decide which settings tensor parallelism needs.
    replace("megatron.training.arguments:get_device_arch_version", lambda: 0)
    # The engine asserts `is_cuda` of what it sends between pipeline stages.
    replace("megatron.core.inference.communication_utils:_is_cuda", nothing)
    # The all-to-all dispatcher turns its split sizes into plain numbers only if it finds them on a GPU.
    replace("megatron.core.transformer.moe.token_dispatcher:maybe_move_tensor_to_cpu", _as_if_moved_to_the_host)
    # The engine appends to its KV cache with a Triton kernel; None selects its torch code.
    replace("megatron.core.inference.contexts.dynamic_context:triton_append_key_value_cache", None)
    # The straggler detector stays off without CUDA, though host events time it well. Its on/off switch
    # listens on every network interface, which a laptop should not do.
    wrap("megatron.core.utils:StragglerDetector.configure", _as_if_cuda_were_available)
    replace("megatron.core.utils:StragglerDetector._controller", nothing)
    # The Mamba mixer asks for mamba-ssm, of which it then builds only the norm. models/mamba.py has the rest.
    replace("megatron.core.ssm.mamba_mixer:HAVE_MAMBA_SSM", True)
    replace("megatron.core.ssm.mamba_mixer:ExtendedRMSNorm", GatedNorm)
    # Gloo fills the output on a thread of its own, which is outside the engine's inference mode.
    for module in ("layers", "mappings"):
        for name in ("dist_all_gather_func", "dist_reduce_scatter_func"):
            intercept(f"megatron.core.tensor_parallel.{module}:{name}", _through_a_normal_tensor)


def _answer_for_cuda() -> None:
    answers: dict[str, object] = {
        # Megatron builds no process groups if it counts no device.
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        # Host work is synchronous, so there is nothing to order or wait for.
        **dict.fromkeys(("set_device", "synchronize", "empty_cache", "set_stream"), nothing),
        "Stream": _Stream,
        "Event": _Event,
        "current_stream": lambda *args, **kwargs: _STREAM,
        "default_stream": lambda *args, **kwargs: _STREAM,
        "stream": lambda stream: contextlib.nullcontext(),
        "is_current_stream_capturing": lambda: False,
        # Megatron logs memory, and the straggler detector reads the device's sensors.
        "memory_stats": lambda *args: collections.defaultdict(int),
        "max_memory_allocated": lambda *args: peak_memory_bytes(),
        **dict.fromkeys(("memory_allocated", "memory_reserved", "max_memory_reserved"), lambda *args: 0),
        **dict.fromkeys(("temperature", "power_draw", "utilization", "clock_rate"), lambda *args: 0),
        # Checkpoints and the RNG tracker save and restore the device's generator.
        "manual_seed": _device_generator.manual_seed,
        "get_rng_state": lambda *args, **kwargs: _device_generator.get_state(),
        "set_rng_state": _set_device_rng_state,
    }
    for name, answer in answers.items():
        replace(f"torch.cuda:{name}", answer)
    # The engine marks NVTX ranges, which raise in a CPU build of torch.
    replace("torch.cuda.nvtx:_nvtx", mock.NonCallableMock(rangePushA=nothing, rangePop=nothing))


def _on_host[T](device: T) -> T | str:
    if isinstance(device, torch.device):
        return "cpu" if device.type == "cuda" else device
    is_cuda = type(device) is int or (isinstance(device, str) and device.startswith("cuda"))
    return "cpu" if is_cuda else device


def _with_host_device(factory: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(factory)
    def on_host(*args: object, **kwargs: object) -> object:
        if "device" in kwargs:
            kwargs["device"] = _on_host(kwargs["device"])
        kwargs.pop("pin_memory", None)
        return factory(*args, **kwargs)

    return on_host


def _to_host(to: Callable[..., object]) -> Callable[..., object]:
    with_keyword = _with_host_device(to)
    return lambda tensor, *args, **kwargs: with_keyword(tensor, *map(_on_host, args[:1]), *args[1:], **kwargs)


def _with_cuda_type_name(original: Callable[..., object], tensor: Tensor, *args: object, **kwargs: object) -> object:
    result = original(tensor, *args, **kwargs)
    return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result


def _as_if_moved_to_the_host(tensor: object, as_numpy: bool = False, record_stream: bool = False) -> object:
    return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor


def _as_if_cuda_were_available(function: Callable[..., object]) -> Callable[..., object]:
    return mock.patch("torch.cuda.is_available", lambda: True)(function)


def _with_unequal_pieces(all_gather: Callable[..., object]) -> Callable[..., object]:
    def gather(pieces: list[Tensor], own: Tensor, group: ProcessGroup | None = None, async_op: bool = False) -> object:
        if all(piece.shape == own.shape for piece in pieces):
            return all_gather(pieces, own, group, async_op)
        pieces[torch.distributed.get_rank(group)].copy_(own)
        for rank, piece in enumerate(pieces):
            torch.distributed.broadcast(piece, group=group, group_src=rank)
        return None

    return gather


def _through_a_normal_tensor(
    collective: Callable[..., object], output: Tensor, *args: object, **kwargs: object
) -> object:
    if not output.is_inference():
        return collective(output, *args, **kwargs)
    with torch.inference_mode(False):
        result = torch.empty_like(output)
    collective(result, *args, **kwargs)
    output.copy_(result)
    return None


_Generator = torch.Generator
_device_generator = _Generator()


def _set_device_rng_state(state: Tensor, *args: object, **kwargs: object) -> None:
    _device_generator.set_state(state)


class _AnyGenerator(type(_Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _Generator)


class _HostGenerator(_Generator, metaclass=_AnyGenerator):
    def __new__(cls, device: torch.device | str = "cpu") -> Any:
        return _Generator(_on_host(device))


class _Event:
    def __init__(self, *args: object, **kwargs: object) -> None:
        self._time = 0.0

    def record(self, stream: object = None) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end: "_Event") -> float:
        return (end._time - self._time) * 1000

    def query(self) -> bool:
        return True

    wait = synchronize = nothing


class _Stream:
    __init__ = wait_stream = wait_event = synchronize = nothing

    def record_event(self, event: _Event | None = None) -> _Event:
        event = event or _Event()
        event.record()
        return event


_STREAM = _Stream()
