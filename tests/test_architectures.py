"""Gated delta layers, windows, sinks, YaRN and latent attention, through the whole command, against transformers."""

import functools
import json
import shutil
import sys
import types

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

from megatron_rl.device import delta_rule, machine
from megatron_rl.errors import UserError
from megatron_rl.models.huggingface import HuggingFaceModel
from tests import delta_on_cpu, families, oracle, tiny
from tests.families import FAMILIES, folder_of
from tests.launcher import command, train
from tests.test_families import UNCHANGED, assert_bit_equal, import_and_compare_logits, stored
from tests.test_forks import STEP, forked_rollouts, true_step
from tests.test_hybrid import assert_sampler_agrees
from tests.test_layouts import EP2, INVERTIBLE_ADAM, TP2
from tests.test_mistakes import assert_refused

STEEP = 4096  # or small gradients would drown in the rounding of the weights that give them back
SMALL_VOCABULARY = "--make-vocab-size-divisible-by 8"
LIVE = (
    "--grpo-prompts-per-step 2 --grpo-group-size 4 --grpo-iterations 1 --rl-max-new-tokens 12 --seq-length 128 "
    f"--train-iters 2 --grpo-kl-beta 0 --eval-iters 0 --rl-reward-workers 1 {INVERTIBLE_ADAM}"
)


@pytest.fixture(scope="module")
def forked(tmp_path_factory):
    return tiny.record(tmp_path_factory.mktemp("forked"), forked_rollouts())


@functools.cache
def truth(family):
    return true_step(folder_of(family), folder_of(family, seed=1), forked_rollouts(), is_gspo=False)


def assert_true_gradients(out, family, forked, *flags, train=train, **options):
    """Of three groups of forked rollouts under one system prompt, whose calls are all longer than the window."""
    models = "--hf-model", folder_of(family), "--rl-reference-model", folder_of(family, seed=1)
    run = train(out, *models, "--rl-replay-rollouts", forked, STEP, f"--lr {STEEP} --seq-length 512", *flags, **options)
    before, after = (dict(oracle.load(each).named_parameters()) for each in (models[1], out / "hf" / "iter_0000001"))
    updates = {name: (before[name].detach().double() - after[name].detach()) / STEEP for name in before}
    loss, _, expected = truth(family)
    worst = oracle.assert_same_tensors({name: 5 * each / (1 - each.abs()) for name, each in updates.items()}, expected)
    print(f"worst relative error {worst:.1e}")
    assert run.steps[0]["lm loss"] == pytest.approx(loss, rel=1e-4)
    return run


@pytest.mark.parametrize("family", FAMILIES)
def test_import_then_export(out, tmp_path, recorded, family):
    import_and_compare_logits(out, folder_of(family), recorded)
    assert_bit_equal(out / "hf" / "iter_0000001", folder_of(family))
    command(tmp_path / "converted", "export", out, tmp_path / "converted")
    assert_bit_equal(tmp_path / "converted", folder_of(family))


@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_on_one_rank(out, forked, family):
    (line,) = assert_true_gradients(out, family, forked).steps
    assert line["rl/computed_tokens"] < line["rl/raw_tokens"] / 3


@pytest.fixture(scope="module")
def long_env(tmp_path_factory):
    """Its prompts fill several KV blocks, and more than one of latents."""
    env = tiny.make_coin_environment(tmp_path_factory.mktemp("long"))
    rows = [{"prompt": f"{a} is {a * a}?" + " hi" * (19 + a % 6), "answer": 0} for a in range(8)]
    tiny.write_lines(env.with_name("train.jsonl"), rows)
    return env


@pytest.mark.parametrize("family", FAMILIES)
def test_the_engine_agrees_before_and_after_an_update(out, long_env, family):
    assert_sampler_agrees(
        train(out, "--hf-model", folder_of(family), "--langrl-env-config", long_env, LIVE), folder_of(family)
    )


