"""Windows, sinks, narrow values and latents in each back end, against dense attention. The GPU's are on stand-ins."""

import random
from types import SimpleNamespace

import pytest
import torch

from megatron_rl.device import block_attention
from megatron_rl.device.attention import AttentionSpec, StepLayout
from megatron_rl.device.cpu import attention as on_cpu
from megatron_rl.device.cpu.attention import CpuAttention
from megatron_rl.device.gpu.attention import GpuAttention
from megatron_rl.packing import layout as layouts
from megatron_rl.packing.bins import Sharding, build_bin
from megatron_rl.rollout import Rollout
from tests import dense_attention, gpu_on_cpu
from tests.dense_attention import assert_matches_on_trees
from tests.test_attention import LargestTensor

HEADS, GROUPS = 6, 2


def spec_of(window=None, has_sink=False, value_head_dim=16, head_dim=16):
    return AttentionSpec(scale=0.3, head_dim=head_dim, value_head_dim=value_head_dim, window=window, has_sink=has_sink)


def back_end(name, spec):
    if name == "cpu":
        return CpuAttention(spec)
    gpu_on_cpu.fused_spans()
    attention = GpuAttention(spec)
    attention.takes_spans = lambda dtype: name == "spans"
    return attention


every_back_end = pytest.mark.parametrize("name", ["cpu", "spans", "tiled"])
VARIANTS = [
    (1, False, 16),
    (1, True, 16),
    (2, False, 8),
    (5, True, 16),
    (12, True, 8),
    (1000, True, 8),
    (None, True, 24),
]


@every_back_end
@pytest.mark.parametrize("shards", [1, 2, 4])
@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_deep_trees_attend_like_separate_sequences(monkeypatch, name, shards, variant):
    seed = shards + 5 * VARIANTS.index(variant)
    monkeypatch.setattr(layouts, "_WINDOW_BLOCK_QUERIES", (4, 7, 256)[seed % 3])
    monkeypatch.setattr(block_attention, "_TILE_SCORES", 50)
    assert_matches_on_trees(back_end(name, spec_of(*variant)), shards, seed)


def test_sinks_without_a_window_in_both_of_the_cpus_kernels(cpu_kernels):
    assert_matches_on_trees(CpuAttention(spec_of(None, True, 8)), 2, 0)


@every_back_end
def test_bfloat16_with_float32_sinks(name):
    assert_matches_on_trees(back_end(name, spec_of(5, True, 8)), 1, 0, torch.bfloat16, 2**-4)


@pytest.mark.parametrize("seed", range(20))
def test_blocks_cover_each_pair_in_the_window_once_and_leave_no_query_without_a_key(monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(layouts, "_WINDOW_BLOCK_QUERIES", rng.randint(1, 12))
    bin, window = build_bin(dense_attention.deep_trees(seed), Sharding()), rng.randint(1, 12)
    ends = torch.tensor([end for rows, end in zip(bin.layout.segments, bin.layout.ends, strict=True) for _ in rows])
    on_path = (torch.arange(len(ends))[:, None] < ends).tril()
    covered = torch.zeros(on_path.shape, dtype=torch.long)
    for block in bin.layout.blocks_within(window):
        is_whole = block.reach is None and not block.causal
        seen = torch.tensor([[True]]) if is_whole else ~block_attention.hidden_keys(block, ends.device)
        assert seen.any(dim=1).all() and seen.any(dim=0).all()
        covered[block.queries, block.keys] += seen
    assert torch.equal(covered, (on_path & (bin.positions[:, None] - bin.positions < window)).long())


@every_back_end
@pytest.mark.parametrize("window", [40, 600])
def test_a_long_sequence_whose_columns_lie_apart(name, window):
    """PyTorch's CPU kernel takes 512 keys at a time, and the longer window hides all of them from some rows."""
    torch.manual_seed(0)
    bin, spec = build_bin([[Rollout([1], [2] * 900)]], Sharding()), spec_of(window, True)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((900, 16, 2), (900, 16, 1), (900, 32, 1), 2)]
    q, k, v, sinks = inputs[0].mT, inputs[1].mT, inputs[2].mT[..., ::2], inputs[3]
    outputs = (
        back_end(name, spec).over_bin(q, k, v, bin.layout, None, sinks),
        dense_attention.of_sequence(q, k, v, spec, sinks).float(),
    )
    probe = torch.randn(900, 2, 16)
    results = [(each, *torch.autograd.grad(each, inputs, probe)) for each in outputs]
    torch.testing.assert_close(*results, rtol=2e-5, atol=2e-5)


def long_tree():
    prompt = [1] * 3000
    return build_bin([[Rollout(prompt, [2] * 3000), *(Rollout(prompt, [3 + n] * 20) for n in range(40))]], Sharding())


def test_work_and_memory_are_linear_in_the_window():
    bin, window = long_tree(), 64
    rows, spans = len(bin.tokens), bin.layout.spans_within(window, lambda same: same)
    scores = sum((q.stop - q.start) * (k.stop - k.start) for q, k, *_ in bin.layout.blocks_within(window))
    assert scores <= rows * (window + layouts._WINDOW_BLOCK_QUERIES)
    assert len(spans.key_rows) == rows + 40 * (window - 1)
    q, k, v = (torch.randn(rows, heads, 16, requires_grad=True) for heads in (HEADS, GROUPS, GROUPS))
    with LargestTensor() as largest:
        CpuAttention(spec_of(window)).over_bin(q, k, v, bin.layout, None).sum().backward()
    assert largest.elements <= q.numel()


def test_a_window_that_no_path_exceeds_changes_nothing():
    layout = long_tree().layout
    assert layout.blocks_within(5999) is layout.blocks and layout.blocks_within(5998) is not layout.blocks


