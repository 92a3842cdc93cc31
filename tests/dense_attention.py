"""Attention by its definition, in float64 and one sequence at a time, and random trees to compare back ends on."""

import itertools
import random

import torch

from megatron_rl.packing.bins import Sharding, build_bin
from megatron_rl.rollout import Rollout


def of_sequence(query, key, value, spec, sinks=None):
    """The queries are the sequence's last positions."""
    key, value = (each.double().repeat_interleave(query.shape[1] // each.shape[1], dim=1) for each in (key, value))
    visible = torch.ones(len(query), len(key), dtype=torch.bool).tril(len(key) - len(query))
    if spec.window is not None:
        visible = visible.triu(len(key) - len(query) - spec.window + 1)
    scores = torch.einsum("qhw,khw->hqk", query.double(), key).mul(spec.scale).masked_fill(~visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.double()[:, None, None].expand(-1, len(query), 1)], dim=2)
    return torch.einsum("hqk,khw->qhw", scores.softmax(-1)[..., : len(key)], value)


def of_step(query, keys, values, starts, lengths, table, spec, sinks=None):
    """Over a paged cache, with zeros in padding rows."""
    query, keys, values, table = (each.cpu() for each in (query, keys, values, table))
    output = torch.zeros(*query.shape[:2], values.shape[3], dtype=torch.float64)
    for (start, stop), length, blocks in zip(itertools.pairwise(starts.tolist()), lengths.tolist(), table, strict=True):
        places = torch.arange(length)
        history = (each[blocks[places // keys.shape[1]], places % keys.shape[1]] for each in (keys, values))
        output[start:stop] = of_sequence(query[start:stop], *history, spec, sinks if sinks is None else sinks.cpu())
    return output


def spoil_unseen(caches, starts, lengths, table, window):
    """Writes NaN wherever no query's window reaches, so that a kernel which reads there gives NaN."""
    blocks, size = caches[0].shape[:2]
    unseen = torch.ones(blocks, size, dtype=torch.bool)
    for count, length, own in zip(starts.diff().tolist(), lengths.tolist(), table.cpu(), strict=True):
        places = torch.arange(length)[-(count + window - 1) if window else 0 :]
        unseen[own[places // size], places % size] = False
    for cache in caches:
        cache[unseen] = torch.nan


def deep_trees(seed):
    """Two trees, in which each sequence goes on from any point of a recent one. A token's id is its own."""
    rng, ids, trees = random.Random(seed), itertools.count(1), []
    for count in (8, 2):
        sequences = [[next(ids) for _ in range(rng.randint(4, 12))]]
        for _ in range(count):
            earlier = rng.choice(sequences[-2:])
            kept = earlier[: rng.randint(max(1, len(earlier) - 5), len(earlier) - 1)]
            sequences.append(kept + [next(ids) for _ in range(rng.randint(2, 9))])
        trees.append([Rollout(each[:1], each[1:]) for each in sequences])
    return trees


def assert_matches_on_trees(attention, shards, seed, dtype=torch.float32, tolerance=2e-5, heads=6, groups=2):
    """The output of `over_bin` on every shard, and all gradients. Keys and values are views with gaps."""
    spec, trees = attention.spec, deep_trees(seed)
    torch.manual_seed(seed)
    shapes = (heads, spec.head_dim), (groups, spec.head_dim), (groups, spec.value_head_dim)
    inputs = q, k, v = [torch.randn(120, *shape).to(dtype).requires_grad_() for shape in shapes]  # by token id
    sinks = (torch.randn(heads) + 1).requires_grad_() if spec.has_sink else None
    probe = torch.randn(120, heads, spec.value_head_dim)

    expected = {}
    for rollout in itertools.chain(*trees):
        ids = rollout.prompt_tokens + rollout.response_tokens[:-1]
        expected |= dict(zip(ids, of_sequence(q[ids], k[ids], v[ids], spec, sinks), strict=True))

    bins, actual = [build_bin(trees, Sharding(shards, shard)) for shard in range(shards)], {}
    both = torch.cat([k, v], dim=2)[torch.cat([bin.tokens for bin in bins])]
    for bin in bins:
        keys, values = both.split([spec.head_dim, spec.value_head_dim], dim=2)
        output = attention.over_bin(q[bin.tokens], keys, values, bin.layout, bin.key_order, sinks)
        assert output.dtype == dtype and output.is_contiguous() and output.isfinite().all()
        actual |= {token: row.double() for token, row in zip(bin.tokens.tolist(), output, strict=True) if token}

    assert actual.keys() == expected.keys()
    results, ids = [], sorted(expected)
    for rows in (actual, expected):
        output = torch.stack([rows[token] for token in ids])
        results.append([output, *torch.autograd.grad(output, inputs + [sinks] * spec.has_sink, probe[ids].double())])
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)
