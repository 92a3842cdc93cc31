"""The distributed optimizer's checkpoints: what they hold, where they continue, and the host memory that they take."""

import functools
import itertools
import math
from unittest import mock

import pytest
import torch
from megatron.core.dist_checkpointing.strategies import global_plan_validation
from torch.distributed import checkpoint
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

from megatron_rl.device.patches import optimizer_shards
from tests import host_memory, oracle, tiny
from tests.disturb import together
from tests.launcher import train
from tests.test_layouts import EP2, OVERLAP, PP2, SP, assert_same_record, exported, weights

GATHERED = "--distrib-optim-fully-reshardable-mem-efficient"
TWO_STEPS = "--train-iters 2 --save-interval 1 --grpo-iterations 1 --grpo-kl-beta 0 --seq-length 48"
TWO_STEPS += " --lr 1e-2 --lr-decay-style constant --adam-eps 1e-3"

# Qwen3-8B at 1/32 of each size, with a quarter of the layers and of that vocabulary: each kind of matrix keeps its
# share of the parameters. Single layers and the ranks' messages weigh more than they really do, so the counts err high.
PARAMETERS_OF_8B, SHRINKAGE = 8_190_735_360, 32**2 * 4
MINIATURE = {"hidden_size": 128, "intermediate_size": 384, "vocab_size": 1188, "num_hidden_layers": 9, "head_dim": 16}
MINIATURE |= {"num_attention_heads": 8, "num_key_value_heads": 2, "tie_word_embeddings": False}
RECIPE = f"--bf16 {SP} --use-distributed-optimizer --overlap-grad-reduce"
RECIPE += f" --ddp-bucket-size {40_000_000 // 32**2} --make-vocab-size-divisible-by 2"


@pytest.mark.parametrize("shape", [(5,), (3, 4), (1, 3), (3, 1, 4), (2, 3, 2)])
def test_rectangles_hold_a_range_of_elements_in_order(shape):
    numbers = torch.arange(math.prod(shape)).view(shape)
    for start, end in itertools.combinations(range(numbers.numel() + 1), 2):
        found = list(optimizer_shards.rectangles(shape, start, end))
        blocks = [numbers[tuple(slice(at, at + size) for at, size in zip(*each, strict=True))] for each in found]
        assert [tuple(block.shape) for block in blocks] == [size for _, size in found]
        assert torch.cat([block.flatten() for block in blocks]).tolist() == list(range(start, end))
        assert len(blocks) < 2 * len(shape)


def test_overlaps_are_found_without_comparing_different_experts():
    blocks = [
        ChunkStorageMetadata(torch.Size((layer, expert, *corner)), torch.Size((1, 1, *size)))
        for layer, expert in itertools.product(range(8), range(16))
        for start, end in ((0, 5 + expert), (5 + expert, 24))
        for corner, size in optimizer_shards.rectangles((6, 4), start, end)
    ]
    find = functools.partial(
        optimizer_shards._within_each_layer_and_expert, global_plan_validation.find_overlapping_chunks
    )
    compare = mock.Mock(wraps=global_plan_validation.check_box_overlap)
    with mock.patch.object(global_plan_validation, "check_box_overlap", compare):
        assert find(blocks) == [] and compare.call_count < 2 * len(blocks)
    stray = ChunkStorageMetadata(torch.Size((3, 2, 5, 1)), torch.Size((1, 1, 1, 1)))
    assert [stray in pair for pair in find([*blocks, stray])] == [True]


def stored_tensors(run, step):
    reader = checkpoint.FileSystemReader(run.folder / "checkpoints" / f"iter_{step:07d}")
    entries = {name: entry for name, entry in reader.read_metadata().state_dict_metadata.items() if "/" not in name}
    tensors = {name: torch.empty(entry.size, dtype=entry.properties.dtype) for name, entry in entries.items()}
    checkpoint.load(tensors, storage_reader=reader, no_dist=True)
    assert any(name.startswith("optimizer.state.exp_avg_sq.") for name in tensors)
    return tensors


