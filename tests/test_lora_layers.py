"""LoRA on experts, gated delta layers, and gated and latent attention, against peft with autograd."""

import functools
import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from megatron_rl.device import machine
from megatron_rl.errors import UserError
from megatron_rl.models.huggingface import open_model
from megatron_rl.models.lora_experts import grouped_product
from tests import gpu_on_cpu, oracle, tiny
from tests.families import as_released, folder_of
from tests.launcher import command, train
from tests.test_graphs import GRAPHS
from tests.test_hybrid import make_hybrid
from tests.test_layouts import CP2, EP2, INVERTIBLE_ADAM, OVERLAP, RECOMPUTE, SP, TP2, VIRTUAL, exported
from tests.test_lora import LORA, adapted, step_folder
from tests.test_mistakes import BASE, refused

EVERYTHING = "--rl-lora-targets all-linear experts"
MLP = {"gate_proj", "up_proj", "down_proj"}
ATTENTION = {"q_proj", "k_proj", "v_proj", "o_proj"}
LATENT = {"kv_a_proj_with_mqa", "kv_b_proj", "o_proj"}
DELTA = {"in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj"}
MODULES = {
    "qwen3_5": ATTENTION | DELTA | MLP,
    "qwen3_5_moe": ATTENTION | DELTA | MLP | {"experts"},
    "qwen3_next": ATTENTION | {"in_proj_qkvz", "in_proj_ba", "out_proj"} | MLP | {"experts"},
    "gpt_oss": ATTENTION | {"experts"},
    "gemma3": ATTENTION | MLP,
    "glm4_moe": ATTENTION | MLP | {"experts"},
    "deepseek_v3": LATENT | {"q_a_proj", "q_b_proj"} | MLP | {"experts"},
    "glm4_moe_lite": LATENT | {"q_proj"} | MLP | {"experts"},
    "qwen3_moe": ATTENTION | MLP | {"experts"},
    "nemotron_h": ATTENTION | {"up_proj", "down_proj", "experts"},
}
# The gradient is read from the second update. That one is steep, or small gradients would drown in its rounding.
STEEP = 4096
STEPS = (
    "--grpo-prompts-per-step 2 --grpo-group-size 3 --grpo-iterations 1 --rl-max-new-tokens 4 --seq-length 128 "
    "--train-iters 2 --grpo-kl-beta 0.3 --grpo-entropy-term-weight 0.5 --eval-iters 0 --rl-reward-workers 1 "
    f"{LORA} {INVERTIBLE_ADAM} --lr {STEEP} --lr-warmup-iters 1 --lr-warmup-init 1"
)
WRAPPED = ("qwen3_5_moe", "gemma3")


@pytest.fixture(scope="module")
def models(tmp_path_factory, moe_model):
    """Those with a name in `WRAPPED` are inside the vision-language model, as released."""

    @functools.cache
    def folder(family):
        if family in WRAPPED:
            return as_released(tmp_path_factory.mktemp("wrapped"), family)
        if family == "nemotron_h":
            return make_hybrid(tmp_path_factory.mktemp("hybrid"), "M*E-")
        return moe_model if family == "qwen3_moe" else folder_of(family)

    return folder


@pytest.fixture(scope="module")
def flags(models, coin_env):
    def of_family(family):
        targets = f"--rl-lora-targets {','.join(MODULES[family])}" if family in ("qwen3_moe", "nemotron_h") else ""
        targets = targets or (EVERYTHING if "experts" in MODULES[family] else "")
        return "--hf-model", models(family), "--langrl-env-config", coin_env, STEPS, targets

    return of_family


@pytest.fixture(scope="module")
def on_one_rank(tmp_path_factory, flags):
    @functools.cache
    def run(family):
        """One family generates in graphs, which must follow the adapters of its latents and experts."""
        more, before = (GRAPHS, gpu_on_cpu.graphs) if family == "glm4_moe_lite" else ("", None)
        return train(tmp_path_factory.mktemp(family) / "run", *flags(family), more, before=before)

    return run


def load(folder):
    if "text_config" not in json.loads((folder / "config.json").read_text()):
        return oracle.load(folder)
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()


def short_names(tensors):
    return {name.replace(".base_layer", "").split(".")[-3] for name in tensors}


