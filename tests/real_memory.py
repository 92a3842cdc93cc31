"""The bytes of a run's real tensors, on the GPU's code paths. A rank writes them down after its first step."""

import collections
import gc
import json
import os
import sys
import weakref

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron_rl.device.delta_rule import scan
from megatron_rl.device.patching import wrap
from tests import delta_on_cpu, gpu_on_cpu

_CUBLAS_WORKSPACE = 2**25 + 1024
"""Transformer Engine's, of any model. A plan has it in what is not for tensors."""


def bytes_of(tensors, without=()):
    """Each storage counts once."""

    def storages(own):
        inner = (part for each in own for part in (_inner(each) or [each]) if torch.is_tensor(part))
        return {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in inner}

    others = storages(without)
    return sum(size for address, size in storages(tensors).items() if address not in others)


def _inner(tensor):
    """An FP8 tensor holds its bytes, and perhaps their transpose."""
    return [getattr(tensor, name) for name in ("_data", "_transpose") if hasattr(tensor, name)]


def _is_inside_a_kernel():
    """A stand-in computes with temporaries that the real kernel does not have."""
    frame = sys._getframe(2)
    while frame is not None:
        if frame.f_code.co_name in ("_in_one_kernel", "_its_gradient") or "te_on_cpu" in frame.f_code.co_filename:
            return True
        frame = frame.f_back
    return False


class Allocations(TorchDispatchMode):
    """The most bytes that the tensors made under it have had at once."""

    def __init__(self):
        super().__init__()
        self._live, self._now, self.peak, self.at_peak = {}, 0, 0, {}

    def __torch_dispatch__(self, operator, kinds, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        given = {id(each.untyped_storage()) for each in tree_leaves((args, kwargs)) if _is_plain(each)}
        for storage in (each.untyped_storage() for each in tree_leaves(result) if _is_plain(each)):
            if id(storage) not in given and id(storage) not in self._live and storage.nbytes() != _CUBLAS_WORKSPACE:
                self._live[id(storage)] = storage.nbytes(), _place(operator)
                self._now += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage))
        if self._now > self.peak and not _is_inside_a_kernel():
            self.peak, self.at_peak = self._now, dict(self._live)
        return result

    def _free(self, key):
        self._now -= self._live.pop(key)[0]

    def by_place(self):
        """Where the peak's bytes were made, which says why a plan is off."""
        places = collections.Counter()
        for size, place in self.at_peak.values():
            places[place] += size
        return dict(places.most_common(30))


def _is_plain(leaf):
    return type(leaf) in (torch.Tensor, torch.nn.Parameter) and leaf.layout == torch.strided


def _place(operator):
    frame, names = sys._getframe(2), []
    while frame is not None and len(names) < 2:
        if not any(part in frame.f_code.co_filename for part in ("/torch/", "/tests/", "/cpp_extensions/")):
            names.append(f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}")
        frame = frame.f_back
    return f"{operator.__name__} {' '.join(names)}"


def _in_one_kernel(function, leaves, shape):
    args, kwargs = torch.utils._pytree.tree_unflatten(leaves, shape)
    return function(*args, **kwargs)


def _its_gradient(ctx, grads):
    leaves = list(ctx.leaves)
    for place, tensor in zip(ctx.places, ctx.saved_tensors, strict=True):
        leaves[place] = tensor.detach().requires_grad_(tensor.requires_grad)
    with torch.enable_grad():
        outputs = tree_leaves(_in_one_kernel(ctx.function, leaves, ctx.shape))
        pairs = [(each, grad) for each, grad in zip(outputs, grads, strict=True) if grad is not None]
        torch.autograd.backward(*zip(*pairs, strict=True))
    return [leaf.grad if torch.is_tensor(leaf) else None for leaf in leaves]


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, function, shape, *leaves):
        ctx.function, ctx.shape = function, shape
        ctx.places = [place for place, leaf in enumerate(leaves) if torch.is_tensor(leaf)]
        ctx.leaves = [None if torch.is_tensor(leaf) else leaf for leaf in leaves]
        ctx.save_for_backward(*(leaves[place] for place in ctx.places))
        return _in_one_kernel(function, leaves, shape)

    @staticmethod
    def backward(ctx, *grads):
        return None, None, *_its_gradient(ctx, grads)


def fused(function):
    """As one kernel, such as torch.compile makes of pointwise code, it keeps only its inputs for the backward pass."""

    def kernel(*args, **kwargs):
        leaves, shape = torch.utils._pytree.tree_flatten((args, kwargs))
        return _Fused.apply(function, shape, *leaves)

    return kernel


