"""Stand-ins that let a CPU run take the GPU's branches. They show the logic around kernels, and nothing of kernels.

`graphs` records operators and replays them on the same memory, with no Python in between, as a CUDA graph does. So a
graph that reads stale weights, inputs or lengths gives wrong numbers here too, and one that reads freed memory raises.
"""

import contextlib
import functools
import itertools
import sys
import types
from typing import NamedTuple
from unittest import mock

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from megatron_rl.device.attention import AttentionSpec
from megatron_rl.device.cpu.attention import paged_attention
from megatron_rl.generation.megatron.sampler import sample
from tests import delta_on_cpu, qk_norm_on_cpu


def _scores(query, key, scale, window):
    """[heads, queries, keys] for one span, with the mask and the window aligned at the bottom right."""
    behind = torch.arange(len(key) - len(query), len(key))[:, None] - torch.arange(len(key))
    hidden = (behind < 0) | (behind >= (window or len(key)))
    scores = torch.einsum("qhd,khd->hqk", query.float(), _by_head(key, query)) * scale
    return scores.masked_fill(hidden, -torch.inf)


def _by_head(tensor, query):
    return tensor.float().repeat_interleave(query.shape[1] // tensor.shape[1], dim=1)


def _span_forward(query, key, value, scale, window):
    scores = _scores(query, key, scale, window)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), _by_head(value, query)), scores.logsumexp(-1).T


def _span_backward(query, grad, out, lse, key, value, scale, window):
    """As the real kernel does, it trusts the output and the log-sum-exp that it is given."""
    weights, grad = (_scores(query, key, scale, window) - lse.T[..., None]).exp(), grad.float()
    of_weights = torch.einsum("qhd,khd->hqk", grad, _by_head(value, query))
    of_scores = weights * (of_weights - (grad * out).sum(-1).T[..., None]) * scale
    by_head = torch.einsum("hqk,qhd->khd", of_scores, query.float()), torch.einsum("hqk,qhd->khd", weights, grad)
    by_group = (each.unflatten(1, (key.shape[1], -1)).sum(2) for each in by_head)
    return torch.einsum("hqk,khd->qhd", of_scores, _by_head(key, query)), *by_group


def _variable_length(of_span, by_query, by_key, layout, scale, window_size_left=None, window_size_right=None):
    query_starts, key_starts, most_queries, most_keys, dropout, is_causal = layout[:6]
    assert query_starts.dtype == key_starts.dtype == torch.int32 and is_causal and not (dropout or window_size_right)
    assert all(each.stride(2) == 1 and each.shape[2] == by_query[0].shape[2] for each in (by_query[0], *by_key))
    queries, keys = query_starts.diff().tolist(), key_starts.diff().tolist()
    assert max(queries) <= most_queries and max(keys) <= most_keys
    spans = zip(*(each.split(queries) for each in by_query), *(each.split(keys) for each in by_key), strict=True)
    window = _window(window_size_left)
    return [torch.cat(parts) for parts in zip(*(of_span(*span, scale, window) for span in spans), strict=True)]


def _window(left):
    """flash-attn counts the keys before the query's own."""
    return None if left is None or left < 0 else left + 1


_LIBRARIES = []


def fused_spans():
    """Gives PyTorch's variable-length operator a CPU kernel, so its schema and its derivative are the real ones."""
    if _LIBRARIES:
        return

    def forward(query, key, value, *layout, **options):
        assert layout[4:] == (0.0, True, False) and min(layout[2:4]) > 1
        out, lse = _variable_length(_span_forward, [query], [key, value], layout, **options)
        return out.to(query.dtype).contiguous(), lse.T.contiguous(), *(query.new_empty(0) for _ in range(3))

    def backward(grad, query, key, value, out, lse, *layout, **options):
        assert lse.is_contiguous() and lse.dtype == torch.float32 and grad.dtype == out.dtype == query.dtype
        grads = _variable_length(_span_backward, [query, grad, out, lse.T], [key, value], layout, **options)
        return tuple(each.to(query.dtype) for each in grads)

    _LIBRARIES.append(torch.library.Library("aten", "IMPL"))
    _LIBRARIES[0].impl("_flash_attention_forward", forward, "CPU")
    _LIBRARIES[0].impl("_flash_attention_backward", backward, "CPU")


