"""What a run chooses on a GPU when it is not told, from dry runs of the recipes' real sizes on the stand-ins."""

import functools
import json
import shutil

import pytest

from benchmarks.budget.miniatures import recipe_flags
from megatron_rl.device.gpu import kernel_choice
from megatron_rl.device.patching import nothing, wrap
from megatron_rl.storage.checkpoints import STATE
from megatron_rl.storage.state import RunState
from tests import gpu_on_cpu, optimised_on_cpu, tiny
from tests.launcher import train, write_lines
from tests.published import config_of
from tests.test_examples import EXAMPLES, EXPERTS, QWEN2_7B, QWEN3, QWEN3_8B, QWEN3_30B, architecture_only
from tests.test_graphs import GRAPHS, LIVE, assert_same_run

CONFIGS = {
    "qwen3-8b.sh": {"model_type": "qwen3", **QWEN3, **QWEN3_8B},
    "qwen3-30b-a3b.sh": {"model_type": "qwen3_moe", **QWEN3, **QWEN3_30B, **EXPERTS},
    "oreal/oreal-7b.sh": QWEN2_7B,
    "prime/prime-7b.sh": QWEN2_7B,
    **{f"{name.lower()}.sh": config_of(name).to_dict() for name in ("Qwen3.5-9B", "Qwen3.5-35B-A3B", "gpt-oss-20b")},
}
RANKS = {"qwen3-8b.sh": 8, "qwen3-30b-a3b.sh": 32, "oreal/oreal-7b.sh": 32, "prime/prime-7b.sh": 8}
RANKS |= {"qwen3.5-9b.sh": 8, "qwen3.5-35b-a3b.sh": 32, "gpt-oss-20b.sh": 16}


def node(path, gpu_gb, host_gb):
    """Writes what the flags came to."""
    from megatron.training.global_vars import get_run_config

    from megatron_rl.device import machine

    def noting(resolve):
        def resolving(flags, inference_args, tokenizer, start, settings, memory, *data):
            envs = resolve(flags, inference_args, tokenizer, start, settings, memory, *data)
            chosen = dict(flags.values) | vars(memory) | {"refit": envs.layout and envs.layout.refit_method}
            chosen |= {"graphs": bool(settings.graphs)}
            chosen |= {"verifies": envs.layout and envs.layout.verifies}
            chosen |= {"has_gradient_pool": get_run_config().ddp.grad_buffer_offload}
            path.write_text(json.dumps(chosen, default=str))
            return envs

        return resolving

    optimised_on_cpu.h100(memory_gb=gpu_gb)
    machine.host_memory_bytes = lambda: host_gb * 1e9
    wrap("megatron_rl.config.assemble:resolve_environments", noting)


@pytest.fixture
def dry_run(te, out, tmp_path):
    examples = shutil.copytree(EXAMPLES, tmp_path / "examples")
    for name in ("train.jsonl", "test.jsonl"):
        write_lines(examples / "gsm8k" / name, [{"question": "1 + 1?", "answer": "#### 2"}])

    def run(recipe, more="", gpu_gb=85, host_gb=480):
        model = architecture_only(tmp_path / "model", CONFIGS[recipe])
        data = "--hf-model", model, "--langrl-env-config", examples / "gsm8k" / "env.yaml"
        words = *recipe_flags(examples / recipe, tmp_path), *data, f"--rl-dry-run {RANKS[recipe]}"
        before = functools.partial(node, tmp_path / "chosen.json", gpu_gb, host_gb)
        done = te.command(out, *words, f"--distributed-backend nccl {more}", before=before)
        return done.out + done.err, json.loads((tmp_path / "chosen.json").read_text())

    return run


