"""The Triton kernels against PyTorch: on a GPU if there is one, and otherwise in Triton's interpreter.

The interpreter shows indexing, masks and arithmetic in float32 and float16, but no bfloat16, race or speed. Compiling
shows that a kernel builds and fits. Fake tensors show shapes, devices and host syncs, and run no kernel.
"""

import contextlib
import re
import sysconfig
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron_rl.device import backend
from megatron_rl.device.attention import AttentionSpec
from megatron_rl.device.cpu.attention import paged_attention as plain_paged_attention
from megatron_rl.device.gpu import kernels
from megatron_rl.models import logprobs
from tests import dense_attention, kernel_runs
from tests.kernel_runs import (
    DEVICE,
    GPU,
    HALF,
    SHARED_MEMORY,
    TOLERANCE,
    assert_close,
    compiling_for,
    needs_gpu,
    on_gpu,
    resources,
)

pytestmark = kernel_runs.needs_triton
run = pytest.fixture(kernel_runs.running, scope="module", name="run")
compiler = pytest.fixture(kernel_runs.compiling, scope="module", name="compiler")


def paged_step(counts, lengths, heads, groups, head_dim, block, dtype, device=DEVICE):
    """A step as the engine pads it, with NaN wherever nothing was written, and queries that are a strided view."""
    torch.manual_seed(0)
    needed = [-(-length // block) for length in lengths]
    free = torch.randperm(sum(needed) + 1).tolist()
    table = torch.full((len(counts), max(needed) + 1), -1, dtype=torch.int32)
    caches = torch.full((2, len(free), block, groups, head_dim), torch.nan, dtype=dtype)
    for request, length in enumerate(lengths):
        table[request, : needed[request]] = torch.tensor([free.pop() for _ in range(needed[request])])
        places = torch.arange(length)
        caches[:, table[request, places // block], places % block] = torch.randn(2, length, groups, head_dim).to(dtype)
    query = torch.randn(sum(counts) + 3, heads + 1, 2 * head_dim).to(dtype)
    query[sum(counts) :] = torch.nan
    starts = torch.tensor([0, *counts]).cumsum(0).int()
    others = (*caches, starts, torch.tensor(lengths).int(), table)
    return [query.to(device)[:, :heads, :head_dim], *(tensor.to(device) for tensor in others)]


def plain_attention(step):
    exact = [tensor.cpu().float() if tensor.is_floating_point() else tensor.cpu() for tensor in step]
    dim = step[0].shape[2]
    return plain_paged_attention(*exact, AttentionSpec(scale=dim**-0.5, head_dim=dim, value_head_dim=dim))


def attend(step, most_queries):
    from megatron_rl.device.gpu.kernels.paged_attention import paged_attention

    return paged_attention(*step, step[0].shape[2] ** -0.5, most_queries)


def check_attention(counts, lengths, most_queries, shape, dtype):
    step = paged_step(counts, lengths, *shape, dtype)
    actual = attend(step, most_queries)
    assert_close(actual, plain_attention(step), dtype)
    assert not actual[sum(counts) :].any()


STEPS = {
    "decode": ([1, 1, 0, 1, 1, 0], [1, 256, 0, 257, 70, 0], 1),
    "mixed": ([1, 1, 0, 33, 16, 2, 0, 0], [70, 1, 0, 33, 81, 66, 0, 0], 33),
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    ("shape", "dtype"),  # heads, groups, head_dim, block size
    [
        ((6, 2, 8, 4), torch.float32),
        ((1, 1, 80, 256), torch.float32),
        ((7, 1, 96, 24), HALF),
        ((20, 1, 256, 16), HALF),
        *on_gpu((16, 8, 128, 16), torch.float32),
        *on_gpu((16, 8, 128, 256), HALF),
        *on_gpu((9, 3, 64, 16), torch.float16),
    ],
    ids=str,
)
def test_paged_attention(run, step, shape, dtype):
    run(check_attention, *STEPS[step], shape, dtype)


@pytest.mark.parametrize(
    ("counts", "lengths", "most_queries", "shape", "dtype"),
    [
        ([1], [8193], 1, (2, 1, 8, 16), torch.float32),  # each split is longer than the shortest
        ([1], [8192], 1, (2, 1, 8, 16), torch.float32),  # every split is full
        ([1], [5], 64, (2, 1, 8, 16), torch.float32),  # a graph with room for prompts takes a decoding step
        ([0, 0], [0, 0], 1, (2, 1, 8, 16), torch.float32),
        *on_gpu([1, 1] + [0] * 62, [32768, 9000] + [0] * 62, 1, (16, 8, 128, 16), HALF),
        *on_gpu([1] * 512, list(range(1, 513)), 1, (16, 8, 128, 16), HALF),
        *on_gpu([1] * 50 + [1500, 700, 0], [900] * 50 + [1500, 3000, 0], 4096, (16, 8, 128, 16), HALF),
    ],
)
def test_paged_attention_at_the_extremes(run, counts, lengths, most_queries, shape, dtype):
    run(check_attention, counts, lengths, most_queries, shape, dtype)


def check_variant(counts, lengths, most_queries, shape, dtype, window=None, sink_dtype=None, value_dim=None):
    from megatron_rl.device.gpu.kernels.paged_attention import paged_attention

    query, keys, values, *requests = paged_step(counts, lengths, *shape, dtype)
    values, dim = values[..., :value_dim].contiguous(), shape[2]
    sinks = sink_dtype and (2 * torch.randn(shape[0]) + 2).to(DEVICE, sink_dtype)
    spec = AttentionSpec(scale=dim**-0.5, head_dim=dim, value_head_dim=values.shape[3], window=window)
    expected = dense_attention.of_step(query, keys, values, *requests, spec, sinks)
    dense_attention.spoil_unseen([keys, values], *requests, window)
    actual = paged_attention(query, keys, values, *requests, spec.scale, most_queries, window, sinks)
    assert_close(actual, expected, dtype)
    assert not actual[sum(counts) :].any()


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    ("shape", "dtype", "window", "sink_dtype", "value_dim"),
    [
        ((6, 2, 8, 4), torch.float32, 1, None, None),
        ((6, 2, 8, 4), torch.float32, 5, HALF, None),
        ((2, 1, 24, 16), torch.float32, None, torch.float32, 12),
        ((1, 1, 256, 16), HALF, 2, None, None),  # a tile's last queries see nothing of its first keys
        ((8, 1, 64, 16), HALF, 1000, torch.float32, None),
        *on_gpu((64, 8, 64, 16), HALF, 128, HALF, None),
    ],
    ids=str,
)
def test_paged_attention_with_windows_sinks_and_narrow_values(run, step, shape, dtype, window, sink_dtype, value_dim):
    run(check_variant, *STEPS[step], shape, dtype, window, sink_dtype, value_dim)


@pytest.mark.parametrize("window", [256, 257, 600])
def test_a_window_is_split_and_its_sink_counts_once(run, window):
    run(check_variant, [1] * 3, [900, 300, 3], 1, (2, 1, 8, 16), torch.float32, window, torch.float32)


def attend_latents(step, most_queries, value_dim):
    from megatron_rl.device.gpu.kernels.paged_attention import latent_attention

    query, keys, _, *requests = step
    return latent_attention(query, keys[:, :, 0], *requests, query.shape[2] ** -0.5, most_queries, value_dim)


def check_latents(counts, lengths, most_queries, heads, dim, value_dim, dtype):
    step = query, keys, _, *requests = paged_step(counts, lengths, heads, 1, dim, 64, dtype)
    spec = AttentionSpec(scale=dim**-0.5, head_dim=dim, value_head_dim=value_dim)
    actual = attend_latents(step, most_queries, value_dim)
    assert_close(actual, dense_attention.of_step(query, keys, keys[..., :value_dim], *requests, spec), dtype)
    assert not actual[sum(counts) :].any()


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    ("shape", "dtype"),  # heads, head_dim, value head_dim
    [
        ((5, 24, 16), torch.float32),
        ((20, 20, 16), torch.float32),  # the second tile of heads is not full
        ((3, 40, 12), HALF),
        *on_gpu((128, 576, 512), HALF),
        *on_gpu((20, 576, 512), HALF),
    ],
    ids=str,
)
def test_latent_attention(run, step, shape, dtype):
    run(check_latents, *STEPS[step], *shape, dtype)


@pytest.mark.parametrize("count", [1, 2])
def test_latent_attention_at_its_real_width(run, count):
    run(check_latents, [count, 0], [260, 0], count, 40, 576, 512, HALF)


def far_blocks(block, groups, head_dim):
    """A cache whose last blocks lie past 2³¹ elements. A CPU gives memory only to the pages that are touched."""
    blocks = 2**31 // (block * groups * head_dim) + 64
    return torch.empty(blocks, block, groups, head_dim, dtype=HALF, device=DEVICE), blocks - 64


def check_far_attention():
    for counts, lengths, most_queries in (([1], [40], 1), ([9], [40], 9)):
        step = query, keys, values, starts, key_lengths, table = paged_step(counts, lengths, 4, 2, 16, 16, HALF)
        cache, first = far_blocks(16, 2, 16)
        cache[first : first + len(keys)], cache[first + 32 : first + 32 + len(keys)] = keys, values
        actual = attend([query, cache[:-32], cache[32:], starts, key_lengths, table + first], most_queries)
        assert_close(actual, plain_attention(step), HALF)


def test_paged_attention_reaches_past_two_billion_elements(run):
    run(check_far_attention)


@needs_gpu
@pytest.mark.parametrize("step", STEPS)
def test_a_captured_step_follows_new_lengths(step):
    counts, lengths, most_queries = STEPS[step]
    captured = paged_step(counts, lengths, 16, 8, 128, 16, HALF)
    attend(captured, most_queries)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        actual = attend(captured, most_queries)
    later = paged_step(counts[::-1], lengths[::-1], 16, 8, 128, 16, HALF)
    for old, new in zip(captured, later, strict=True):
        old.copy_(new)
    graph.replay()
    assert_close(actual, plain_attention(later), HALF)


def check_rope(rows, heads, head_dim, rotary_dim, interleaved, dtype):
    from megatron.core.models.common.embeddings.rope_utils import _apply_rotary_pos_emb_bshd

    from megatron_rl.device.gpu.kernels.rope import apply_rope

    torch.manual_seed(0)
    # Angles reach the model's length. A pair's two differ here, so that a mix-up between them shows.
    fused, angles = torch.randn(rows, heads, 3 * head_dim).to(dtype), torch.rand(rows, rotary_dim) * 40000
    probe = torch.randn(head_dim, heads, rows).to(dtype).permute(2, 1, 0)
    exact, fused = fused.double().requires_grad_(), fused.to(DEVICE).requires_grad_()
    keys = slice(head_dim, 2 * head_dim)
    expected = _apply_rotary_pos_emb_bshd(exact[:, None, :, keys], angles.double()[:, None, None], interleaved)[:, 0]
    actual = apply_rope(fused[..., keys], angles.to(DEVICE), interleaved)
    assert_close(actual, expected, dtype)
    actual.backward(probe.to(DEVICE))
    expected.backward(probe.double())
    assert_close(fused.grad, exact.grad, dtype)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("shape", "dtype"),  # rows, heads, head_dim, rotary head_dim
    [
        ((5, 3, 8, 8), torch.float32),
        ((3, 9, 80, 20), torch.float32),
        ((1, 1, 96, 96), HALF),
        *on_gpu((4099, 16, 128, 128), HALF),
    ],
    ids=str,
)
def test_rope_and_its_gradient_match_megatron(run, shape, interleaved, dtype):
    run(check_rope, *shape, interleaved, dtype)


def check_head(rows, head_dim, vocab_size, tile, temperature, with_entropy, dtype):
    torch.manual_seed(0)
    hidden, weight = (
        torch.randn(rows, head_dim).to(dtype),
        (torch.randn(vocab_size + 28, head_dim) * 2 / head_dim**0.5).to(dtype),
    )
    weight[vocab_size:] = torch.nan
    targets, probe = torch.randint(vocab_size, (rows,)), torch.randn(rows, 2).T.to(DEVICE)
    edges = torch.tensor([0, vocab_size - 1, tile - 1, tile])[:rows].clamp(max=vocab_size - 1)
    targets[:4] = edges
    targets = targets.to(DEVICE)
    inputs = [tensor.to(DEVICE).requires_grad_() for tensor in (hidden, weight)]
    exact = [tensor.detach().double().requires_grad_() for tensor in inputs]
    table = (exact[0] @ exact[1][:vocab_size].T / temperature).log_softmax(-1)
    expected = torch.stack([table.gather(1, targets[:, None])[:, 0], -(table.exp() * table).sum(dim=1)])
    expected, probe = (expected, probe) if with_entropy else (expected[0], probe[0])
    fused = {name: getattr(backend.gpu, name) for name in ("logit_statistics", "logit_gradient", "TILE_MULTIPLE")}
    with mock.patch.multiple(backend.of(targets), TILE_LOGITS=rows * tile, **fused):
        actual = logprobs.target_logprobs(*inputs, targets, vocab_size, temperature, None, with_entropy)
        grads = torch.autograd.grad(actual, inputs, probe)
    # Logits rounded to bfloat16 would miss this a hundredfold.
    torch.testing.assert_close(actual.double(), expected, atol=1e-5 if dtype == torch.float32 else 2e-4, rtol=1e-5)
    for grad, expected_grad in zip(grads, torch.autograd.grad(expected, exact, probe.double()), strict=True):
        assert grad.dtype == dtype
        assert (grad - expected_grad).norm() <= TOLERANCE[dtype] * expected_grad.norm()


@pytest.mark.parametrize(("temperature", "with_entropy"), [(1.0, False), (0.6, True)])
@pytest.mark.parametrize(
    ("shape", "dtype"),  # rows, head_dim, vocabulary, tile
    [
        ((0, 16, 100, 1024), torch.float32),
        ((1, 16, 129, 1024), torch.float32),
        ((7, 16, 6001, 4608), torch.float32),
        *on_gpu((0, 16, 100, 1024), HALF),
        *on_gpu((1001, 1024, 151669, 4096), HALF),
    ],
    ids=str,
)
def test_the_fused_head_matches_a_full_softmax(run, shape, temperature, with_entropy, dtype):
    run(check_head, *shape, temperature, with_entropy, dtype)


def check_pairs():
    from tests.test_distill import check_the_head

    fused = {name: getattr(backend.gpu, name) for name in ("pair_statistics", "pair_gradient", "TILE_MULTIPLE")}
    with mock.patch.multiple(backend.of(torch.zeros(1, device=DEVICE)), TILE_LOGITS=9 * 2304, **fused):
        check_the_head(DEVICE)


def test_the_fused_divergence_matches_two_full_softmaxes(run):
    run(check_pairs)


def append(memory, key, value, blocks, places, dummy):
    from megatron.core.inference.contexts import fused_kv_append_kernel

    # Megatron's launcher asks its tensors for nothing of their device but its type.
    def as_cuda(tensor):
        view = SimpleNamespace(device=torch.device("cuda"), size=tensor.size, squeeze=tensor.squeeze)
        return tensor if tensor.is_cuda else view

    buffer = mock.MagicMock(device=torch.device("cuda"), __getitem__=lambda _, index: memory[index])
    fused_kv_append_kernel.triton_append_key_value_cache(
        0, as_cuda(key), as_cuda(value), memory if memory.is_cuda else buffer, len(blocks), blocks, places, dummy
    )


def with_scalar_masks():
    """The interpreter gives a comparison of two scalars its operands' type, and then refuses it as a mask."""
    from triton.language import int1
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def differ(builder, left, right):
        return TensorHandle(left.data != right.data, int1)

    return mock.patch.object(InterpreterBuilder, "create_icmpNE", differ)


def check_append(head_dim):
    torch.manual_seed(0)
    cache, first = far_blocks(4, 3, head_dim)
    memory = cache.as_strided((2, 1, first + 8, 4, 3, head_dim), (cache.stride(0) * 8, 0, *cache.stride()))
    memory[:, 0, first:] = 7
    _, key, value = torch.randn(6, 1, 3, 3 * head_dim).to(DEVICE, HALF).chunk(3, dim=-1)
    blocks, places = torch.tensor([[2, 2, 0, 7, 5], [0, 3, 1, 0, 2]], device=DEVICE)
    expected = memory[:, 0, first:].clone()
    expected[:, blocks, places] = torch.stack([key[:5, 0], value[:5, 0]])
    expected[:, 7] = 7  # unlike Megatron's torch code, it leaves the dummy block alone
    with contextlib.nullcontext() if GPU else with_scalar_masks():
        append(memory, key, value, blocks + first, places, first + 7)
    assert torch.equal(memory[:, 0, first:], expected)


@pytest.mark.parametrize("head_dim", [8, 80])
def test_megatrons_append_writes_what_indexing_would(run, head_dim):
    run(check_append, head_dim)


def compile_attention(architecture, shape, dtype):
    with compiling_for(architecture) as built:
        for requests in (1, 3, 16, 512):
            for count in (1, 2):
                attend(paged_step([count] * requests, [2] * requests, *shape, dtype, "cpu"), count)
    return list(built.values())


@pytest.mark.parametrize(
    ("architecture", "shape", "dtype"),
    [
        (90, (16, 8, 128, 16), torch.bfloat16),
        (80, (16, 8, 128, 16), torch.bfloat16),
        (89, (16, 2, 256, 256), torch.bfloat16),
        (90, (6, 2, 8, 16), torch.float32),
    ],
    ids=str,
)
def test_attention_compiles_once_for_steps_of_any_size(compiler, architecture, shape, dtype):
    built = compiler(compile_attention, architecture, shape, dtype)
    assert sorted(kernel.name for kernel in built) == ["_attend", "_attend", "_merge"]
    for kernel in built:
        assert kernel.shared <= SHARED_MEMORY[architecture]
        uses_tensor_cores = bool(re.search(r"mma\.sync|wgmma\.mma", kernel.ptx))
        assert uses_tensor_cores == (kernel.name == "_attend" and dtype != torch.float32)


def compile_variant(shape, window, has_sink, value_dim):
    from megatron_rl.device.gpu.kernels.paged_attention import paged_attention

    sinks = torch.zeros(shape[0], dtype=torch.bfloat16) if has_sink else None
    with compiling_for(90) as built:
        for requests in (1, 3, 16):
            for count in (1, 2):
                step = paged_step([count] * requests, [2] * requests, *shape, torch.bfloat16, "cpu")
                if value_dim:
                    attend_latents(step, count, value_dim)
                else:
                    paged_attention(*step, 0.1, count, window, sinks)
    return [(kernel, resources(kernel)) for kernel in built.values()]


@pytest.mark.parametrize(
    ("shape", "window", "has_sink", "value_dim"),
    [
        pytest.param((64, 8, 64, 16), 128, True, None, id="gpt-oss, window"),
        pytest.param((64, 8, 64, 16), None, True, None, id="gpt-oss"),
        pytest.param((16, 8, 256, 16), 1024, False, None, id="Gemma 3"),
        pytest.param((32, 8, 128, 16), 4096, False, None, id="Mistral"),
        pytest.param((128, 1, 576, 64), None, False, 512, id="DeepSeek-V3"),
        pytest.param((20, 1, 576, 64), None, False, 512, id="GLM-4.7-Flash"),
        pytest.param((5, 1, 576, 64), None, False, 512, id="GLM-4.7-Flash on four ranks"),
    ],
)
def test_windows_sinks_and_latents_compile_once_and_fit_an_h100(compiler, shape, window, has_sink, value_dim):
    built = compiler(compile_variant, shape, window, has_sink, value_dim)
    merges = [] if window == 128 else ["_merge"]  # so short a window is not split
    assert sorted(kernel.name for kernel, _ in built) == ["_attend", "_attend", *merges]
    for kernel, used in built:
        assert kernel.shared <= SHARED_MEMORY[90] and used["STACK"] == 0, used
        assert bool(re.search(r"mma\.sync|wgmma\.mma", kernel.ptx)) == (kernel.name == "_attend")


def compile_others(architecture):
    import megatron.core.inference.contexts  # noqa: F401  (on a GPU, what it imports may ask for the real driver)

    from megatron_rl.device.gpu.kernels import logit_pairs, logit_tiles
    from megatron_rl.device.gpu.kernels.rope import apply_rope

    with compiling_for(architecture) as built:
        for rows in (1, 7, 32):
            x = torch.zeros(rows, 16, 128, dtype=torch.bfloat16, requires_grad=True)
            apply_rope(x, torch.zeros(rows, 128), False).backward(x)
            logits, targets = torch.zeros(rows, 128 * rows), torch.zeros(rows, dtype=torch.long)
            for with_entropy in (False, True):
                logit_tiles.statistics(logits, targets, 1.0, with_entropy)
                logit_tiles.gradient(logits, targets, 1.0, with_entropy, torch.zeros(5, rows), torch.bfloat16)
            logit_pairs.statistics(logits, logits, targets, 1.0)
            logit_pairs.gradient(logits, logits, targets, 1.0, torch.zeros(7, rows), torch.bfloat16)
        key = torch.zeros(4, 1, 8, 128, dtype=torch.bfloat16)
        append(key.new_zeros(2, 1, 3, 16, 8, 128), key, key, *torch.zeros(2, 4, dtype=torch.long), 2)
    return list(built.values())


@pytest.mark.parametrize("architecture", [80, 89, 90])
def test_the_other_kernels_compile_once_for_bins_of_any_size(compiler, architecture):
    built = compiler(compile_others, architecture)
    names = sorted(kernel.name for kernel in built)
    assert names == sorted(["_append_kv_cache_kernel", *["_gradient", "_statistics"] * 3, *["_rope_kernel"] * 2])
    assert all(kernel.shared <= min(SHARED_MEMORY.values()) for kernel in built)
    # The hardware's sine is good only for small angles.
    assert not any(re.search(r"(sin|cos)\.approx", kernel.ptx) for kernel in built)


def use_fake_tensors():
    from megatron_rl.device.gpu.kernels.rope import apply_rope

    def described(tensor):
        return tuple(tensor.shape), tensor.dtype, tensor.device.type

    with FakeTensorMode(), torch.device("cuda"), torch.no_grad():
        query, cache = (torch.empty(shape, dtype=torch.bfloat16) for shape in ((9, 16, 128), (5, 16, 8, 128)))
        indices = [torch.empty(shape, dtype=torch.int32) for shape in (4, 3, (3, 2))]
        assert described(attend([query, cache, cache, *indices], 4)) == described(query)
        latents = attend_latents([query, cache, None, *indices], 4, 96)
        assert described(latents) == described(query[..., :96])
        assert described(apply_rope(query, torch.empty(9, 64), False)) == described(query)

        # Autograd's engine needs a real device, so the head's two passes are called as it would call them.
        hidden, weight = (torch.empty(rows, 64, dtype=torch.bfloat16, requires_grad=True) for rows in (9, 1000))
        context = SimpleNamespace(save_for_backward=lambda *saved: setattr(context, "saved_tensors", saved))
        targets = torch.empty(9, dtype=torch.long)
        result = logprobs._TargetLogProbs.forward(context, hidden, weight, targets, 990, 0.7, None, True)
        assert described(result) == ((2, 9), torch.float32, "cuda")
        grads = logprobs._TargetLogProbs.backward(context, result)[:2]
        assert list(map(described, grads)) == [described(hidden), described(weight)]


def test_operators_take_fake_cuda_tensors(compiler):
    compiler(use_fake_tensors)


class Traffic(TorchDispatchMode):
    """The bytes of each operator's dense arguments and results. One that is changed in place counts as both."""

    moved = 0

    def __torch_dispatch__(self, operator, kinds, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        name = operator._schema.name
        if not (operator.is_view or "empty" in name or name.startswith("prim::")):
            read = () if "zeros" in name else args
            written = args[0] if result is None else result
            tensors = [each for each in tree_leaves((read, written)) if torch.is_tensor(each) and not each.is_sparse]
            self.moved += sum(each.numel() * each.element_size() for each in tensors)
        return result


def backward_traffic(rows, hidden_size, vocab_size):
    """Of the head's backward pass on a GPU, until the weight's gradient is in Megatron's buffer."""
    with FakeTensorMode(), torch.device("cuda"), torch.no_grad():
        hidden, weight = (
            torch.empty(n, hidden_size, dtype=torch.bfloat16, requires_grad=True) for n in (rows, vocab_size)
        )
        weight.main_grad, targets = torch.empty(weight.shape), torch.empty(rows, dtype=torch.long)
        context = SimpleNamespace(save_for_backward=lambda *saved: setattr(context, "saved_tensors", saved))
        result = logprobs._TargetLogProbs.forward(context, hidden, weight, targets, vocab_size, 1.0, None, False)
        with Traffic() as traffic:
            grad = logprobs._TargetLogProbs.backward(context, result)[1]
            if not grad.is_sparse:
                weight.main_grad.add_(grad)
    return traffic.moved


def test_the_heads_backward_pass_adds_straight_into_both_gradients(compiler):
    rows, hidden_size, vocab_size = 16384, 1024, 151936
    tiles = -(-rows * vocab_size // backend.gpu.TILE_LOGITS)
    # Logits are written and read in float32; their gradient is written, and read by two matmuls. A tile reads the
    # hidden states twice and updates their gradient. The weight is read twice, and its gradient is updated.
    least = rows * vocab_size * (8 + 6) + tiles * rows * hidden_size * (4 + 8) + vocab_size * hidden_size * (4 + 8)
    assert least <= compiler(backward_traffic, rows, hidden_size, vocab_size) <= 1.01 * least


def test_what_the_machine_lacks_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "no CUDA GPU" in kernels.lack()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (7, 5))
    assert "7.5" in kernels.lack()
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 0))
    with mock.patch.dict("sys.modules", triton=None):
        assert "not installed" in kernels.lack()
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "no gcc or clang" in kernels.lack()
    (tmp_path / "clang").touch(0o755)
    monkeypatch.setattr(sysconfig, "get_path", lambda *args: str(tmp_path))
    assert "Python.h" in kernels.lack()
    (tmp_path / "Python.h").touch()
    assert kernels.lack() is None
    monkeypatch.setenv("CC", "absent-cc")
    assert "no absent-cc" in kernels.lack()