def _paged(query, keys, values, starts, lengths, table, scale, most_queries, window=None, sinks=None):
    assert starts.diff().max() <= most_queries
    widths = {"head_dim": query.shape[2], "value_head_dim": values.shape[3]}
    spec = AttentionSpec(scale=scale, window=window, has_sink=sinks is not None, **widths)
    return paged_attention(query, keys, values, starts, lengths, table, spec, sinks)


def _paged_lse(query, keys, starts, lengths, table, scale, window):
    """[heads, rows]. As in flash-attn, it is infinite where a row has no keys."""
    lse = torch.full(query.shape[1::-1], torch.inf)
    for (start, stop), length, blocks in zip(itertools.pairwise(starts.tolist()), lengths, table, strict=True):
        if stop > start:
            own = keys[blocks[: -(-length // keys.shape[1])]].flatten(0, 1)[:length]
            lse[:, start:stop] = _scores(query[start:stop], own, scale, window).logsumexp(-1)
    return lse


def _latent(query, cache, starts, lengths, table, scale, most_queries, value_head_dim):
    keys = cache.unsqueeze(2)
    return _paged(query, keys, keys[..., :value_head_dim], starts, lengths, table, scale, most_queries)


def _rope(x, angles, interleaved, transposed=False):
    from megatron.core.models.common.embeddings.rope_utils import _apply_rotary_pos_emb_bshd

    assert angles.shape[:-1] == x.shape[:1] and angles.dtype == torch.float32
    turns = (-angles if transposed else angles)[:, None, None]
    return _apply_rotary_pos_emb_bshd(x[:, None], turns, interleaved)[:, 0].contiguous()


def _norm_rope_append(mixed, query_weight, key_weight, eps, angles, positions, keys, values, blocks, slots, *more):
    interleaved, dummy_block = more
    rows = len(mixed)
    query, key, value = mixed[:, :, :-2].flatten(1, 2), mixed[:, :, -2], mixed[:, :, -1]
    if query_weight is not None:
        query = torch.nn.functional.rms_norm(query, query_weight.shape, query_weight, eps)
        key = torch.nn.functional.rms_norm(key, key_weight.shape, key_weight, eps)
    query, key = (_rope(each.float(), angles[positions[:rows]], interleaved).to(mixed.dtype) for each in (query, key))
    real = blocks[:rows] != dummy_block
    places = blocks[:rows][real], slots[:rows][real]
    keys[places], values[places] = key[real], value[real]
    return query


def _sample(logits, temperature, top_k, top_p, draws, raw_logprobs, truncates):
    assert truncates == bool(top_k.any() or top_p.any())
    tokens, logprobs = sample(logits, temperature, top_k, top_p, draws)
    return tokens, (logits.log_softmax(1) if raw_logprobs else logprobs).gather(1, tokens[:, None]).squeeze(1)


def kernels(interpreted=False):
    """The layers choose as on an H100, in float32 too. Triton's kernels are interpreted, or replaced by PyTorch's."""
    from megatron_rl.device import backend, machine
    from megatron_rl.device.cpu.native import library
    from megatron_rl.device.gpu import kernel_choice
    from megatron_rl.device.gpu.kernels import delta_step, qkv, rope
    from megatron_rl.device.gpu.kernels import paged_attention as in_triton
    from megatron_rl.device.gpu.kernels import sampler as sampling
    from megatron_rl.generation.megatron import sampler

    library.lack = lambda: "this stands for a GPU"  # a graph records only torch's operators
    fused_spans()
    qk_norm_on_cpu.install()
    h100 = types.SimpleNamespace(has_gpu=lambda: True, capability=lambda: (9, 0), upload=lambda x: machine.upload(x))
    h100.assumed = None
    backend.machine = kernel_choice.machine = sampler.machine = h100
    kernel_choice._HALF += (torch.float32,)
    if not interpreted:
        in_triton.paged_attention.register_kernel("cpu", _paged)
        in_triton.latent_attention.register_kernel("cpu", _latent)
        delta_step.delta_step.register_kernel("cpu", delta_on_cpu.step)
        rope._rope.register_kernel("cpu", _rope)
        qkv.norm_rope_append.register_kernel("cpu", _norm_rope_append)
        sampling.sample.register_kernel("cpu", _sample)


def flash_attn():
    """FlashAttention-2's two paged calls, with its demands on the block size."""
    from megatron.core import utils
    from megatron.core.transformer import attention

    def prefill(
        q, k, v, starts, key_starts, most_queries, most_keys, *, softmax_scale, causal, window_size, block_table,
        return_attn_probs, **unused,
    ):  # fmt: skip
        assert causal and k.shape[1] % 256 == 0
        step, window = (starts, key_starts.diff(), block_table, softmax_scale), _window(window_size[0])
        out = _paged(q, k, v, *step, most_queries, window)
        return (out, _paged_lse(q, k, *step, window), None) if return_attn_probs else out

    def decode(
        q, k_cache, v_cache, cache_seqlens, softmax_scale, window_size, block_table, return_softmax_lse=False, **unused
    ):
        assert q.shape[:2] == (len(cache_seqlens), 1)
        starts = torch.cat([cache_seqlens.new_zeros(1), (cache_seqlens > 0).cumsum(0)])
        step, window = (starts, cache_seqlens, block_table, softmax_scale), _window(window_size[0])
        out = _paged(q[:, 0], k_cache, v_cache, *step, 1, window)[:, None]
        return (out, _paged_lse(q[:, 0], k_cache, *step, window).T[..., None]) if return_softmax_lse else out

    kernels()
    sys.modules["megatron_rl.device.gpu.kernels.paged_attention"].paged_attention = None
    attention.flash_attn_varlen_func, attention.flash_attn_with_kvcache = prefill, decode
    utils.is_fa_min_version = lambda version: True


class _Outside(NamedTuple):
    """Memory that the graph did not allocate. It knows the address, and does not keep it alive."""

    storage: StorageWeakRef
    address: int
    dtype: torch.dtype
    view: tuple

    def tensor(self):
        storage = torch.UntypedStorage._new_with_weak_ptr(self.storage.cdata)
        if storage is None or storage.data_ptr() != self.address:
            raise RuntimeError(f"a graph uses memory that was freed or moved: {self.dtype} {self.view}")
        return torch.empty(0, dtype=self.dtype).set_(storage, *self.view)


def _view(tensor):
    return tensor.storage_offset(), tuple(tensor.shape), tensor.stride()


class Graph(TorchDispatchMode):
    capturing = False

    def __init__(self):
        super().__init__()
        self._calls, self._own, self._overwritten = [], set(), {}

    def __torch_dispatch__(self, operator, kinds, args=(), kwargs=None):
        kwargs = kwargs or {}
        given = dict(zip((each.name for each in operator._schema.arguments), args, strict=False)) | kwargs
        written = [given.get(a.name) for a in operator._schema.arguments if a.alias_info and a.alias_info.is_write]
        for storage in (each.untyped_storage() for each in tree_leaves(written) if each is not None):
            if storage._cdata not in self._own:
                self._overwritten.setdefault(storage._cdata, (storage, storage.clone()))
        if operator is torch.ops.aten.lift_fresh.default:  # torch.tensor(…)
            self._own.add(args[0].untyped_storage()._cdata)
            self._calls.append((torch.clone, (args[0].clone(),), {}, [self._remember(args[0])]))
        inputs = {each.untyped_storage()._cdata for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)}
        result = _finished(operator(*args, **kwargs))
        outputs = [
            each if torch.is_tensor(each) and each.untyped_storage()._cdata not in inputs else None
            for each in tree_leaves(result)
        ]
        self._own |= {each.untyped_storage()._cdata for each in outputs if each is not None}
        is_view = operator.is_view and all(each is None for each in outputs)  # `reshape` may copy
        if not (is_view or torch.Tag.inplace_view in operator.tags or operator.namespace == "profiler"):
            self._calls.append((operator, *tree_map_only(torch.Tensor, self._remember, (args, kwargs, outputs))))
        return result

    def _remember(self, tensor):
        storage = tensor.untyped_storage()
        if storage._cdata in self._own or not storage.nbytes():
            return torch.empty(0, dtype=tensor.dtype).set_(storage, *_view(tensor))
        return _Outside(StorageWeakRef(storage), storage.data_ptr(), tensor.dtype, _view(tensor))

    def undo(self):
        """A capture runs nothing."""
        for storage, before in self._overwritten.values():
            storage.copy_(before)
        self._overwritten.clear()

    @torch.inference_mode()
    def replay(self):
        def is_outside(leaf):
            return isinstance(leaf, _Outside)

        for operator, *inputs, outputs in self._calls:
            args, kwargs = tree_map(
                lambda leaf: leaf.tensor() if is_outside(leaf) else leaf, inputs, is_leaf=is_outside
            )
            for output, value in zip(outputs, tree_leaves(_finished(operator(*args, **kwargs))), strict=True):
                if output is not None:
                    output.copy_(value)

    def reset(self):
        self._calls = None

    def register_generator_state(self, state):
        pass


def _finished(result):
    for work in tree_leaves(result):
        if isinstance(work, torch.ScriptObject) and work._has_method("wait"):
            work.wait()
    return result


@contextlib.contextmanager
def _capture(graph, **unused):
    Graph.capturing = True
    # The collective has been waited for. Gloo would copy its result again, from a buffer of its own.
    waited = mock.patch.object(torch.distributed.Work, "wait", lambda *args: True)
    with graph, waited, mock.patch("torch.get_rng_state", lambda: torch.zeros(1)):  # which the host reads
        yield
    Graph.capturing = False
    graph.undo()


def graphs(interpreted=False):
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer import cuda_graphs

    from megatron_rl.device import machine
    from megatron_rl.device.cpu import as_cuda
    from megatron_rl.device.install import install

    install()
    kernels(interpreted)
    machine.gpu_lack = lambda: None
    pools = itertools.count()
    torch.cuda.CUDAGraph, torch.cuda.graph, torch.cuda.graph_pool_handle = Graph, _capture, lambda: (0, next(pools))
    torch.cuda.is_current_stream_capturing, torch.cuda.memory_snapshot = lambda: Graph.capturing, list
    torch.cuda.default_generators = (as_cuda._device_generator,)
    torch._C._cuda_beginAllocateCurrentThreadToPool = torch._C._cuda_endAllocateToPool = lambda *args: None
    cuda_graphs._ensure_generator_state_is_cudagraph_safe = lambda generator: generator
    cuda_graphs.cudagraph_needs_generator_registration = lambda: True

    def get_state(*args, graph_safe=False, **unused):
        if Graph.capturing:
            return as_cuda._device_generator
        return as_cuda._device_generator.clone_state() if graph_safe else as_cuda._device_generator.get_state()

    def set_state(state, *args, **unused):
        if not Graph.capturing:
            as_cuda._device_generator.set_state(state if torch.is_tensor(state) else state.get_state())

    random._get_cuda_rng_state, random._set_cuda_rng_state = get_state, set_state
    if distributed := sys.modules.get("transformer_engine.pytorch.distributed"):
        distributed._get_cuda_rng_state = functools.partial(get_state, graph_safe=True)
        distributed._set_cuda_rng_state = set_state