def test_a_windows_spans_are_built_once_and_serve_a_later_gradient():
    bin, attention = build_bin(dense_attention.deep_trees(0), Sharding()), back_end("spans", spec_of(3))
    x, spans = torch.randn(len(bin.tokens), 1, 16, requires_grad=True), bin.layout.spans
    with torch.inference_mode():
        attention.over_bin(x, x, x, bin.layout, None)
    attention.over_bin(x, x, x, bin.layout, None).sum().backward()
    assert len(bin.layout.spans_within(3, move=None).key_rows) < len(spans.key_rows)


@pytest.mark.parametrize("has_sink", [False, True])
def test_a_training_graph_with_a_window_follows_new_spans(has_sink):
    torch.manual_seed(0)
    spec, starts = spec_of(3, has_sink, 8), torch.tensor([0, 9, 16, 16], dtype=torch.int32)
    shapes = (16, HEADS, 16), (16, GROUPS, 16), (16, GROUPS, 8), HEADS
    inputs = q, k, v, *sinks = [torch.randn(shape, requires_grad=True) for shape in shapes[: 3 + has_sink]]
    layout, probe = SimpleNamespace(spans=layouts.Spans(starts, starts, None, 16, 16)), torch.randn(16, HEADS, 8)
    attention = back_end("spans", spec)
    with gpu_on_cpu.Graph() as graph:
        output = attention.over_bin(q, k, v, layout, None, *sinks)
        actual = output, *torch.autograd.grad(output, inputs, probe)
    starts.copy_(torch.tensor([0, 2, 7, 16]))
    graph.replay()
    sequences = zip(*(each.split([2, 5, 9]) for each in (q, k, v)), strict=True)
    expected = torch.cat([dense_attention.of_sequence(*each, spec, *sinks) for each in sequences]).float()
    torch.testing.assert_close(actual, (expected, *torch.autograd.grad(expected, inputs, probe)))


def step_of(seed, most_queries, heads, groups, head_dim, block=4):
    """Requests that go on from whole blocks of earlier ones, then one of padding, and two rows of padding."""
    torch.manual_seed(seed)
    rng, free = random.Random(seed), torch.randperm(60).tolist()
    tables, lengths, counts = [[]], [0], []
    for _ in range(10):
        parent = rng.randrange(len(tables))
        shared, added = rng.randint(0, lengths[parent] // block), rng.randint(1, 14)
        tables.append(tables[parent][:shared] + [free.pop() for _ in range(-(-added // block))])
        lengths.append(shared * block + added)
        counts.append(rng.choice([1, min(added, most_queries)]))
    table = torch.tensor([own + [-1] * (40 - len(own)) for own in [*tables[1:], []]]).int()
    starts, lengths = torch.tensor([0, *counts, 0]).cumsum(0).int(), torch.tensor([*lengths[1:], 0]).int()
    key_starts = torch.cat([lengths.new_zeros(1), lengths.cumsum(0).int()])
    layout = StepLayout(most_queries, int(lengths.max()), starts, key_starts, lengths, table, most_queries == 1)
    query, caches = torch.randn(sum(counts) + 2, heads, head_dim), torch.randn(2, 60, block, groups, head_dim)
    return query, *caches, layout, (starts, lengths, table)


def check_cache(attention, seed, most_queries, block=4, in_megatron=None):
    spec = attention.spec
    query, keys, values, layout, requests = step_of(seed, most_queries, HEADS, GROUPS, spec.head_dim, block)
    query = query[:-1] if in_megatron else query  # which decodes a row for each request
    values, sinks = values[..., : spec.value_head_dim].clone(), torch.randn(HEADS) + 1 if spec.has_sink else None
    expected = dense_attention.of_step(query, keys, values, *requests, spec, sinks)
    dense_attention.spoil_unseen([keys, values], *requests, None if in_megatron else spec.window)
    actual = attention.over_cache(query[:, None], keys, values, layout, in_megatron, sinks)
    torch.testing.assert_close(actual, expected.float()[:, None])


def check_latents(attention, most_queries, heads):
    spec = attention.spec
    query, keys, _, layout, requests = step_of(heads, most_queries, heads, 1, spec.head_dim)
    expected = dense_attention.of_step(query, keys, keys[..., : spec.value_head_dim], *requests, spec)
    dense_attention.spoil_unseen([keys], *requests, None)
    actual = attention.over_latents(query, keys[:, :, 0], layout)
    assert actual.is_contiguous()
    torch.testing.assert_close(actual, expected.float(), rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("most_queries", [1, 14])
@pytest.mark.parametrize("variant", [*VARIANTS[:-1], (13, True, 16), (None, True, 16)], ids=str)
def test_the_cpu_reads_only_the_cache_inside_the_window(monkeypatch, cpu_kernels, most_queries, variant):
    monkeypatch.setattr(layouts, "_WINDOW_BLOCK_QUERIES", 4)
    for seed in range(4):
        monkeypatch.setattr(on_cpu, "_MAX_GATHERED_KEYS", (2**13, 20)[seed % 2])
        check_cache(CpuAttention(spec_of(*variant)), seed, most_queries)


@pytest.mark.parametrize("most_queries", [1, 14])
@pytest.mark.parametrize(("heads", "head_dim", "value_head_dim"), [(5, 24, 16), (4, 20, 16), (20, 576, 512)])
def test_the_cpu_attends_over_latents(cpu_kernels, most_queries, heads, head_dim, value_head_dim):
    spec = AttentionSpec(scale=head_dim**-0.5, head_dim=head_dim, value_head_dim=value_head_dim)
    check_latents(CpuAttention(spec), most_queries, heads)
