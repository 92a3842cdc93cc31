"""The GPU's branches for each family's layers, on the stand-ins, against transformers. And the preflight of each."""

import pytest

from megatron_rl.preflight.families import FAMILIES
from tests import delta_on_cpu, gpu_on_cpu, test_architectures, test_preflight
from tests.disturb import together
from tests.families import folder_of
from tests.launcher import train
from tests.test_architectures import LIVE, SMALL_VOCABULARY, assert_true_gradients
from tests.test_families import UNCHANGED, assert_bit_equal
from tests.test_graphs import GRAPHS
from tests.test_hybrid import assert_sampler_agrees
from tests.test_layouts import CP2, EP2, SP

forked, long_env = test_architectures.forked, test_architectures.long_env
KINDS = ["qwen3_5_moe", "gpt_oss", "gemma3", "deepseek_v3"]


@pytest.mark.parametrize("family", KINDS)
def test_gradients_through_the_fused_kernels(out, forked, family):
    assert_true_gradients(out, family, forked, CP2, ranks=2, before=together(gpu_on_cpu.kernels, delta_on_cpu.with_fla))


@pytest.mark.parametrize("family", KINDS)
def test_transformer_engines_layers_and_their_checkpoint_in_local_ones(out, tmp_path, te, forked, recorded, family):
    assert_true_gradients(out, family, forked, SP, SMALL_VOCABULARY, ranks=2, train=te.train)
    start = "--hf-model", folder_of(family), "--pretrained-checkpoint", out / "checkpoints"
    train(tmp_path / "local", *start, "--rl-replay-rollouts", recorded, UNCHANGED)
    assert_bit_equal(tmp_path / "local" / "hf" / "iter_0000001", out / "hf" / "iter_0000001")


@pytest.mark.parametrize(
    ("family", "ranks", "more"),
    [
        ("qwen3_5", 1, "--inference-dynamic-batching-prefix-caching-eviction-policy lru --inference-max-requests 6"),
        ("qwen3_5_moe", 2, f"{EP2} --moe-enable-routing-replay"),
        ("gpt_oss", 1, ""),
        ("gemma3", 1, ""),
        ("deepseek_v3", 1, ""),
    ],
)
def test_graphs_follow_the_weights(out, long_env, family, ranks, more):
    flags = "--hf-model", folder_of(family), "--langrl-env-config", long_env, LIVE, GRAPHS, more
    run = train(out, *flags, ranks=ranks, before=gpu_on_cpu.graphs)
    assert_sampler_agrees(run, folder_of(family))
    assert all(line["inference/graph_captures"] == 1 and line["inference/graph_step_share"] > 0.4 for line in run.steps)


def test_flash_attn_is_given_the_window_and_the_sinks(out, long_env):
    flags = "--hf-model", folder_of("gpt_oss"), "--langrl-env-config", long_env, LIVE
    assert_sampler_agrees(train(out, *flags, before=gpu_on_cpu.flash_attn), folder_of("gpt_oss"))


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "qwen3"])
def test_the_preflight_checks_each_family(tmp_path, family):
    launch = test_preflight.forked()
    test_preflight.assert_pass(test_preflight.check(tmp_path, "gradients sampler learning", launch, family=family))
