"""Block and paged attention against dense attention, one sequence at a time."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron_rl.device import block_attention as blocks
from megatron_rl.device.attention import AttentionSpec
from megatron_rl.device.cpu.attention import FUSED, CpuAttention, paged_attention
from megatron_rl.device.gpu.attention import GpuAttention, over_spans
from megatron_rl.packing.bins import Sharding, build_bin
from megatron_rl.rollout import Rollout
from tests import gpu_on_cpu

HEADS, GROUPS, HEAD_DIM, SCALE = 6, 2, 8, 0.4
SPEC = AttentionSpec(scale=SCALE, head_dim=HEAD_DIM, value_head_dim=HEAD_DIM)
KERNELS = [FUSED, blocks.TILED]


class LargestTensor(TorchDispatchMode):
    """The most elements in any tensor that an operator allocates."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.elements = max([self.elements, *(t.numel() for t in tree_leaves(result) if torch.is_tensor(t))])
        return result


def dense(query, key, value):
    """The queries are the sequence's last positions."""
    key, value = (tensor.repeat_interleave(HEADS // GROUPS, dim=1) for tensor in (key, value))
    visible = torch.ones(len(query), len(key), dtype=torch.bool).tril(len(key) - len(query))
    scores = torch.einsum("qhw,khw->hqk", query, key).mul(SCALE).masked_fill(~visible, -torch.inf)
    return torch.einsum("hqk,khw->qhw", scores.softmax(-1), value)


def by_blocks(query, key, value, bin, kernel=None, spec=SPEC):
    """Without a kernel, the CPU's back end chooses."""
    if kernel is None:
        return CpuAttention(spec).over_bin(query, key, value, bin.layout, None)
    return blocks.block_attention(query, key, value, bin.layout.blocks, spec, kernel)


def by_spans(query, key, value, spans):
    gpu_on_cpu.fused_spans()
    return over_spans(GpuAttention(SPEC).attend, query, key, value, spans)


@pytest.mark.parametrize("kernel", [*KERNELS, None, "spans"], ids=["fused", "tiled", "chosen", "spans"])
@pytest.mark.parametrize("shards", [1, 2, 4])
@pytest.mark.parametrize("seed", range(4))
def test_trees_attend_like_separate_sequences(monkeypatch, kernel, shards, seed):
    monkeypatch.setattr(blocks, "_TILE_SCORES", 200)
    rng, ids = random.Random(seed), iter(range(1, 1000))  # a token's id names its row of the inputs
    prompts = [[next(ids) for _ in range(rng.randint(1, 20))] for _ in range(3)]
    trees = [[Rollout(p, [next(ids) for _ in range(rng.randint(1, 15))]) for _ in range(3)] for p in prompts]
    torch.manual_seed(seed)
    inputs = q, k, v = [torch.randn(200, n, HEAD_DIM, requires_grad=True) for n in (HEADS, GROUPS, GROUPS)]
    probe = torch.randn(200, HEADS, HEAD_DIM)

    expected = {}
    for rollout in (rollout for tree in trees for rollout in tree):
        rows = rollout.prompt_tokens + rollout.response_tokens[:-1]
        expected |= dict(zip(rows, dense(q[rows], k[rows], v[rows]), strict=True))

    bins = [build_bin(trees, Sharding(shards, shard)) for shard in range(shards)]
    gathered = torch.cat([bin.tokens for bin in bins])
    keys = gathered if shards == 1 else gathered[bins[0].key_order]
    actual = {}
    for bin in bins:
        if kernel == "spans":
            output = by_spans(q[bin.tokens], k[gathered], v[gathered], bin.layout.spans)
        else:
            output = by_blocks(q[bin.tokens], k[keys], v[keys], bin, kernel)
        actual |= {row: vector for row, vector in zip(bin.tokens.tolist(), output, strict=True) if row}

    torch.testing.assert_close(actual, expected)
    gradients = [torch.autograd.grad(sum((out[r] * probe[r]).sum() for r in out), inputs) for out in (actual, expected)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(("heads", "groups", "head_dim"), [(9, 3, 64), (2, 2, 20), (17, 1, 256), (2, 1, 260)])
def test_long_trees_with_any_heads_match_float64_and_repeat_exactly(native, threads, heads, groups, head_dim):
    torch.manual_seed(0)
    bin = build_bin([[Rollout([1] * 101, [count] * count) for count in (1, 2, 200, 18)]], Sharding())
    owner = torch.tensor([0] * 101 + [1] + [2] * 199 + [3] * 17)
    visible = ((owner[:, None] == owner) | (owner == 0)).tril()
    fused = torch.randn(len(owner), heads + 2 * groups, head_dim + 1, requires_grad=True)
    q, k, v = fused[..., 1:].split([heads, groups, groups], dim=1)
    probe = torch.randn(q.shape)

    def with_gradient(output):
        return output, *torch.autograd.grad(output, fused, probe, retain_graph=True)

    exact = (each.double().transpose(0, 1) for each in (q, k, v))
    expected = F.scaled_dot_product_attention(*exact, visible, scale=0.1, enable_gqa=True).transpose(0, 1).float()
    spec = AttentionSpec(scale=0.1, head_dim=head_dim, value_head_dim=head_dim)
    actual, again = (with_gradient(by_blocks(q, k, v, bin, spec=spec)) for _ in range(2))
    torch.testing.assert_close(actual, with_gradient(expected), rtol=1e-5, atol=2e-5)
    torch.testing.assert_close(actual, again, rtol=0, atol=0)


def test_spans_keep_no_copy_of_a_prompt_and_sum_its_gradient_exactly():
    bin = build_bin([[Rollout([1] * 5, [token, 2]) for token in range(300)]], Sharding())
    q, k, v = (torch.zeros(len(bin.tokens), 1, HEAD_DIM, dtype=torch.bfloat16, requires_grad=True) for _ in range(3))
    copies = []

    def attend(query, keys, values, spans):
        copies.extend(StorageWeakRef(each.untyped_storage()) for each in (keys, values))
        return GpuAttention(SPEC).attend(query, keys, values, spans)

    gpu_on_cpu.fused_spans()
    output = over_spans(attend, q, k, v, bin.layout.spans)
    assert len(copies) == 2 and all(copy.expired() for copy in copies)
    output[6:].sum().backward()  # each of 299 responses gives each prompt token a sixth
    assert v.grad[:5].flatten().tolist() == pytest.approx([299 / 6] * 5 * HEAD_DIM, rel=2**-7)


@pytest.mark.parametrize("lengths", [[], [1], [9, 1, 4], [20, 20, 20, 1]])
def test_fixed_bins_have_one_shape(lengths):
    bin = build_bin([[Rollout([1], [2] * count)] for count in lengths], Sharding(multiple=8, fixed=(61, 4)))
    starts = bin.layout.spans.query_starts
    assert len(bin.tokens) == starts[-1] == 64 and len(starts) == 6 and bin.layout.spans.key_rows is None
    assert starts.diff()[: len(lengths)].tolist() == lengths and starts.diff().min() >= 0


@pytest.mark.parametrize("kernel", [*KERNELS, None], ids=["fused", "tiled", "chosen"])
def test_memory_is_linear_in_the_bin(monkeypatch, kernel):
    monkeypatch.setattr(blocks, "_TILE_SCORES", 2**16)
    prompt = [1] * 1000
    bin = build_bin([[Rollout(prompt, [2] * 1000), *(Rollout(prompt, [3 + n] * 20) for n in range(40))]], Sharding())
    q, k, v = (torch.randn(len(bin.tokens), n, HEAD_DIM, requires_grad=True) for n in (HEADS, GROUPS, GROUPS))
    saved = []
    with (
        LargestTensor() as largest,
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
    ):
        by_blocks(q, k, v, bin, kernel).sum().backward()
    assert largest.elements <= q.numel()
    assert sum(tensor.numel() for tensor in saved) < 3 * q.numel()


@pytest.mark.parametrize("seed", range(12))
def test_paged_attention_of_requests_that_share_blocks(monkeypatch, cpu_kernels, threads, seed):
    """Each request goes on from some whole blocks of an earlier one, so the sharing is a tree of any shape."""
    monkeypatch.setattr("megatron_rl.device.cpu.attention._MAX_GATHERED_KEYS", (2**13, 20)[seed % 2])
    rng, block, free = random.Random(seed), 4, torch.randperm(200).tolist()
    caches = torch.full((2, 200, block, GROUPS, HEAD_DIM), torch.nan)
    histories, tables, counts = [torch.empty(2, 0, GROUPS, HEAD_DIM)], [[]], []
    for _ in range(14):
        parent = rng.randrange(len(tables))
        shared = rng.randint(0, histories[parent].shape[1] // block)
        added = rng.randint(0 if shared else 1, 11)
        histories.append(
            torch.cat([histories[parent][:, : shared * block], torch.randn(2, added, GROUPS, HEAD_DIM)], 1)
        )
        tables.append(tables[parent][:shared] + [free.pop() for _ in range(-(-added // block))])
        counts.append(rng.choice([1, 1, 1, max(1, added)]))
        for position, entry in enumerate(histories[-1].unbind(1)):
            caches[:, tables[-1][position // block], position % block] = entry
    query = torch.randn(sum(counts), HEADS, HEAD_DIM)
    expected = torch.cat(
        [dense(own, *history) for own, history in zip(query.split(counts), histories[1:], strict=True)]
    )
    table = torch.tensor([own + [-1] * (50 - len(own)) for own in tables[1:]]).int()
    starts, lengths = torch.tensor([0, *counts]).cumsum(0), torch.tensor([own.shape[1] for own in histories[1:]])
    torch.testing.assert_close(paged_attention(query, *caches, starts, lengths, table, SPEC), expected)


def test_paged_attention_reads_only_what_was_written(cpu_kernels):
    torch.manual_seed(0)
    counts, lengths, block = [1, 1, 5, 3, 1, 0], [9, 2, 5, 11, 1, 0], 4
    table = torch.randperm(18).view(6, 3).int()
    caches = torch.full((2, 18, block, GROUPS, HEAD_DIM), torch.nan)
    query = torch.randn(sum(counts) + 2, HEADS, HEAD_DIM)
    starts = torch.tensor([0, *counts]).cumsum(0).int()
    expected = torch.zeros_like(query)
    for request, length in enumerate(lengths[:-1]):
        written = torch.randn(2, length, GROUPS, HEAD_DIM)
        for position in range(length):
            caches[:, table[request, position // block], position % block] = written[:, position]
        rows = slice(starts[request], starts[request + 1])
        expected[rows] = dense(query[rows], *written)
    actual = paged_attention(query, *caches, starts, torch.tensor(lengths).int(), table, SPEC)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("settings", "changes"),
    [
        ({"window_size": (127, 0), "window_attn_skip_freq": 2}, [{"window": 128}, {}]),
        ({"softmax_type": "learnable"}, [{"has_sink": True}] * 2),
        ({"multi_latent_attention": True, "v_head_dim": 4}, [{"value_head_dim": 4}] * 2),
    ],
)
def test_a_layers_spec_has_its_window_its_sink_and_its_values_width(settings, changes):
    from megatron.core.transformer import TransformerConfig

    from megatron_rl.models.attention import attention_spec

    config = TransformerConfig(num_layers=2, hidden_size=32, num_attention_heads=2)
    vars(config).update(settings)
    plain = {"scale": 0.25, "head_dim": 16, "value_head_dim": 16}
    assert [attention_spec(config, layer) for layer in (1, 2)] == [AttentionSpec(**plain | own) for own in changes]
