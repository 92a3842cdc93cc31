"""Hybrid Mamba models, against transformers' Nemotron-H and a recurrence written a token at a time."""

import functools
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests import oracle, tiny
from tests.launcher import command, train, untimed
from tests.mamba_on_cpu import as_on_a_gpu, recurrence
from tests.test_auxiliary_models import METHODS, reward_model_gradients
from tests.test_families import UNCHANGED, assert_bit_equal, import_and_compare_logits
from tests.test_generation import count_engine_work, responses
from tests.test_gradients import scored
from tests.test_lag import AS_THEY_FINISH, PARTIAL, assert_sampled_by_the_named_weights
from tests.test_layouts import EP2, INVERTIBLE_ADAM, OVERLAP, PP2, RECOMPUTE, SP, TP2, exported, gradients
from tests.test_lora import adapted
from tests.test_mistakes import refused

PATTERN, SPARSE = "M*-MM*", "M*EM*E"
MAMBA = {"mamba_num_heads": 8, "mamba_head_dim": 6, "n_groups": 4, "ssm_state_size": 5, "head_dim": 8}
EXPERTS = {
    "n_routed_experts": 4,
    "moe_intermediate_size": 24,
    "moe_shared_expert_intermediate_size": 16,
    "routed_scaling_factor": 2.5,
}
ARCHITECTURE = (
    "--hidden-size 32 --ffn-hidden-size 48 --num-attention-heads 4 --group-query-attention --num-query-groups 2 "
    "--mamba-num-heads 8 --mamba-head-dim 6 --mamba-num-groups 4 --mamba-state-dim 5 --normalization RMSNorm "
    "--squared-relu --disable-bias-linear --position-embedding-type none --untie-embeddings-and-output-weights "
    "--vocab-size 100 --max-position-embeddings 256"
)
ONE_STEP = f"--train-iters 1 --global-batch-size 16 --grpo-kl-beta 0.3 --seq-length 160 {INVERTIBLE_ADAM}"
GENERATING_ON_TP2 = "--rl-inference-tensor-model-parallel-size 2 --rl-inference-pipeline-model-parallel-size 1"
LIVE = (
    "--grpo-prompts-per-step 3 --grpo-group-size 3 --grpo-iterations 1 --rl-max-new-tokens 8 --seq-length 64 "
    f"--train-iters 2 --eval-iters 0 --rl-reward-workers 1 --grpo-kl-beta 0.1 {INVERTIBLE_ADAM}"
)


def make_hybrid(folder, pattern=PATTERN, dtype=torch.float32, seed=0):
    """Its heads forget at rates from a few tokens to hundreds, so a state that is lost or leaks will show."""
    options = {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern), "tie_word_embeddings": False}
    tiny.make_model(folder, "nemotron_h", seed, dtype, **options, **MAMBA, **EXPERTS, chunk_size=16)
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if name.endswith("A_log"):
            tensor.copy_(torch.linspace(-4, 0, len(tensor)))
        elif name.endswith("dt_bias"):
            tensor.normal_(-1, 0.5)
        elif name.endswith("e_score_correction_bias"):
            tensors[name] = 20 + 0.1 * torch.randn(len(tensor))  # bf16 would round their differences away
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return functools.cache(lambda *args, **options: make_hybrid(tmp_path_factory.mktemp("hybrid"), *args, **options))


def rollouts():
    """With a prompt and a response longer than a chunk of the scan."""
    awkward = tiny.awkward_rollouts()
    for rollout in awkward[4:8]:
        rollout["prompt_tokens"] = awkward[4]["prompt_tokens"][:37] * 2
    awkward[7].update(response_tokens=list(range(10, 80)), logprobs=[-4.0] * 70)
    return awkward


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return tiny.record(tmp_path_factory.mktemp("files"), rollouts(), rollouts())


