"""On-policy distillation, by the sampled token and over the whole vocabulary, against transformers with autograd."""

import json
import shutil

import pytest
import torch
import transformers

from megatron_rl.algorithms import Distill, Responses, Tokens
from megatron_rl.algorithms.tokens import Totals
from megatron_rl.device.cpu import backend
from megatron_rl.models.divergence import target_divergence
from tests import oracle, tiny
from tests.disturb import at
from tests.launcher import command, read_lines, train, write_lines
from tests.test_experts import by_expert
from tests.test_layouts import CP2, EP2, INVERTIBLE_ADAM, OVERLAP, SP, TP2, VIRTUAL, gradients
from tests.test_mistakes import assert_refused, refused
from tests.test_resume import assert_bit_equal
from tests.test_sft import gradient_of

DISTILL = "--rl-algorithm distill"
FORMS = ["sampled", "full"]


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Wider than the policy, with an output layer of its own, and with more unused rows."""
    sizes = {"hidden_size": 48, "tie_word_embeddings": False, "vocab_size": tiny.VOCAB + 40}
    return tiny.make_model(tmp_path_factory.mktemp("teacher"), seed=3, **sizes)


def table(model, call, temperature):
    return (oracle.logits(model, call)[:, : tiny.VOCAB].double() / temperature).log_softmax(-1)


def losses(form, policy, teacher, call, advantage=0.0, weight=1.0, temperature=1.0):
    """For each token with a loss: (that loss at a ratio of 1, the reverse KL in this form)."""
    own, theirs = table(policy, call, temperature), table(teacher, call, temperature).detach()
    for place, token in enumerate(call["response_tokens"]):
        if call.get("loss_mask", call["response_tokens"])[place]:
            ratio = (own[place, token] - own[place, token].detach()).exp()
            if form == "full":
                kl = (own[place].exp() * (own[place] - theirs[place])).sum()
                yield -ratio * advantage + weight * kl, kl
            else:
                kl = (own[place, token] - theirs[place, token]).detach()
                yield -ratio * (advantage - weight * kl), kl


def means(pairs):
    return [torch.stack(column).mean() for column in zip(*pairs, strict=True)]


def test_the_worked_example():
    p, q = torch.tensor([0.5, 0.3, 0.2]), torch.tensor([0.7, 0.2, 0.1])
    logits = p.log()[None].requires_grad_()
    kl = target_divergence(logits, torch.eye(3), torch.tensor([0]), (q.log()[None], torch.eye(3)), 3, 1.0)[2].sum()
    (exact,) = torch.autograd.grad(kl, logits)
    assert [kl.item(), *exact[0]] == pytest.approx([0.0920, -0.2143, 0.0940, 0.1202], abs=1e-4)

    logprobs, responses = logits[0].log_softmax(0), Responses(torch.arange(3), torch.ones(3, dtype=torch.long))
    tokens = Tokens(logprobs, p.log(), p.log(), None, torch.zeros(3), responses, Totals(3, 3), teacher_logprobs=q.log())
    loss = Distill().loss(tokens).loss
    assert (-loss).tolist() == pytest.approx([0.3365, -0.4055, -0.6931], abs=1e-4)
    torch.testing.assert_close(torch.autograd.grad((p * loss).sum(), logits)[0], exact)


def test_a_token_that_a_correction_drops_has_no_kl_in_the_loss():
    logprobs, responses = torch.full((2,), -1.0), Responses(torch.arange(2), torch.ones(2, dtype=torch.long))
    others = torch.tensor([-1.0, -4.0]), None, torch.zeros(2), responses, Totals(2, 2)
    tokens = Tokens(logprobs, logprobs, *others, teacher_kl=torch.tensor([0.5, 0.25]))
    assert Distill(distill_loss="full", corrections=("icepop",)).loss(tokens).loss.tolist() == [0.5, 0]


def check_the_head(device="cpu"):
    """Over several tiles, with a padded vocabulary and large logits."""
    torch.manual_seed(0)
    shapes = (9, 8), (2600, 8), (9, 12), (2600, 12)
    hidden, weight, their_hidden, their_weight = (1.5 * torch.randn(shape, device=device) for shape in shapes)
    targets, scales = torch.randint(2500, (9,), device=device), torch.randn(3, 9, device=device)
    inputs = hidden.requires_grad_(), weight.requires_grad_()
    actual = target_divergence(hidden, weight, targets, (their_hidden, their_weight), 2500, 0.7)
    own, theirs = (
        (h.double() @ w[:2500].double().T / 0.7).log_softmax(1) for h, w in (inputs, (their_hidden, their_weight))
    )
    expected = torch.stack([own[range(9), targets], -(own.exp() * own).sum(1), (own.exp() * (own - theirs)).sum(1)])
    torch.testing.assert_close(actual, expected.float(), rtol=1e-5, atol=2e-5)
    grads = [dict(enumerate(torch.autograd.grad((each * scales).sum(), inputs))) for each in (actual, expected)]
    oracle.assert_same_tensors(*grads, tolerance=1e-5)


def test_the_tiled_head_matches_autograd_and_holds_one_tile_at_a_time(monkeypatch):
    widths, matmul = [], backend.matmul
    monkeypatch.setattr(backend, "TILE_LOGITS", 1)
    monkeypatch.setattr(backend, "matmul", lambda left, right: widths.append(right.shape[1]) or matmul(left, right))
    check_the_head()
    assert max(widths) == 1024


@pytest.fixture(scope="module")
def two_teachers(tmp_path_factory):
    """Rollouts of two environments, one of them with branches that no single bin can hold."""
    folder, rollouts = tmp_path_factory.mktemp("taught"), tiny.awkward_rollouts()
    for rollout in rollouts:
        rollout["env_id"] = "b" if rollout["group"] == 1 else "a"
    calls = [{"prompt_tokens": [5, 6, 7 + n] * 9, "response_tokens": [20 + n] * (6 + n)} for n in range(3)]
    rollouts[5] = {"group": 1, "env_id": "b", "reward": 1.0, "calls": calls}
    return tiny.record(folder, rollouts), rollouts


LAYOUTS = {
    "one rank": (1, ""),
    "DP2 PP2": (4, f"{VIRTUAL} {OVERLAP}"),
    "TP2 CP2": (4, f"{SP} {CP2} --make-vocab-size-divisible-by 32"),
}


def environments(folder, *teachers, **keys):
    data = tiny.make_environment(folder).with_name("train.jsonl").name
    entries = [
        {"agent_type": "DatasetAgent", "agent_args": {"env_id": name, "dataset": data, **keys}}
        | ({"teacher": str(teacher)} if teacher else {})
        for name, teacher in zip("ab", teachers, strict=False)
    ]
    (folder / "env.yaml").write_text(json.dumps(entries))
    return folder / "env.yaml"


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("ranks", "layout"), LAYOUTS.values(), ids=LAYOUTS)
def test_each_environment_has_its_teacher(
    out, tmp_path, model, other_model, teacher, two_teachers, form, ranks, layout
):
    folder, rollouts = two_teachers
    weights = (
        f"--rl-distill-loss {form} --rl-distill-weight 0.6 --rl-distill-reward-weight 0.5 --rl-default-temperature 0.7"
    )
    data = "--langrl-env-config", environments(tmp_path, None, other_model), "--rl-replay-rollouts", folder
    flags = DISTILL, weights, "--train-iters 1 --seq-length 48", INVERTIBLE_ADAM, layout
    run = train(out, "--hf-model", model, "--rl-teacher-model", teacher, *data, *flags, ranks=ranks)
    policy, teachers = oracle.load(model), {"a": oracle.load(teacher), "b": oracle.load(other_model)}
    loss, kl = means(
        pair
        for rollout, advantage in zip(rollouts, oracle.advantages(rollouts), strict=True)
        for call in rollout.get("calls", [rollout])
        for pair in losses(form, policy, teachers[rollout["env_id"]], call, 0.5 * advantage, 0.6, 0.7)
    )
    oracle.assert_same_tensors(gradients(run, model, 1), gradient_of(policy, loss))
    assert [run.steps[0][name] for name in ("lm loss", "distill/kl")] == pytest.approx(
        [loss.item(), kl.item()], rel=1e-4
    )


@pytest.mark.parametrize("has_experts", ["the policy", "the teacher"])
def test_only_one_of_the_two_has_experts(out, model, moe_model, two_teachers, has_experts):
    folder, rollouts = two_teachers
    of_experts = f"{EP2} --recompute-granularity selective --recompute-modules moe --moe-aux-loss-coeff 0"
    own, theirs, layout = (moe_model, model, of_experts) if has_experts == "the policy" else (model, moe_model, TP2)
    # Large enough to be read from the update of a float32 weight near 1.
    weights = "--rl-distill-loss full --rl-distill-weight 10 --rl-distill-reward-weight 0"
    flags = DISTILL, weights, "--train-iters 1", INVERTIBLE_ADAM, layout
    run = train(out, "--hf-model", own, "--rl-teacher-model", theirs, "--rl-replay-rollouts", folder, *flags, ranks=2)
    policy, teacher = oracle.load(own), oracle.load(theirs)
    calls = [call for rollout in rollouts for call in rollout.get("calls", [rollout])]
    loss, _ = means(pair for call in calls for pair in losses("full", policy, teacher, call, weight=10))
    loss.backward()
    oracle.assert_same_tensors(gradients(run, own, 1), by_expert(policy))


@pytest.mark.parametrize("form", FORMS)
def test_a_teacher_equal_to_the_policy_gives_no_gradient(out, tmp_path, model, form):
    unscored = tiny.record(tmp_path / "unscored", [each | {"reward": None} for each in tiny.awkward_rollouts()])
    flags = DISTILL, f"--rl-distill-loss {form} --train-iters 1 --lr 1 --rl-default-temperature 0.7"
    run = train(out, "--hf-model", model, "--rl-teacher-model", model, "--rl-replay-rollouts", unscored, *flags)
    assert run.steps[0]["grad_norm"] == run.steps[0]["distill/kl"] == 0 and run.err == ""


@pytest.mark.parametrize(("form", "more"), [("sampled", "--rl-lora-rank 2"), ("full", "--rl-offload-teacher")])
def test_a_live_run_without_rewards_goes_on_bit_for_bit(out, tmp_path, model, other_model, teacher, form, more):
    env = environments(tmp_path, teacher, other_model, hold_out=3)
    steps = "--grpo-prompts-per-step 8 --global-batch-size 4 --rl-max-new-tokens 5 --lr 1e-2 --train-iters 6"
    flags = "--hf-model", model, "--langrl-env-config", env, DISTILL, f"--rl-distill-loss {form}", steps, more
    flags += ("--rl-save-interval-minutes 1e-9",)
    whole = train(tmp_path / "whole", *flags)
    train(out, *flags, check=False, before=at("update", 4))
    run = train(out, *flags)
    assert (
        "checkpoint of step 3" in run.out
        and "no reward" not in whole.err
        and "unscored" not in whole.out
        and "pass@1" not in whole.out
    )
    assert_bit_equal(run, whole)
    policy, held_out = oracle.load(model), read_lines(out / "eval" / "iter_0000000.jsonl")
    for env_id, folder in (("a", teacher), ("b", other_model)):
        calls = [line for line in held_out if line["env_id"] == env_id]
        _, kl = means(pair for call in calls for pair in losses("full", policy, oracle.load(folder), call))
        assert whole.metrics[0][f"eval/{env_id}/kl"] == pytest.approx(kl.item(), rel=1e-4)
    environments(tmp_path, teacher, None, hold_out=3)
    assert "teacher model changed" in train(out, *flags, "--rl-teacher-model", model, check=False).err


def test_a_teacher_on_a_server(out, model, other_model, two_teachers, serve):
    folder, rollouts = two_teachers
    flags = DISTILL, "--rl-distill-reward-weight 0 --train-iters 1 --seq-length 48", INVERTIBLE_ADAM
    run = train(
        out, "--hf-model", model, "--rl-teacher-url", serve(other_model).url, "--rl-replay-rollouts", folder, *flags
    )
    policy, served = oracle.load(model), oracle.load(other_model)
    calls = [call for rollout in rollouts for call in rollout.get("calls", [rollout])]
    loss, _ = means(pair for call in calls for pair in losses("sampled", policy, served, call))
    oracle.assert_same_tensors(gradients(run, model, 1), gradient_of(policy, loss))


def test_score_reads_an_environment_that_names_its_teacher(out, tmp_path):
    rows = write_lines(tmp_path / "rows.jsonl", [{"prompt": "?", "completion": "1a"}])
    run = command(out, "score", environments(tmp_path, "any", rewards=["reward.py:digits"]), rows)
    assert json.loads(run.out) == {"reward": pytest.approx(0.2)}
    assert_refused(command(out, "score", environments(tmp_path, "any"), rows, check=False), "rewards is missing")


URL = "--rl-teacher-url http://127.0.0.1:1"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", ["a has no teacher", "--rl-teacher-model"]),
        (f"{URL} --rl-distill-loss full", ["only the sampled tokens"]),
        (f"{URL} --rl-default-temperature 0.7", ["temperature 1"]),
        (f"{URL} --grpo-group-size 2 --grpo-kl-beta 1 --rl-kl-in-reward", ["would lose the KL penalty"]),
        (f"{URL} --rl-algorithm grpo", ["--rl-teacher-url does not go with --rl-algorithm grpo"]),
    ],
)
def test_mistakes(out, tmp_path, model, flags, words):
    base = "--hf-model", model, "--langrl-env-config", environments(tmp_path, None), DISTILL, "--train-iters 1 --lr 1"
    refused(out, *base, flags, words=words)


def test_without_rewards_no_prompt_can_retire(out, tmp_path, model):
    flags = "--langrl-env-config", environments(tmp_path, model), DISTILL, "--train-iters 1 --lr 1 --rl-dry-run 1"
    assert "--rl-retire-at has no effect on a," in train(out, "--hf-model", model, *flags, "--rl-retire-at 1").err


def test_a_teacher_with_another_tokenizer_is_refused(out, tmp_path, model, other_model):
    other = shutil.copytree(other_model, tmp_path / "other")
    content = json.loads((other / "tokenizer.json").read_text())
    vocabulary = content["model"]["vocab"]
    vocabulary["0"], vocabulary["1"] = vocabulary["1"], vocabulary["0"]
    (other / "tokenizer.json").write_text(json.dumps(content))
    assert transformers.AutoTokenizer.from_pretrained(other).decode([4]) == "1"
    base = (
        "--hf-model",
        model,
        "--langrl-env-config",
        environments(tmp_path, "other"),
        DISTILL,
        "--train-iters 1 --lr 1",
    )
    refused(out, *base, words=["token 4 is '1' to the teacher", "policy's tokenizer"])