TUNED = {"graphs": True, "inference_dynamic_batching_async_sched_mode": "async", "recompute_granularity": None}
TUNED |= {"rl_inference_layers": "optimized", "refit": "nccl"}
MXFP8 = "--fp8-format hybrid --fp8-recipe mxfp8 --fp8-param-gather"
ROOMY = {"kv_cache_management_mode": "recompute", "frees_gradients": True, "offloads_optimizer": True}


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        ("qwen3-8b.sh", TUNED | ROOMY | {"seq_length": 8192}),
        (
            "qwen3-30b-a3b.sh",
            TUNED
            | {"seq_length": 8192, "kv_cache_management_mode": "recompute", "offloads_optimizer": False}
            | {"moe_permute_fusion": True, "moe_router_dtype": "fp32"},
        ),
        ("oreal/oreal-7b.sh", {"graphs": True, "recompute_granularity": "full", "rl_inference_layers": "training"}),
        ("qwen3.5-9b.sh", {"graphs": True, "recompute_granularity": None, "rl_inference_layers": "training"}),
        ("qwen3.5-35b-a3b.sh", {"graphs": True, "recompute_granularity": "full", "rl_inference_layers": "training"}),
        ("gpt-oss-20b.sh", {"graphs": True, "recompute_granularity": "full", "rl_inference_layers": "training"}),
    ],
)
def test_the_recipes_get_the_fast_settings(dry_run, recipe, expected):
    out, chosen = dry_run(recipe)
    assert {name: chosen[name] for name in expected} == expected
    assert out.count("\ndefault ") == (expected["rl_inference_layers"] == "training")
    assert f"bins of {chosen['seq_length']} tokens" in out


def test_a_flag_that_was_given_stands(dry_run):
    flags = (
        "--cuda-graph-impl none --inference-dynamic-batching-async-sched-mode legacy --refit-method gloo "
        "--rl-kv-cache-management-mode persist --seq-length 16384 --recompute-granularity selective "
        "--rl-inference-layers training --no-moe-permute-fusion --moe-router-dtype fp64"
    )
    out, chosen = dry_run("qwen3-30b-a3b.sh", flags)
    expected = {"graphs": False, "inference_dynamic_batching_async_sched_mode": "legacy", "refit": "gloo"}
    expected |= {"kv_cache_management_mode": "persist", "seq_length": 16384, "recompute_granularity": "selective"}
    expected |= {"rl_inference_layers": "training", "moe_permute_fusion": False, "moe_router_dtype": "fp64"}
    assert {name: chosen[name] for name in expected} == expected and "\ndefault " not in out