@functools.cache
def true_gradients(folder, reference):
    """By the names in the model's files."""
    model = oracle.load(folder)
    oracle.grpo(model, oracle.load(folder), oracle.load(reference), scored(rollouts()), beta=0.3)["lm loss"].backward()
    result = {}
    for name, parameter in model.named_parameters():
        stem, _, last = name.replace("model.", "backbone.").rpartition(".")
        if stem.endswith(".experts"):
            result |= {f"{stem}.{expert}.{last}.weight": own for expert, own in enumerate(parameter.grad)}
        else:
            result[f"{stem}.{last}"] = parameter.grad
    return result


def assert_true_gradients(out, model, reference, files, *flags, train=train, **options):
    # A large rate, or the small gradients of A_log would drown in the rounding of the weights that give them back.
    steep = "--lr 4096"
    models = "--hf-model", model, "--rl-reference-model", reference
    run = train(out, *models, "--rl-replay-rollouts", files, ONE_STEP, steep, *flags, **options)
    before, after = load_file(model / "model.safetensors"), exported(run, 1)
    updates = {name: (before[name] - after[name]) / 4096 for name in before}
    assert not any(updates.pop(name).any() for name in before if name.endswith("correction_bias"))
    actual = {name: 5 * update / (1 - update.abs()) for name, update in updates.items()}
    print(f"worst relative gradient error {oracle.assert_same_tensors(actual, true_gradients(model, reference)):.1e}")
    return run


@pytest.mark.parametrize("length", [1, 64, 65, 200])
def test_the_scan_is_the_recurrence(length):
    from megatron_rl.models.mamba import scan

    torch.manual_seed(0)
    x, (B, C), state = torch.randn(2, length, 2, 3, 4), torch.randn(2, 2, length, 2, 5), torch.randn(2, 2, 3, 4, 5)
    dt, A = torch.randn(2, length, 2, 3).mul(3).exp(), -torch.logspace(-4, 2, 6).view(2, 3)  # exp(Σ dt A) underflows
    results = []
    for function, dtype in ((scan, torch.float32), (recurrence, torch.float64)):
        inputs = [each.to(dtype).requires_grad_() for each in (x.clone(), dt.clone(), A.clone(), B.clone(), C.clone())]
        inputs.append(state.to(dtype, copy=True).requires_grad_())
        outputs = function(*inputs)
        results.append(
            dict(enumerate([*outputs, *torch.autograd.grad(sum(y.square().sum() for y in outputs), inputs)]))
        )
    oracle.assert_same_tensors(*({n: each.detach() for n, each in result.items()} for result in results), 1e-5)


def test_import_then_export(out, tmp_path, hybrid, files):
    import_and_compare_logits(out, hybrid(), files)
    command(tmp_path / "converted", "export", out, tmp_path / "converted")
    for folder in (out / "hf" / "iter_0000001", tmp_path / "converted"):
        assert_bit_equal(folder, hybrid())


def test_export_in_bf16_from_tensor_parallel_ranks(out, tmp_path, hybrid, files):
    model = hybrid(SPARSE, torch.bfloat16)
    train(out, "--hf-model", model, "--rl-replay-rollouts", files, UNCHANGED, "--bf16", TP2, ranks=2)
    command(tmp_path / "converted", "export", out, tmp_path / "converted")
    for folder in (out / "hf" / "iter_0000001", tmp_path / "converted"):
        assert_bit_equal(folder, model)
        assert not any(transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)[1].values())


@pytest.mark.parametrize(
    ("pattern", "ranks", "layout"),
    [
        (PATTERN, 1, ""),
        (PATTERN, 1, "--no-rl-use-sequence-packing"),
        (PATTERN, 2, f"{TP2} {RECOMPUTE}"),
        (PATTERN, 2, f"{PP2} --hybrid-layer-pattern M|*-|M|M*"),
        (PATTERN, 2, SP),
        (SPARSE, 2, f"{EP2} {OVERLAP}"),
    ],
)
def test_gradients_match_autograd_however_they_are_packed(out, hybrid, model, files, pattern, ranks, layout):
    reference = model if layout == SP else hybrid(pattern, seed=1)  # a transformer may be one too
    run = assert_true_gradients(out, hybrid(pattern), reference, files, layout, ranks=ranks)
    if not layout:
        prompts = {(rollout["group"], *rollout["prompt_tokens"]) for rollout in rollouts()}
        once = sum(len(key) - 1 for key in prompts) + sum(len(r["response_tokens"]) - 1 for r in rollouts())
        assert run.steps[0]["rl/computed_tokens"] <= once