def assert_second_step_is_pefts(run, model, rollouts=None):
    """Its gradient, and unless `rollouts` were replayed the log-probs that they were sampled with."""
    policy, start = peft.PeftModel.from_pretrained(load(model), step_folder(run, 1), is_trainable=True), load(model)
    is_sampled, rollouts = rollouts is None, rollouts or run.rollouts(2)
    batch = list(zip(rollouts, oracle.advantages(rollouts), strict=True))
    metrics = oracle.grpo(policy.eval(), policy, start, batch, beta=0.3, eta=0.5)
    metrics["lm loss"].backward()
    trained = {name.replace(".default", ""): each for name, each in policy.named_parameters() if each.requires_grad}
    expected = {name: each.grad for name, each in trained.items()}
    before, after = exported(run, 1), exported(run, 2)
    actual = {name: 5 * (update := (before[name] - after[name]) / STEEP) / (1 - update.abs()) for name in before}
    worst, gaps = oracle.assert_same_tensors(actual, expected), [0.0]
    assert all(each.any() for each in expected.values())
    norm = torch.cat([each.flatten() for each in expected.values()]).norm()
    assert run.steps[1]["grad_norm"] == pytest.approx(float(norm), rel=1e-4)
    # Without autograd the router sums its scores in another order, so at first the two differ by a rounding, squared.
    assert run.steps[0]["rl/kl_term"] < 1e-12 < 1e-4 < run.steps[1]["rl/kl_term"]
    assert run.steps[1]["rl/kl_term"] == pytest.approx(metrics["rl/kl_term"].item(), rel=1e-3)
    with torch.no_grad():
        for rollout in rollouts if is_sampled else ():
            gaps.append(float((oracle.logprobs(policy, rollout) - torch.tensor(rollout["logprobs"])).abs().max()))
    assert max(gaps) < 1e-4
    print(f"worst errors: gradients {worst:.1e}, log-probs {max(gaps):.1e}")
    return expected


@pytest.mark.parametrize("family", MODULES)
def test_gradients_and_sampling_on_one_rank(on_one_rank, models, family):
    assert short_names(assert_second_step_is_pefts(on_one_rank(family), models(family))) == MODULES[family]
    if family == "glm4_moe_lite":
        assert all(line["inference/graph_step_share"] > 0.4 for line in on_one_rank(family).steps)


def generating_on(tensor, experts, expert_tensor):
    sizes = {"tensor": tensor, "pipeline": 1, "expert": experts, "expert-tensor": expert_tensor}
    return " ".join(f"--rl-inference-{kind}-model-parallel-size {size}" for kind, size in sizes.items())


