"""Decoding a layer in one call: where it is used, and that it changes no bit of a rollout."""

import functools
from pathlib import Path

import pytest

from benchmarks.speed.savings import SAVINGS
from tests import tiny
from tests.launcher import train
from tests.test_generation import SMALL
from tests.test_layouts import PP2, TP2

pytestmark = pytest.mark.usefixtures("native")
THROUGH_MEGATRON = SAVINGS["a layer's decoding in one call, on a CPU"].patch
ODD = {"hidden_size": 36, "intermediate_size": 43, "num_attention_heads": 6, "head_dim": 10}


def note_verdicts(path, threads):
    import torch

    from megatron_rl.device.cpu.dense_layer import DenseLayer

    decode = DenseLayer._decode

    def noting(layer, *args):
        with Path(path).open("a") as file:
            print(layer.decodes_in_one_call, file=file)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch, "get_num_threads", lambda: threads)
            return decode(layer, *args)

    DenseLayer._decode = noting


def calls_after_the_trial(tmp_path, *flags, ranks=1, threads=1):
    notes, flags = tmp_path / "notes", (SMALL, "--train-iters 2", *flags)
    notes.touch()
    run = train(tmp_path / "run", *flags, ranks=ranks, before=functools.partial(note_verdicts, notes, threads))
    usual = train(tmp_path / "usual", *flags, ranks=ranks, before=THROUGH_MEGATRON)
    assert [run.rollouts(step) for step in (1, 2)] == [usual.rollouts(step) for step in (1, 2)]
    assert all(line["rl/logprob_mismatch_max"] < 1e-4 for line in run.steps)
    return notes.read_text().split().count("True")


@pytest.mark.parametrize(
    ("family", "sizes", "flags", "ranks", "threads"),
    [
        ("llama", ODD, "", 1, 3),
        ("qwen2", {}, "--inference-max-requests 3 --inference-dynamic-batching-async-sched-mode async", 1, 1),
        ("qwen3", {"head_dim": 16}, "--rl-kv-cache-management-mode recompute", 1, 1),
        ("llama", {}, PP2, 2, 1),
    ],
)
def test_it_is_used_and_changes_nothing(tmp_path, env, family, sizes, flags, ranks, threads):
    start = "--hf-model", tiny.make_model(tmp_path / "model", family, **sizes), "--langrl-env-config", env
    assert calls_after_the_trial(tmp_path, *start, flags, ranks=ranks, threads=threads) > 100


@pytest.mark.parametrize(
    ("sizes", "flags", "ranks"),
    [
        ({}, "--rl-lora-rank 2", 1),  # its change is zero at first, so the trial would pass
        ({"attention_bias": True, "mlp_bias": True}, "", 1),
        ({}, "--no-bias-swiglu-fusion", 1),
        ({}, TP2, 2),
    ],
)
def test_other_layers_go_through_megatron(tmp_path, env, sizes, flags, ranks):
    start = "--hf-model", tiny.make_model(tmp_path / "model", **sizes), "--langrl-env-config", env
    assert calls_after_the_trial(tmp_path, *start, flags, ranks=ranks) == 0


def halve_the_mlp_and_note_verdicts(path):
    from megatron.core.transformer.mlp import MLP

    forward = MLP.forward
    MLP.forward = lambda *args, **kwargs: (forward(*args, **kwargs)[0] / 2, None)
    note_verdicts(path, threads=1)


def test_the_trial_finds_a_change_that_the_kernel_does_not_know(out, tmp_path, model, env):
    before = functools.partial(halve_the_mlp_and_note_verdicts, tmp_path / "notes")
    run = train(out, "--hf-model", model, "--langrl-env-config", env, SMALL, "--train-iters 1", before=before)
    assert run.steps[0]["rl/logprob_mismatch_max"] < 1e-4
    assert (tmp_path / "notes").read_text().split() == ["None"] * 4
