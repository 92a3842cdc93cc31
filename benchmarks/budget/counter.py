"""Counting the waits, launches, collectives and bytes of a run on the stand-ins."""

import collections
import contextlib
import inspect
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._library.custom_ops import OPDEFS
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from benchmarks.budget.placement import is_on_device, mark, swap_everywhere, track_placement
from megatron_rl.device.cpu import as_cuda
from megatron_rl.device.patching import replace, wrap
from tests import gpu_on_cpu

type Counts = collections.Counter[str]
NAMES = ("waits", "launches", "kernels", "collectives", "host collectives", "bytes")

_WAITS = {"item", "is_nonzero", "equal", "_local_scalar_dense", "nonzero", "masked_select", "_unique2", "bincount"}
_ALLOCATES = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_TOUCHES_ONLY_SOME_ROWS = {"index", "index_select", "embedding", "gather", "index_copy_", "index_put_", "index_fill_"}


def _tensors(*values: Any) -> list[Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, Tensor) and not each.is_sparse]


def _bytes(tensors: list[Tensor]) -> int:
    """What is read of the KV cache and of the multicast buffers depends on the lengths, and is left out."""
    return sum(each.nbytes for each in tensors if not hasattr(each.untyped_storage(), "is_pool"))


class Counter(TorchDispatchMode):
    """A kernel is an operator that writes to the device, a Triton launch, or a call of Transformer Engine's extension.
    The host launches each kernel, or a graph that holds many."""

    def __init__(self) -> None:
        super().__init__()
        self._counts: Counts | None = None
        self._triton_launches = 0

    @contextlib.contextmanager
    def counting(self) -> Iterator[Counts]:
        counts: Counts = collections.Counter()
        with mock.patch.object(self, "_counts", counts), self:
            yield counts

    def paused(self) -> contextlib.AbstractContextManager[Any]:
        return mock.patch.object(self, "_counts", None)

    def add(self, counts: dict[str, int]) -> None:
        if self._counts is not None:
            self._counts.update(counts)

    def launch(self, size: int, kernels: int = 1, **others: int) -> None:
        self.add({"launches": kernels, "kernels": kernels, "bytes": size, **others})

    def __torch_dispatch__(self, operator: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name, launched = kwargs or {}, operator._opname, self._triton_launches
        with self.paused():
            result = operator(*args, **kwargs)
            if operator.namespace == "megatron_rl":
                self._launch_without_running(operator, args, kwargs)
        inputs, outputs = _tensors(args, kwargs), _tensors(result)
        if not (gpu_on_cpu.Graph.capturing or any(map(is_on_device, inputs))):
            self.add({"host collectives": operator.namespace == "c10d"})
        elif name == "copy_" and is_on_device(args[0]) != is_on_device(args[1]) and not gpu_on_cpu.Graph.capturing:
            self.launch(args[0].nbytes, waits=not (args[2:] == (True,) or kwargs.get("non_blocking")))
        else:
            addresses = {each.untyped_storage()._cdata for each in inputs}
            new = [mark(each) for each in outputs if each.untyped_storage()._cdata not in addresses]
            writes = operator._schema.is_mutable and torch.Tag.inplace_view not in operator.tags
            is_collective = operator.namespace == "c10d" or (name == "kernel" and "-" in args[3])
            if name in _WAITS:
                self.launch(_bytes(inputs), waits=1)
            elif (new or writes or is_collective) and name not in _ALLOCATES:
                size = _bytes(inputs + new)
                if name in _TOUCHES_ONLY_SOME_ROWS:
                    size = 2 * _bytes(new or inputs[-1:])
                self.launch(size, max(1, self._triton_launches - launched), collectives=is_collective)
        return result

    def _launch_without_running(self, operator: Any, args: Any, kwargs: Any) -> None:
        """A stand-in has given the result. The operator's own code shows how many kernels that takes."""
        from triton.runtime.interpreter import InterpretedFunction
        from triton.runtime.jit import JITFunction

        def count(*args: Any, **kwargs: Any) -> None:
            self._triton_launches += 1

        with mock.patch.object(JITFunction, "run", count), mock.patch.object(InterpretedFunction, "run", count):
            OPDEFS[operator.name()]._init_fn(*args, **kwargs)

    def as_one_kernel(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            with self.paused():
                result = function(*args, **kwargs)
            # Bytes are cuBLAS's workspace.
            if tensors := {id(each): each for each in _tensors(args, kwargs, result) if each.dtype != torch.uint8}:
                self.launch(_bytes(list(map(mark, tensors.values()))))
            return result

        return call


def count_run(path: Path) -> None:
    """Call on each rank, once the stand-ins are in place. The first writes a line for each engine step and each
    training step's mean bin."""
    counter = Counter()
    track_placement(lambda tensor, waits: counter.launch(tensor.nbytes, waits=waits))
    for waiting in ("_Event.synchronize", "_Stream.synchronize"):
        replace(f"{as_cuda.__name__}:{waiting}", lambda *args: counter.add({"waits": 1}))
    replace("torch.cuda:synchronize", lambda *args: counter.add({"waits": 1}))
    _count_graphs(counter)
    _count_as_on_a_gpu(counter)

    def record(kind: str, counts: Counts, share: int = 1, **facts: Any) -> None:
        if torch.distributed.get_rank() == 0:
            with path.open("a") as file:
                print(json.dumps({"kind": kind, **facts, **{name: counts[name] / share for name in NAMES}}), file=file)

    def stepping(step: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def counted(generator: Any) -> Any:
            generator._context.memory_buffer.untyped_storage().is_pool = True
            before = generator.tokens_sampled
            with counter.counting() as counts:
                finished = step(generator)
            is_decoding = generator._engine.decode_only
            facts = {"tokens": generator.tokens_sampled - before, "finished": len(finished)}
            record("decoding" if is_decoding.consumed and is_decoding.launched else "admitting", counts, **facts)
            return finished

        return counted

    def training(choose: Callable[..., Any]) -> Callable[..., Any]:
        def counted(*args: Any, **kwargs: Any) -> Any:
            with counter.counting() as counts:
                result = choose()(*args, **kwargs)
            record("training", counts, kwargs["num_microbatches"])
            return result

        return lambda *args, **kwargs: counted

    def uncounted(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            with counter.paused():
                return function(*args, **kwargs)

        return call

    wrap("megatron_rl.generation.megatron.generator:EngineGenerator.step", stepping)
    wrap("megatron.training.training:get_forward_backward_func", training)
    wrap("torch.distributed:Work.wait", uncounted)  # gloo copies its result from a buffer of its own
    wrap("megatron.training.training:finalize_model_grads", uncounted)  # once a step, however many bins there are


def _count_graphs(counter: Counter) -> None:
    capture, replay = torch.cuda.graph, gpu_on_cpu.Graph.replay

    @contextlib.contextmanager
    def capturing(graph: Any, **options: Any) -> Iterator[None]:
        with capture(graph, **options), counter.counting() as graph.counts:
            yield

    def replaying(graph: Any) -> None:
        counter.add({**graph.counts, "launches": 1})
        with counter.paused(), _disable_current_modes():
            replay(graph)

    def pooled(allocate: Callable[..., None], name: str) -> Callable[..., None]:
        def allocating(owner: Any, *args: Any, **kwargs: Any) -> None:
            allocate(owner, *args, **kwargs)
            getattr(owner, name).untyped_storage().is_pool = True

        return allocating

    torch.cuda.graph, gpu_on_cpu.Graph.replay = capturing, replaying
    inference = "megatron.core.inference"
    context = f"{inference}.contexts.dynamic_context:DynamicInferenceContext"
    wrap(f"{context}._allocate_memory_buffer", lambda allocate: pooled(allocate, "memory_buffer"))
    wrap(f"{inference}.symmetric_memory:SymmetricMemoryBuffer.__init__", lambda make: pooled(make, "symm_buffer"))


def _count_as_on_a_gpu(counter: Counter) -> None:
    """What is one kernel there and many operators here."""
    from megatron_rl.device import backend
    from megatron_rl.device.backend import cpu, gpu

    backend.of = lambda tensor: gpu
    gpu.TILE_MULTIPLE = 1  # a real vocabulary has many tiles, of which one more for the odd columns is a small part
    gpu.logit_statistics, gpu.logit_gradient = map(counter.as_one_kernel, (cpu.logit_statistics, cpu.logit_gradient))
    gpu.matmul = counter.as_one_kernel(lambda left, right: left.float() @ right.float())
    gpu._add_to_float32 = counter.as_one_kernel(lambda total, a, b: total.addmm_(a.float(), b.float()))
    for name in ("swiglu", "swiglu_back", "weighted_swiglu", "weighted_swiglu_back"):  # torch.compile fuses them
        wrap(f"megatron.core.fusions.fused_bias_swiglu:{name}", counter.as_one_kernel)
    if extension := sys.modules.get("transformer_engine_torch"):
        for name, function in inspect.getmembers(extension, inspect.isfunction):
            if not name.startswith("_") and function.__module__ == extension.__name__:
                swap_everywhere(function, counter.as_one_kernel(function), "transformer_engine")