_COMPILED_ON_A_GPU = """
    megatron_rl.models.spec:zero_centred_norm megatron_rl.models.lora:zero_centred_norm
    megatron_rl.device.delta_rule:convolve_rows
    megatron.core.fusions.fused_bias_swiglu:swiglu megatron.core.fusions.fused_bias_swiglu:swiglu_back
    megatron.core.fusions.fused_bias_swiglu:weighted_swiglu megatron.core.fusions.fused_bias_swiglu:weighted_swiglu_back
    megatron.core.fusions.fused_bias_geglu:geglu megatron.core.fusions.fused_bias_geglu:geglu_back
    megatron.core.transformer.attention:Attention._apply_output_gate
    megatron_rl.models.delta_net:DeltaNet._apply_gated_norm"""


def _as_fla_keeps(q, k, v, *, g, beta, **unused):
    """What flash-linear-attention 0.6 saves: its inputs side by side in memory, and a triangle for each 64 tokens."""
    triangles = v.new_empty(*v.shape[:3], 64)
    rule = fused(lambda q, k, v, g, beta, _: scan(q, k, v, g, beta, state=None)[0].to(v.dtype))
    return rule(q.contiguous(), k.contiguous(), v.contiguous(), g, beta, triangles), None


def _with_fused_activation(build):
    def built(experts, *args, **kwargs):
        build(experts, *args, **kwargs)
        if experts.config.activation_func.__name__ == "quick_gelu":  # the config holds the compiled function itself
            experts.config.activation_func = fused(experts.config.activation_func)

    return built


def watch(path):
    """For a launcher's `before`."""
    gpu_on_cpu.kernels()
    F.rms_norm = fused(F.rms_norm)
    wrap("megatron.core.transformer.moe.experts:TEGroupedMLP.__init__", _with_fused_activation)
    for target in _COMPILED_ON_A_GPU.split():
        wrap(target, fused)
    delta_on_cpu.with_fla()
    sys.modules["fla.ops.gated_delta_rule"].chunk_gated_delta_rule = _as_fla_keeps
    allocations = Allocations()

    def measuring(begin_step):
        def begin(worker, iteration):
            micro_batches = begin_step(worker, iteration)
            gc.collect()
            allocations.__enter__()
            return micro_batches

        return begin

    def until_the_update(before_update):
        def stop(worker, optimizer):
            allocations.__exit__(None, None, None)
            before_update(worker, optimizer)

        return stop

    def noting(end_step):
        def end(worker, *args):
            own = _resident() | {"places": allocations.by_place()}
            own["activations"] = allocations.peak - own["casts"]  # which the first pass makes, and which stay
            path.with_suffix(f".{torch.distributed.get_rank()}.json").write_text(json.dumps(own))
            os._exit(0 if torch.distributed.barrier() is None else 1)

        return end

    wrap("megatron_rl.training.worker:Worker.begin_step", measuring)
    wrap("megatron_rl.training.worker:Worker.before_update", until_the_update)
    wrap("megatron_rl.training.worker:Worker.end_step", noting)


def _resident():
    from megatron.core import parallel_state
    from megatron.core.distributed import DistributedDataParallel
    from megatron.core.inference.contexts.dynamic_context import DynamicInferenceContext
    from megatron.core.models.common.language_module.language_module import LanguageModule
    from megatron.core.optimizer import MegatronOptimizer

    gc.collect()
    objects = [each for each in gc.get_objects() if isinstance(type(each), type)]
    kinds = LanguageModule, DistributedDataParallel, MegatronOptimizer, DynamicInferenceContext
    models, wrappers, optimizers, caches = ([each for each in objects if issubclass(type(each), k)] for k in kinds)
    weights = [parameter for model in models for parameter in model.parameters()]
    casts = [cast for model in models for m in model.modules() for cast in getattr(m, "_fp8_workspaces", {}).values()]
    gradients = [each.grad_data for own in wrappers for each in own.buffers + own.expert_parallel_buffers]
    inner = [own.optimizer for own in optimizers if not hasattr(own, "chained_optimizers") and own.optimizer]
    masters = [tensor for own in inner for group in own.param_groups for tensor in group["params"]]
    states = [value for own in inner for state in own.state.values() for value in state.values()]
    names = "memory_buffer", "mamba_conv_states", "mamba_ssm_states"
    cache = [getattr(own, name, None) for own in caches for name in names]
    names = "conv_states", "ssm_states", "intermediate_conv_out", "intermediate_ssm_out"
    cache += [getattr(own.mamba_slot_allocator, name, None) for own in caches for name in names]
    cache += [getattr(getattr(own, "mamba_metadata", None), name, None) for own in caches for name in names]
    return {
        "stage": parallel_state.get_pipeline_model_parallel_rank(),
        "weights": bytes_of([*weights, *casts]),
        "casts": bytes_of(casts),
        "gradients": bytes_of([*gradients, *(tensor.grad for tensor in masters)]),
        "optimizer": bytes_of([*masters, *states], without=weights),
        "cache": bytes_of(cache),
    }