@pytest.mark.parametrize(
    ("kind", "first", "second"),
    [
        ("model", (4, f"{PP2} {OVERLAP}"), (2, f"{SP} --use-distributed-optimizer")),
        (
            "moe_model",
            (4, f"{SP} {EP2} --expert-tensor-parallel-size 1 --use-distributed-optimizer"),
            (4, f"--expert-model-parallel-size 4 {OVERLAP} --ckpt-fully-parallel-load"),
        ),
    ],
    ids=["dense", "experts"],
)
def test_the_checkpoint_is_megatrons_and_continues_under_another_layout(
    request, tmp_path, recorded, kind, first, second
):
    """Megatron's gathering writer is also the one that earlier releases used."""
    flags = "--hf-model", request.getfixturevalue(kind), "--rl-replay-rollouts", recorded, TWO_STEPS

    def run(name, layout, *more):
        return train(tmp_path / name, *flags, layout[1], *more, ranks=layout[0])

    whole, parts = run("whole", first, GATHERED), run("parts", first, "--exit-interval 1")
    assert "without it nothing is gathered" in whole.err and parts.err == ""
    torch.testing.assert_close(stored_tensors(parts, 1), stored_tensors(whole, 1), rtol=0, atol=0)

    parts = run("parts", second)
    assert "checkpoint of step 1" in parts.out
    assert_same_record(parts, whole)
    oracle.assert_same_tensors(exported(parts, 2), exported(whole, 2))
    branch = run("branch", second, "--ckpt-step 1 --load", whole.folder / "checkpoints")
    torch.testing.assert_close(stored_tensors(branch, 2), stored_tensors(parts, 2), rtol=0, atol=0)


def test_expert_parallelism_can_be_switched_on_and_off(tmp_path, moe_model, recorded):
    flags = "--hf-model", moe_model, "--rl-replay-rollouts", recorded, TWO_STEPS, "--train-iters 3"
    flags += ("--use-distributed-optimizer",)
    whole = train(tmp_path / "whole", *flags)
    for ranks, layout in ((1, ""), (2, EP2), (1, "")):
        parts = train(tmp_path / "parts", *flags, layout, "--exit-interval 1", ranks=ranks)
    assert "checkpoint of step 2" in parts.out
    assert_same_record(parts, whole)
    oracle.assert_same_tensors(exported(parts, 3), exported(whole, 3))


def shrink_export_files():
    from megatron_rl.models import export

    export._FILE_BYTES //= SHRINKAGE


def test_host_memory_of_the_8b_recipe(tmp_path):
    """The recipe's layout is one node's, so the sum over the ranks is what a node needs."""
    model = tiny.make_model(tmp_path / "model", "qwen3", dtype=torch.bfloat16, **MINIATURE)
    parameters = sum(tensor.numel() for tensor in weights(model).values())
    assert parameters * SHRINKAGE == pytest.approx(PARAMETERS_OF_8B, rel=0.01)
    rollouts = [{"group": 0, "prompt_tokens": [1, 9], "response_tokens": [7 + r], "reward": r} for r in range(4)]
    flags = "--hf-model", model, "--rl-replay-rollouts", tiny.record(tmp_path / "files", rollouts, rollouts)
    run = functools.partial(train, tmp_path / "run", *flags, TWO_STEPS, RECIPE, "--rl-export-hf-interval 1", ranks=8)
    for name, more in (("first", "--exit-interval 1"), ("second", "--async-save")):
        run(more, before=together(shrink_export_files, host_memory.counting_into(tmp_path / name)))

    exporting = host_memory.summed_peaks(tmp_path / "first", until="export") / parameters
    saving = host_memory.summed_peaks(tmp_path / "first") / parameters
    loading = host_memory.summed_peaks(tmp_path / "second", until="restore") / parameters
    copying = host_memory.summed_peaks(tmp_path / "second") / parameters
    print(f"bytes a parameter: export {exporting:.2f}, save {saving:.2f}, load {loading:.2f}, async {copying:.2f}")
    assert 0 < saving < 3.5
    assert 0 < loading < 5.5  # of which 3.5 are each replica's gate and up weights, which a GPU joins in its own memory
    assert 14 <= copying < 14.5  # the weights in bf16 and three float32 states, once
    assert (copying + exporting) * PARAMETERS_OF_8B < 128e9  # a later step's export may find the write under way