LAYOUTS = {
    "TP without SP, CP": ("qwen3_5", 4, f"{TP2} {CP2}"),
    "TP SP, experts cut and then divided": ("deepseek_v3", 2, f"{SP} {RECOMPUTE} {generating_on(1, 2, 1)}"),
    "EP, and experts then cut": ("qwen3_moe", 2, f"{EP2} {generating_on(2, 1, 2)}"),
    "EP PP overlapped": ("qwen3_next", 4, f"{EP2} {VIRTUAL} {OVERLAP}"),
    "EP of cut experts": ("glm4_moe_lite", 4, f"{SP} {EP2} --moe-shared-expert-overlap --use-distributed-optimizer"),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(out, flags, models, on_one_rank, name):
    """Four ranks would take long to generate, so they replay one rank's rollouts."""
    family, ranks, layout = LAYOUTS[name]
    replays = ("--rl-replay-rollouts", on_one_rank(family).folder / "rollouts") if ranks == 4 else ()
    run = train(out, *flags(family), layout, *replays, ranks=ranks)
    assert_second_step_is_pefts(run, models(family), on_one_rank(family).rollouts(2) if replays else None)
    first, single = exported(run, 1), exported(on_one_rank(family), 1)
    assert all(torch.equal(first[name], single[name]) for name in single if "lora_A" in name)


@pytest.mark.parametrize(
    ("family", "ranks", "more"),
    [("qwen3_5_moe", 2, SP), ("gpt_oss", 1, GRAPHS)],
    ids=["centred norms and cut experts", "biases and graphs"],
)
def test_grouped_experts_in_transformer_engine(te, out, flags, models, family, ranks, more):
    before = gpu_on_cpu.graphs if more == GRAPHS else None
    run = te.train(out, *flags(family), more, "--no-moe-permute-fusion", ranks=ranks, before=before)  # slow on a CPU
    assert_second_step_is_pefts(run, models(family))


def test_experts_alone_continue_under_another_layout_though_some_get_no_token(out, tmp_path, moe_model):
    """Its first layer is dense, so the first virtual stage has nothing to train."""
    rollouts = [{"group": 0, "prompt_tokens": [7], "response_tokens": [token], "reward": token % 2} for token in (8, 9)]
    flags = "--hf-model", moe_model, "--rl-replay-rollouts", tiny.record(tmp_path / "recorded", rollouts, rollouts)
    flags += (STEPS, "--grpo-prompts-per-step 1 --grpo-group-size 2 --rl-lora-targets experts --lr-warmup-init 0.1")
    train(out, *flags, EP2, OVERLAP, "--exit-interval 1", ranks=2)
    run = train(out, *flags, VIRTUAL, "--use-distributed-optimizer", ranks=2)
    assert "checkpoint of step 1" in run.out
    gradients = assert_second_step_is_pefts(run, moe_model, rollouts=rollouts)
    assert short_names(gradients) == {"experts"}
    assert all(int(each.view(4, -1).any(1).sum()) == 2 for name, each in gradients.items() if "lora_A" in name)


def assert_same_start(adapter, merged):
    models = open_model(str(adapter)), open_model(str(merged))
    oracle.assert_same_tensors(*({name: each.tensor(name) for name in each.tensor_names()} for each in models), 1e-6)


@pytest.mark.parametrize("family", ["gpt_oss", "nemotron_h"])
def test_exports_and_starting_from_one(tmp_path, models, on_one_rank, family):
    run = on_one_rank(family)
    command(tmp_path / "command", "export", run.folder, tmp_path / "adapter")
    command(tmp_path / "command", "export --merge", run.folder, tmp_path / "merged")
    files = (load_file(folder / "adapter_model.safetensors") for folder in (tmp_path / "adapter", step_folder(run, 2)))
    torch.testing.assert_close(*files, rtol=0, atol=0)
    expected = adapted(models(family), tmp_path / "adapter").merge_and_unload().state_dict()
    oracle.assert_same_tensors(oracle.load(tmp_path / "merged").state_dict(), expected, 1e-6)
    assert_same_start(tmp_path / "adapter", tmp_path / "merged")


@pytest.mark.parametrize("targets", [["mlp.experts.gate_up_proj"], ["down_proj"]])
def test_pefts_own_adapter_on_one_stacked_tensor_is_a_starting_model(tmp_path, moe_model, targets):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=targets, init_lora_weights=False)
    policy = peft.get_peft_model(oracle.load(moe_model), config)
    policy.save_pretrained(tmp_path / "adapter")
    policy.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_same_start(tmp_path / "adapter", tmp_path / "merged")
    path = tmp_path / "adapter" / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"target_parameters": ["gate.weight"]}))
    with pytest.raises(UserError, match=r"gate\.weight in its target_parameters"):
        open_model(str(tmp_path / "adapter"))


def test_vllm_gets_the_experts_merged(out, flags, models, serve):
    server = serve(models("nemotron_h"))
    run = train(out, *flags("nemotron_h"), SP, f"--rl-generator vllm --rl-vllm-url {server.url}", ranks=2)
    assert_second_step_is_pefts(run, models("nemotron_h"))


@pytest.mark.parametrize("family", ["qwen3_moe", "nemotron_h"])
def test_all_linear_is_attention_alone_in_the_first_families_with_experts(models, family):
    assert open_model(str(models(family))).family.lora_targets() == ["q_proj", "k_proj", "v_proj", "o_proj"]


@pytest.mark.parametrize("counts", [[0, 0, 0], [2, 2, 2], [0, 5, 0], [700, 0, 1, 130]])
def test_the_grouped_product_is_each_experts_own(monkeypatch, counts):
    monkeypatch.setattr(machine, "upload", torch.clone)
    shapes = (sum(counts), 6), (len(counts), 2, 6), (len(counts), 5, 2)
    x, down, up = inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    own = grouped_product(x, counts, down, up)
    expected = torch.cat([rows @ a.T @ b.T for rows, a, b in zip(x.split(counts), down, up, strict=True)])
    torch.testing.assert_close(own, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), inputs) for each in (own, expected)))


@pytest.mark.parametrize(
    ("family", "more", "words"),
    [
        ("gemma3", "experts", ["'experts'", "matches no layer"]),
        ("gpt_oss", "up_proj", ["'up_proj'", "for the routed experts, name experts"]),
        ("deepseek_v3", "q_proj", ["'q_proj'", "not supported"]),
        ("gpt_oss", "experts --rl-lora-dropout 0.1", ["--rl-lora-dropout", "experts"]),
    ],
)
def test_refusals(out, models, env, family, more, words):
    refused(
        out,
        "--hf-model",
        models(family),
        "--langrl-env-config",
        env,
        BASE,
        LORA,
        "--rl-lora-targets",
        more,
        words=words,
    )