def test_the_fused_kernel_gets_plainly_packed_sequences(out, hybrid, files):
    run = assert_true_gradients(out, hybrid(), hybrid(seed=1), files, before=as_on_a_gpu)
    assert (run.out + run.err).count("does not share prompts") == 1


def test_a_gpu_without_the_kernels_says_so(out, hybrid, files):
    flags = "--hf-model", hybrid(), "--rl-replay-rollouts", files, ONE_STEP
    refused(out, *flags, words=["Mamba layers", "mamba-ssm"], before=functools.partial(as_on_a_gpu, False))


@pytest.fixture(scope="module")
def live(hybrid, coin_env):
    return lambda folder, *flags, pattern=PATTERN, **options: train(
        folder, "--hf-model", hybrid(pattern), "--langrl-env-config", coin_env, LIVE, *flags, **options
    )


@pytest.fixture(scope="module")
def baseline(tmp_path_factory, live):
    folder = tmp_path_factory.mktemp("baseline")
    return live(folder / "run", "--save-interval 1", before=functools.partial(count_engine_work, folder / "work"))


def assert_sampler_agrees(run, model):
    worst = 0.0
    for step, line in enumerate(run.steps, 1):
        assert line["rl/logprob_mismatch_max"] < 1e-4 and line["grad_norm"] > 0
        policy = oracle.load(run.folder / "hf" / f"iter_{step - 1:07d}" if step > 1 else model).requires_grad_(False)
        for rollout in run.rollouts(step):
            worst = max(
                worst, float((oracle.logprobs(policy, rollout) - torch.tensor(rollout["logprobs"])).abs().max())
            )
    trainer = max(line["rl/logprob_mismatch_max"] for line in run.steps)
    print(f"the sampler's largest error: {worst:.1e} from transformers, {trainer:.1e} from the trainer")
    assert worst < 1e-4


def test_sampler_trainer_and_transformers_agree(baseline, hybrid):
    assert_sampler_agrees(baseline, hybrid())


