"""Seeded properties of the plan and of a bin's layout."""

import random

import pytest
import torch

from benchmarks.many_ranks import attention_pairs, plan_of, tokens_in
from megatron_rl.packing.bins import Sharding, build_bin
from megatron_rl.packing.plan import Packer, Shape
from megatron_rl.rollout import Rollout


def shapes_of(*groups):
    return [
        Shape(group, member, 0, prompt, length, length, True)
        for group, (prompt, lengths) in enumerate(groups)
        for member, length in enumerate(lengths)
    ]


def groups_by_rank(plan):
    return [[tree[0].group for bin in bins for tree in bin] for bins in plan]


@pytest.mark.parametrize("seed", range(200))
def test_every_response_is_placed_once_within_the_limits(seed):
    rng = random.Random(seed)
    prompt, count = (30, seed % 12) if seed < 60 else (rng.choice([2, 30]), seed)  # cuts need many short prompts
    groups = [(rng.randint(1, prompt), [rng.randint(1, 34) for _ in range(rng.randint(1, 9))]) for _ in range(count)]
    packer = Packer(
        max_tokens=rng.choice([64, 100, 1000]),
        max_sequences=rng.choice([1, 3, 5, 50]),
        share_prompts=rng.random() < 0.7,
        distribution=rng.choice(["balanced", "fifo", "round-robin"]),
        ranks=rng.randint(1, 5),
        bins_multiple=rng.randint(1, 2),
    )
    shapes = shapes_of(*groups)
    plan = plan_of(packer, shapes)
    assert len(plan) == packer.ranks
    (count,) = {len(bins) for bins in plan}
    assert count >= 1 and count % packer.bins_multiple == 0
    placed = []
    for bin in (bin for bins in plan for bin in bins):
        inside = [shape for tree in bin for shape in tree]
        assert tokens_in(bin) <= packer.max_tokens
        assert len(inside) <= packer.max_sequences
        assert all(len({shape.group for shape in tree}) == 1 for tree in bin)
        placed += inside
    assert sorted(placed, key=lambda shape: (shape.group, shape.member)) == shapes


def test_a_prompt_is_repeated_only_when_its_group_does_not_fit():
    shapes = shapes_of((10, [11] * 4))
    assert [tokens_in(bin) for bin in plan_of(Packer(50, 50), shapes)[0]] == [50]
    assert [tokens_in(bin) for bin in plan_of(Packer(49, 50), shapes)[0]] == [40, 20]


def test_a_tree_is_cut_to_save_a_bin_only_if_its_prompt_is_short():
    def lengths(prompt):
        shapes = shapes_of(*[(prompt, [301 - prompt // 2] * 2)] * 3)  # three trees of 600
        return sorted(tokens_in(bin) for bin in plan_of(Packer(1000, 50), shapes)[0])

    assert lengths(prompt=10) == [905, 905]
    assert lengths(prompt=100) == [600, 600, 600]


def test_a_tree_is_not_cut_if_whole_ones_need_no_more_bins():
    shapes = shapes_of(*((2, [length // 2] * 2) for length in (500, 460, 340, 320, 300)))
    assert sorted(tokens_in(bin) for bin in plan_of(Packer(1000, 50), shapes)[0]) == [960, 960]


@pytest.mark.parametrize("seed", range(5))
def test_groups_that_span_several_bins_leave_hardly_any_room(seed):
    rng = random.Random(seed)
    shapes = shapes_of(*[(20, [rng.randint(1, 4076) for _ in range(16)]) for _ in range(256)])
    (bins,) = plan_of(Packer(8192, 50), shapes)
    needed = 256 * 20 + sum(shape.response_length - 1 for shape in shapes)  # so that a repeated prompt counts as waste
    assert needed / (len(bins) * 8192) > 0.993


def test_one_group_still_keeps_every_rank_busy():
    plan = plan_of(Packer(1000, 50, ranks=2), shapes_of((10, [11] * 4)))
    assert [[tokens_in(bin) for bin in bins] for bins in plan] == [[30], [30]]


def test_distributions():
    shapes = shapes_of(*((length, [1]) for length in (90, 80, 70, 60)))
    plans = {
        how: plan_of(Packer(100, 50, distribution=how, ranks=2), shapes) for how in ("fifo", "round-robin", "balanced")
    }
    assert groups_by_rank(plans["fifo"]) == [[0, 1], [2, 3]]
    assert groups_by_rank(plans["round-robin"]) == [[0, 2], [1, 3]]
    assert groups_by_rank(plans["balanced"]) == [[0, 3], [1, 2]]


def test_ranks_get_similar_work():
    rng = random.Random(0)
    groups = [(rng.randint(50, 500), [rng.randint(1, 3000) for _ in range(8)]) for _ in range(256)]
    plan = plan_of(Packer(8192, 50, ranks=8, pair_cost=1e-4), shapes_of(*groups))
    costs = [sum(tokens_in(bin) + 1e-4 * sum(map(attention_pairs, bin)) for bin in bins) for bins in plan]
    assert max(costs) / min(costs) < 1.03


def test_layout_of_a_tree():
    first = Rollout([10, 11], [20, 21, 22], loss_mask=[1, 0, 1], logprobs=[-1.0, -2.0, -3.0], advantage=0.5)
    bin = build_bin([[first, Rollout([10, 11], [30], advantage=-1), Rollout([10, 11], [40, 41])]], Sharding())
    assert bin.tokens.tolist() == [10, 11, 20, 21, 40]
    assert bin.positions.tolist() == [0, 1, 2, 3, 2]
    assert bin.target_rows.tolist() == [1, 3, 1, 1, 4]
    assert bin.targets.tolist() == [20, 22, 30, 40, 41]
    assert bin.advantages.tolist() == [0.5, 0.5, -1, 0, 0]
    assert bin.generator_logprobs[:2].tolist() == [-1, -3] and bin.generator_logprobs[2:].isnan().all()


def test_a_bin_builds_only_the_form_of_attention_that_is_asked_for():
    tree = [Rollout([1, 2], [3, 4]), Rollout([1, 2], [5, 4])]
    bin = build_bin([tree], Sharding()).to(torch.device("cpu"))
    assert len(bin.layout.blocks) == 4 and "spans" not in vars(bin.layout)
    moved = build_bin([tree], Sharding()).to(torch.device("meta"))
    assert moved.layout.spans.key_rows.is_meta and "blocks" not in vars(moved.layout)


def test_context_shards_share_the_targets_and_the_attention_work():
    trees = [[Rollout([1] * 300, [2] * 3000), Rollout([1] * 300, [3] * 200)], [Rollout([4] * 20, [5] * 500)]]
    shards = [build_bin(trees, Sharding(4, shard, multiple=2)) for shard in range(4)]
    assert len({len(bin.tokens) for bin in shards}) == 1 and len(shards[0].tokens) % 2 == 0
    assert torch.cat([bin.targets for bin in shards]).bincount().tolist() == [0, 0, 3000, 200, 0, 500]
    work = [int((bin.positions + 1).sum()) for bin in shards]
    assert max(work) / min(work) < 1.05