@pytest.mark.parametrize(
    ("more", "machine", "words", "expected"),
    [
        ("--fp8-format hybrid --fp8-recipe delayed", {}, "CUDA graphs, because of --fp8-recipe", {"graphs": False}),
        ("--rl-kv-cache-management-mode offload", {}, "because of offloading without", {"graphs": False}),
        ("--rl-kv-cache-management-mode recompute --rl-persist-cuda-graphs", {}, "offloading", {"graphs": False}),
        ("--rl-training-cuda-graphs", {}, "the KV cache stays", {"seq_length": 5120, "moves_cache": False}),
        (MXFP8, {}, "because of MXFP8", {"offloads_optimizer": False, "frees_gradients": False}),
        ("--cuda-graph-impl local --rl-offload-inference-model-weights", {}, "a usable torch_memory", {"refit": None}),
        ("", {"host_gb": 128}, "because of too little host memory", {"offloads_optimizer": False}),
        ("", {"gpu_gb": 51}, "second copy of the weights", {"refit": None, "recompute_granularity": "full"}),
    ],
)
def test_a_default_that_cannot_apply_says_so(dry_run, more, machine, words, expected):
    out, chosen = dry_run("qwen3-8b.sh", more, **machine)
    assert any(line.startswith("default ") and words in line for line in out.splitlines())
    assert {name: chosen[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("recipe", "more", "expected"),
    [
        ("8b", "--use-nccl-ub --grpo-prompts-per-step 24", {"offloads_optimizer": False, "has_gradient_pool": True}),
        ("8b", "--no-rl-verify-model-weights-swap", {"rl_inference_layers": "optimized", "verifies": False}),
        ("8b", "--recompute-granularity full", {"recompute_method": "uniform", "recompute_num_layers": 1}),
        ("30b-a3b", "--moe-layer-recompute --seq-length 16384", {"recompute_method": None, "refit": "nccl"}),
        ("30b-a3b", "--inference-grouped-gemm-backend flashinfer", {"rl_inference_layers": "training"}),
    ],
)
def test_the_defaults_fit_themselves_to_a_flag(dry_run, recipe, more, expected):
    _, chosen = dry_run(f"qwen3-{recipe}.sh", more)
    assert {name: chosen[name] for name in expected} == expected


def test_padding_that_the_layers_do_not_need_is_said_to_have_no_effect(dry_run):
    out, _ = dry_run("qwen3-30b-a3b.sh", "--moe-pad-experts-for-cuda-graph-inference")
    assert "--moe-pad-experts-for-cuda-graph-inference has no effect" in out


def test_a_cache_that_stays_leaves_room_for_a_bin_however_large_the_evaluation(dry_run):
    _, chosen = dry_run("qwen3-8b.sh", "--grpo-prompts-per-step 4 --grpo-group-size 4")
    assert not chosen["moves_cache"] and chosen["seq_length"] == 8192
    # Weights twice, gradients and a quarter of the optimizer, of 4.1 billion parameters; and 2.6 MB a token.
    assert 0 < chosen["most_cache_bytes"] < 85e9 - 4.1e9 * (2 + 2 + 4 + 3) - 8192 * 2.6e6


def small_gpu():
    from megatron_rl.config.footprint import resident
    from megatron_rl.device import machine

    gpu_on_cpu.graphs()
    machine.gpu_memory_bytes, resident._FIXED_BYTES = lambda: 1_000_000, 0


def test_a_run_with_every_default_for_a_full_gpu_is_the_plain_run(tmp_path, model, coin_env):
    flags = "--hf-model", model, "--langrl-env-config", coin_env, LIVE
    run = train(tmp_path / "run", *flags, GRAPHS.removeprefix("--cuda-graph-impl local"), before=small_gpu)
    assert all(word in run.out for word in ("are recomputed", "cache is freed", "is offloaded", "in CUDA graphs"))
    assert_same_run(run, train(tmp_path / "plain", *flags))


def large_gpu():
    from megatron_rl.device import machine

    gpu_on_cpu.graphs()
    machine.gpu_memory_bytes = lambda: 80e9


SHORT = (
    "--grpo-prompts-per-step 2 --grpo-group-size 2 --grpo-iterations 1 --grpo-kl-beta 0 --rl-max-new-tokens 4 "
    "--lr 1e-3 --eval-iters 0 --rl-reward-workers 1 --cuda-graph-impl none --train-iters 2 --exit-interval 1"
)


def test_a_larger_bin_in_the_checkpoint_does_not_become_the_limit_on_a_sequence(tmp_path, coin_env):
    model = tiny.make_model(tmp_path / "model", max_position_embeddings=2048)
    flags = "--langrl-env-config", coin_env, SHORT
    first = train(tmp_path / "first", "--hf-model", model, *flags, "--inference-max-seq-length 64", before=large_gpu)
    flags += ("--use-checkpoint-args --pretrained-checkpoint", first.folder / "checkpoints")
    for _ in range(2):  # the second start continues the first
        run = train(tmp_path / "second", *flags, before=large_gpu)
        assert "bins of 2048 tokens" in run.out and "changed from" not in run.out
    state = RunState.read(run.folder / "checkpoints" / "iter_0000002" / STATE)
    assert state.identity.settings["inference_max_seq_length"] == 64


def noting_routers(machine):
    machine()

    def noting(resolve):
        def resolving(flags, start):
            flags = resolve(flags, start)
            flags.warn(f"routers in {flags.moe_router_dtype}")
            return flags

        return resolving

    wrap("megatron_rl.config.job:resolve_layers", noting)


@pytest.mark.parametrize(("machines", "dtype"), [((nothing, large_gpu), None), ((large_gpu, nothing), "fp32")])
def test_a_run_keeps_its_routers_precision_on_another_machine(out, moe_model, coin_env, machines, dtype):
    flags = "--hf-model", moe_model, "--langrl-env-config", coin_env, SHORT, "--bf16 --seq-length 64"
    for machine in machines:
        run = train(out, *flags, before=functools.partial(noting_routers, machine))
        assert f"routers in {dtype}" in run.err and "changed from" not in run.out
    assert ("routers are not in fp32" in run.out) == (dtype is None)
    assert [line["iteration"] for line in run.steps] == [1, 2]


@pytest.mark.parametrize(
    ("capability", "installed", "best"),
    [((9, 0), (2, 3, 4), 3), ((9, 0), (2, 4), 2), ((9, 0), (4,), None), ((10, 0), (2, 3, 4), 4), ((8, 0), (), None)],
)
def test_generation_takes_a_flash_attn_that_splits_long_contexts(monkeypatch, capability, installed, best):
    monkeypatch.setattr(kernel_choice.machine, "capability", lambda: capability)
    monkeypatch.setattr(kernel_choice, "flash_versions", lambda: installed)
    assert kernel_choice.best_flash_version() == best