def test_a_group_computes_its_prompts_whole_blocks_once(baseline):
    computed = sum(int(line.split()[0]) for line in (baseline.folder.parent / "work").read_text().splitlines())
    groups = [baseline.rollouts(step)[first : first + 3] for step in (1, 2) for first in (0, 3, 6)]
    alone = sum(len(r["prompt_tokens"]) + len(r["response_tokens"]) - 1 for group in groups for r in group)
    shareable = [group for group in groups if len(group[0]["response_tokens"]) > 1]
    skipped = sum(2 * ((len(group[0]["prompt_tokens"]) - 1) // 16 * 16) for group in shareable)
    assert computed <= alone - skipped < alone


@pytest.mark.parametrize(
    ("ranks", "engine"),
    [
        (
            1,
            "--enable-chunked-prefill --inference-dynamic-batching-max-tokens 10 --inference-max-requests 4 "
            "--inference-dynamic-batching-block-size 3 --inference-dynamic-batching-async-sched-mode async "
            "--inference-dynamic-batching-prefix-caching-eviction-policy lru",
        ),
        (2, PP2),
        (2, f"{PP2} --hybrid-layer-pattern M*-MM|*"),
        (2, f"{PP2} --hybrid-layer-pattern M|*-|M|M* {GENERATING_ON_TP2}"),
    ],
)
def test_samples_depend_on_neither_the_engine_nor_the_layout(out, live, baseline, hybrid, ranks, engine):
    run = live(out, engine, ranks=ranks)
    assert [responses(run, step) for step in (1, 2)] == [responses(baseline, step) for step in (1, 2)]
    assert_sampler_agrees(run, hybrid())
    assert ("computes each prompt for each response" in run.out + run.err) == engine.endswith("MM|*")


def test_live_with_experts_and_replayed_routes(out, live, hybrid):
    layout = f"{EP2} --rl-inference-expert-model-parallel-size 1 --moe-enable-routing-replay --grpo-prompts-per-step 4"
    assert_sampler_agrees(live(out, layout, pattern=SPARSE, ranks=2), hybrid(SPARSE))


def test_vllm_gets_every_weight_under_its_name_in_the_files(out, live, hybrid, serve):
    run = live(out, f"--rl-generator vllm --rl-vllm-url {serve(hybrid(SPARSE)).url}", pattern=SPARSE)
    assert_sampler_agrees(run, hybrid(SPARSE))


def test_adapters_on_attention_and_mlp_load_with_peft(out, live, hybrid):
    run = live(out, "--rl-lora-rank 2 --rl-lora-alpha 30")
    policy, start = adapted(hybrid(), out / "hf" / "iter_0000001"), oracle.load(hybrid())
    for rollout in run.rollouts(2):
        assert rollout["logprobs"] == pytest.approx(oracle.logprobs(policy, rollout).tolist(), abs=1e-4)
        assert rollout["logprobs"] != pytest.approx(oracle.logprobs(start, rollout).tolist(), abs=1e-3)
    assert run.steps[1]["rl/logprob_mismatch_max"] < 1e-4


@pytest.mark.parametrize("mode", ["persist", "recompute", "offload --lr 0"])
def test_responses_keep_their_states_across_updates(out, tmp_path, coin_env, mode):
    model = make_hybrid(tmp_path / "model", "M*M")
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 3, *range(50, 56)]}))
    flags = "--hf-model", model, "--langrl-env-config", coin_env, LIVE, PARTIAL, AS_THEY_FINISH
    flags += ("--train-iters 3 --rl-generation-lag 2 --rl-max-new-tokens 24 --rl-kv-cache-management-mode",)
    run = train(out, *flags, mode)
    # A kept state is partly older weights' work, which transformers can repeat only if those did not move.
    assert_sampled_by_the_named_weights(run, model, has_fresh_caches=mode != "persist")


def test_resume_is_exact(out, live, baseline):
    live(out, "--save-interval 1 --exit-interval 1", check=False)
    assert not (out / "hf" / "iter_0000002").exists()
    assert untimed(live(out, "--save-interval 1")) == untimed(baseline)
    assert_bit_equal(out / "hf" / "iter_0000002", baseline.folder / "hf" / "iter_0000002")


def test_the_optimizer_continues_under_another_layout(tmp_path, hybrid, files):
    flags = "--hf-model", hybrid(), "--rl-replay-rollouts", files, ONE_STEP, "--train-iters 2 --save-interval 1"
    flags += ("--adam-beta1 0.9 --adam-beta2 0.9 --use-distributed-optimizer --grpo-iterations 1",)
    whole = train(tmp_path / "whole", *flags, TP2, ranks=2)
    branch = train(tmp_path / "branch", *flags, "--ckpt-step 1 --load", whole.folder / "checkpoints")
    oracle.assert_same_tensors(exported(branch, 2), exported(whole, 2), 1e-6)


def test_a_checkpoint_from_megatrons_own_scripts_which_pass_a_spec(out, baseline, files):
    flags = (
        "--use-checkpoint-args --pretrained-checkpoint",
        baseline.folder / "checkpoints",
        "--rl-replay-rollouts",
        files,
    )
    standard = functools.partial(as_if_saved_with, "megatron.core.models.mamba.mamba_layer_specs", "mamba_stack_spec")
    assert train(out, *flags, UNCHANGED, "--seq-length 160", before=standard).steps[0]["grad_norm"] > 0
    other = functools.partial(as_if_saved_with, "megatron.core.models.hybrid.hybrid_layer_specs", "gdp_stack_spec")
    assert "the checkpoint's spec" in train(out / "other", *flags, UNCHANGED, before=other, check=False).err