@pytest.mark.parametrize("length", [1, 64, 150])
def test_the_scan_by_chunks_is_the_rule(length):
    torch.manual_seed(length)
    shapes = (length, 2, 8), (length, 2, 8), (length, 4, 6), (length, 4), (length, 4), (4, 8, 6)
    leaves = [torch.randn(shape, requires_grad=True) for shape in shapes]
    *inputs, state = *leaves[:3], -leaves[3].square() / 4, leaves[4].sigmoid(), leaves[5]
    actual = [each[0] for each in delta_rule.scan(*(each[None] for each in inputs), state=state[None])]
    expected = [each.float() for each in delta_on_cpu.recurrence(*(each.double() for each in (*inputs, state)))]
    probes = [torch.randn_like(each) for each in actual]
    torch.testing.assert_close(
        *([*each, *torch.autograd.grad(each, leaves, probes, retain_graph=True)] for each in (actual, expected))
    )


@pytest.mark.parametrize(("family", "ranks", "layout"), [("qwen3_5_moe", 2, EP2), ("gemma3", 1, "")])
def test_an_export_keeps_a_releases_names_and_untrained_parts(out, tmp_path, recorded, family, ranks, layout):
    model = families.as_released(tmp_path / "model", family)
    (model / "preprocessor_config.json").write_text("{}")
    train(out, "--hf-model", model, "--rl-replay-rollouts", recorded, UNCHANGED, layout, ranks=ranks)
    command(tmp_path / "converted", "export", out, tmp_path / "converted")
    for folder in (out / "hf" / "iter_0000001", tmp_path / "converted"):
        assert_bit_equal(folder, model)
        assert (folder / "preprocessor_config.json").exists()
    loaded, report = transformers.AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()) and type(loaded).__name__.endswith("ForConditionalGeneration")
    tokens = torch.arange(4, 40)[None]
    torch.testing.assert_close(loaded(tokens).logits, oracle.load(folder_of(family))(tokens).logits)


def test_an_adapter_of_the_language_model_alone_is_merged_into_the_release(tmp_path):
    release = families.as_released(tmp_path / "model", "qwen3_5")
    own = {"model.layers.3.self_attn.q_proj": 3}
    config = peft.LoraConfig(target_modules=["q_proj", "in_proj_z"], alpha_pattern=own, init_lora_weights=False)
    adapted = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(release), config)
    adapted.save_pretrained(release)
    model = HuggingFaceModel(str(release))
    for name, expected in adapted.merge_and_unload().model.state_dict().items():
        torch.testing.assert_close(model.tensor(f"model.language_model.{name}"), expected)


def test_a_special_token_beyond_the_vocabulary_is_refused_only_in_a_text(out, tmp_path):
    """As in Gemma 3 1B."""
    model, env = shutil.copytree(folder_of("gemma3"), tmp_path / "model"), tiny.make_coin_environment(tmp_path)
    tokenizer, flags = tiny.make_tokenizer(), ("--hf-model", model, "--langrl-env-config", env, LIVE)
    tokenizer.add_tokens(["<image_soft_token>"], special_tokens=True)
    tokenizer.save_pretrained(model)
    assert len(tokenizer) == tiny.VOCAB + 1 and train(out, *flags, "--train-iters 1").steps
    tiny.write_lines(env.with_name("train.jsonl"), [{"prompt": "a <image_soft_token>", "answer": 0}] * 4)
    assert_refused(train(tmp_path / "marked", *flags, check=False), "lacks the tokenizer's <image_soft_token>")
    tokenizer.add_tokens(["ordinary"])
    tokenizer.save_pretrained(model)
    assert_refused(train(tmp_path / "other", *flags, check=False), "use the model's own tokenizer")