def as_if_saved_with(*spec):
    from megatron_rl.config import megatron_args

    def load(args, load=megatron_args.load_args_from_checkpoint, **options):
        loaded = load(args, **options)
        args.spec = list(spec)
        return loaded

    megatron_args.load_args_from_checkpoint = load


@pytest.mark.parametrize("flags", ["--use-checkpoint-args", f"{ARCHITECTURE} --hybrid-override-pattern {PATTERN}"])
def test_from_megatrons_flags_and_checkpoint(out, tmp_path, baseline, hybrid, files, flags):
    start = "--pretrained-checkpoint", baseline.folder / "checkpoints", "--rl-replay-rollouts", files
    run = train(out, *start, flags, UNCHANGED, "--grpo-kl-beta 1 --seq-length 160")
    assert run.steps[0]["rl/kl_term"] == 0
    command(tmp_path / "converted", "export", out, tmp_path / "converted", "--hf-model", hybrid())
    assert_bit_equal(tmp_path / "converted", baseline.folder / "hf" / "iter_0000002")


@pytest.mark.parametrize(("method", "layout"), [("oreal", SP), ("prime", "")])
def test_reward_models_packed_equal_those_unpacked(tmp_path, hybrid, recorded, method, layout):
    flags = (
        "--hf-model",
        hybrid(),
        "--rl-replay-rollouts",
        recorded,
        "--train-iters 2",
        INVERTIBLE_ADAM,
        METHODS[method],
    )
    plain = train(tmp_path / "plain", *flags, "--no-rl-use-sequence-packing")
    cut = train(tmp_path / "cut", *flags, layout, ranks=2 if layout else 1)
    oracle.assert_same_tensors(gradients(cut, hybrid(), 2), gradients(plain, hybrid(), 2), 1e-3)
    oracle.assert_same_tensors(*(reward_model_gradients(run, method) for run in (cut, plain)), 1e-3)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--context-parallel-size 2", ["--context-parallel-size", "hybrid"]),
        ("--cuda-graph-impl local", ["--cuda-graph-impl", "hybrid"]),
        ("--fp8-format hybrid", ["--fp8-format", "hybrid model"]),
        ("--inference-dynamic-batching-mamba-memory-ratio 0.5", ["memory-ratio", "--inference-max-requests"]),
        ("--inference-dynamic-batching-prefix-caching-mamba-gb 1e-6", ["mamba-gb", "raise it"]),
        ("--hybrid-layer-pattern M*M*M*", ["contradicts", PATTERN]),
        ("--hybrid-layer-pattern M*-|MM*", ["2 stages", "--pipeline-model-parallel-size"]),
        (f"{PP2} --hybrid-layer-pattern M|*-MM* --rl-dry-run 2", ["attention layer in every", "M|*-MM*"]),
    ],
)
def test_what_a_hybrid_cannot_do_is_refused(out, hybrid, coin_env, flags, words):
    refused(out, "--hf-model", hybrid(), "--langrl-env-config", coin_env, LIVE, flags, words=words)


def test_models_that_do_not_fit_are_refused(out, tmp_path, baseline, hybrid, model, files):
    replay = "--rl-replay-rollouts", files, ONE_STEP, "--rl-export-hf-interval 0"
    refused(out, *replay, ARCHITECTURE, "--hybrid-layer-pattern MG*-", words=["'G'", "not supported"])
    refused(out, *replay, "--hf-model", model, "--rl-reference-model", hybrid(), words=["reference", PATTERN])
    saved = baseline.folder / "checkpoints"
    refused(out, *replay, "--hf-model", model, "--pretrained-checkpoint", saved, words=["holds a hybrid"])
    config = json.loads((hybrid() / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"time_step_limit": [0.0, 0.1]}))
    refused(out, *replay, "--hf-model", tmp_path, words=["time_step_limit"])