@pytest.mark.parametrize(
    ("fla", "triton", "generation", "words"),
    [
        ("0.4.2", "3.9.0", 8, ">=0.6"),
        ("0.6.2", "3.6.0", 9, "tilelang"),
        ("0.6.2", "3.7.1", 9, ""),
        ("0.6.2", "3.6", 8, ""),
    ],
)
def test_kernels_that_would_give_wrong_gradients_are_not_used(monkeypatch, fla, triton, generation, words):
    for name, version in {"fla": fla, "fla.ops.gated_delta_rule": None, "triton": triton}.items():
        monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(__version__=version))
    monkeypatch.setattr(machine, "capability", lambda: (generation, 0))
    lack = delta_rule.fla_lack.__wrapped__()
    assert words in lack if words else lack is None


def test_kimis_config_as_released_and_its_layer_for_further_tokens(out, tmp_path, recorded):
    model = families.make(tmp_path / "model", "deepseek_v3")
    config = json.loads((model / "config.json").read_text())
    rope = config.pop("rope_parameters")
    config |= {"model_type": "kimi_k2", "scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
    config |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": {"type": rope.pop("rope_type"), **rope}}
    (model / "config.json").write_text(json.dumps(config))
    save_file(stored(model) | {"model.layers.4.eh_proj.weight": torch.randn(32, 64)}, model / "model.safetensors")
    import_and_compare_logits(out, folder_of("deepseek_v3"), recorded, "--hf-model", model)
    assert_bit_equal(out / "hf" / "iter_0000001", model)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("qwen3_5", "attn_output_gate", False),
        ("qwen3_5", "layer_types", ["sliding_attention"] * 4),
        ("qwen3_5", "attention_bias", True),
        ("qwen3_5", "output_gate_type", "sigmoid"),
        ("qwen3_5_moe", "mlp_only_layers", [0]),
        ("gpt_oss", "swiglu_alpha", 1.0),
        ("gpt_oss", "layer_types", ["chunked_attention"] * 4),
        ("gemma3", "final_logit_softcapping", 30.0),
        ("gemma3", "attn_logit_softcapping", 50.0),
        ("gemma3", "use_bidirectional_attention", True),
        ("gemma3", "hidden_activation", "gelu"),
        ("mistral", "is_causal", False),
        ("mistral", "hidden_act", "gelu"),
        ("glm4_moe", "norm_topk_prob", False),
        ("glm4_moe", "num_experts_per_tok", 1),
        ("deepseek_v3", "topk_group", 1),
        ("deepseek_v3", "scoring_func", "softmax"),
        ("deepseek_v3", "topk_method", "greedy"),
        ("deepseek_v3", "attention_bias", True),
    ],
)
def test_a_key_that_would_change_the_arithmetic_is_refused_by_name(tmp_path, family, key, value):
    config = json.loads((folder_of(family) / "config.json").read_text()) | {key: value}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=key):
        HuggingFaceModel(str(tmp_path))


@pytest.mark.parametrize(
    ("family", "flags", "words"),
    [
        ("qwen3_5", f"{TP2} --context-parallel-size 4 --rl-dry-run 8", "key heads a rank"),
        ("qwen3_5", "--rl-training-cuda-graphs", "gated delta"),
        ("gpt_oss", "--expert-tensor-parallel-size 2 --rl-dry-run 2", "--expert-model-parallel-size"),
        ("deepseek_v3", "--inference-dynamic-batching-block-size 16", "blocks of 64"),
        ("qwen3 with yarn", "--softmax-type learnable", "unless --hf-model has"),
    ],
)
def test_what_cannot_work_is_refused(out, env, family, flags, words):
    run = train(out, "--hf-model", folder_of(family), "--langrl-env-config", env, LIVE, flags, check=False)
    assert_refused(run, words)


def test_a_checkpoints_flags_do_not_pass_for_a_model_with_yarn(out, tmp_path, recorded):
    model = tiny.make_model(tmp_path / "model", rope_parameters=dict(families.YARN))
    train(out, "--hf-model", model, "--rl-replay-rollouts", recorded, UNCHANGED)
    start = "--use-checkpoint-args --pretrained-checkpoint", out / "checkpoints", "--rl-replay-rollouts", recorded
    assert_refused(train(tmp_path / "again", *start, UNCHANGED, check=False), "rotary_scaling_factor", "--hf-model")
