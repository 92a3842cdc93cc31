"""Each method through the whole command, against transformers with autograd and the specification's loops."""

import copy
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.distributed import checkpoint

from megatron_rl.algorithms import GRPO, OREAL, PRIME, Responses, Tokens
from megatron_rl.algorithms.tokens import Totals
from megatron_rl.packing.bins import Sharding, build_bin
from megatron_rl.rollout import Group, Rollout
from tests import oracle, specification, tiny
from tests.launcher import command, train
from tests.test_gradients import DESCENT, LR

REWARD_LR = 0.2
REWARD_MODEL = f"--rl-reward-model-lr {REWARD_LR} --rl-reward-model-min-lr {REWARD_LR} --rl-reward-model-weight-decay 0"
REWARD_MODEL += " --rl-reward-model-clip-grad 0 --save-interval 1"


def saved_tensors(folder, iteration):
    """A checkpoint's model tensors, whole whatever layout saved them."""
    reader = checkpoint.FileSystemReader(folder / f"iter_{iteration:07d}")
    entries = reader.read_metadata().state_dict_metadata
    names = [name for name in entries if name.startswith(("embedding", "decoder", "output")) and "extra" not in name]
    tensors = {name: torch.empty(entries[name].size, dtype=entries[name].properties.dtype) for name in names}
    checkpoint.load(tensors, storage_reader=reader, no_dist=True)
    return {
        name: tensor.double() if name.startswith("decoder") else tensor[: tiny.VOCAB].double()
        for name, tensor in tensors.items()
    }


def responses_of(rollouts, policy, old, reference, temperature=1.0):
    responses = []
    for rollout in rollouts:
        kept = torch.tensor(rollout.get("loss_mask") or [1] * len(rollout["response_tokens"])).bool()
        table = (oracle.logits(policy, rollout).double() / temperature).log_softmax(-1)
        with torch.no_grad():
            before, frozen = (oracle.logprobs(model, rollout, temperature)[kept].tolist() for model in (old, reference))
        sampled = torch.tensor(rollout["logprobs"])[kept].tolist() if rollout.get("logprobs") else None
        now, entropy = oracle.logprobs(policy, rollout, temperature)[kept], -(table.exp() * table).sum(-1)[kept]
        correct = None if rollout["reward"] is None else rollout["reward"] > 0
        responses.append(
            {"now": now, "old": before, "ref": frozen, "gen": sampled, "entropy": entropy, "correct": correct}
            | {"rollout": rollout, "kept": kept, "group": rollout["group"]}
        )
    return responses


def descend(parameters, loss, lr):
    gradients = dict(zip(parameters, torch.autograd.grad(loss, list(parameters.values())), strict=True))
    with torch.no_grad():
        for name, parameter in parameters.items():
            parameter -= lr * gradients[name]
    return gradients


def assert_policy_step(run, iteration, policy, loss):
    assert run.steps[iteration - 1]["lm loss"] == pytest.approx(loss.item(), rel=1e-4, abs=1e-6)
    expected = descend(dict(policy.named_parameters()), loss, LR)
    worst = oracle.assert_same_tensors(oracle.saved_by_megatron(run, "wgrads", iteration, policy.config), expected)
    print(f"worst relative gradient error {worst:.1e}")


def assert_reward_model_moved_alike(run, iteration, start, trained):
    """Through the export command, which gives transformers' names."""
    folder = run.folder.with_name("exported")
    command(
        folder.with_name("export"),
        "export",
        run.folder / "checkpoints" / "reward_model",
        folder,
        f"--ckpt-step {iteration}",
    )
    actual = {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}
    before, after = dict(start.named_parameters()), dict(trained.named_parameters())
    changes = ({name: (own[name] - before[name]).detach() for name in before} for own in (actual, after))
    print(f"worst relative error in the reward model's change {oracle.assert_same_tensors(*changes):.1e}")


@pytest.fixture(scope="module")
def rollout_batches(tmp_path_factory):
    """The awkward rollouts, all with the generator's log-probs, and some cut off."""
    made = [tiny.awkward_rollouts(seed) for seed in range(3)]
    for rollouts in made:
        rollouts[2]["logprobs"] = [-4.0] * 4
        rollouts[14]["finish_reason"] = "length"
    return tiny.record(tmp_path_factory.mktemp("rollout_batches"), *made), made


MEGATRON = {"clip_low": 0.01, "clip_high": 0.01, "kl_beta": 0.001}
VARIANTS = {
    "rloo": ("--rl-algorithm rloo", {"estimator": "rloo"}, MEGATRON),
    "dr-grpo": (
        "--rl-algorithm dr-grpo --rl-max-new-tokens 25",
        {"estimator": "dr-grpo"},
        MEGATRON | {"kl_beta": 0, "aggregation": "constant", "max_new_tokens": 25},
    ),
    "dapo": ("--rl-algorithm dapo --rl-max-new-tokens 25 --rl-mask-cut-off", {}, {"clip_high": 0.28}),
    "gspo": (
        "--rl-algorithm gspo",
        {},
        MEGATRON | {"policy_loss": "gspo", "aggregation": "sequence", "clip_low": 3e-4, "clip_high": 4e-4},
    ),
    "cispo": ("--rl-algorithm cispo", {}, MEGATRON | {"policy_loss": "cispo", "clip_low": 1, "clip_high": 0.2}),
    "flags win": (
        "--rl-algorithm gspo --rl-policy-loss clip --rl-ratio-against generator --rl-ratio-clamp 1 --rl-dual-clip 2 "
        "--grpo-clamp-eps-lower 0.2 --grpo-clamp-eps-upper 0.2 --grpo-kl-beta 0.04 --rl-kl-estimator k2 "
        "--rl-entropy true --grpo-entropy-term-weight 0.3 --rl-advantage-std sample --rl-advantage-eps 0.1",
        {"divisor_less": 1, "eps": 0.1},
        {"ratio_against": "generator", "ratio_clamp": 1, "dual_clip": 2, "kl_beta": 0.04, "kl_estimator": "k2"}
        | {"entropy": "true", "entropy_weight": 0.3, "aggregation": "sequence"},
    ),
    "masked importance": (
        "--rl-inference-logprobs-is-correction --rl-importance-sampling-truncation-coef 1.5 "
        "--rl-importance-sampling-mask --rl-kl-estimator k1",
        {},
        MEGATRON | {"importance_sampling": True, "importance_cap": 1.5, "importance_mask": True, "kl_estimator": "k1"},
    ),
}


@pytest.mark.parametrize(("flags", "baseline", "options"), VARIANTS.values(), ids=VARIANTS)
def test_the_grpo_family(out, model, rollout_batches, flags, baseline, options):
    folder, (rollouts, *_) = rollout_batches
    common = "--train-iters 2 --seq-length 48 --rl-default-temperature 0.8"
    run = train(out, "--hf-model", model, "--rl-replay-rollouts", folder, common, DESCENT, flags)
    policy, start, rollouts = oracle.load(model), oracle.load(model), copy.deepcopy(rollouts)
    if "dapo" in flags:
        rollouts = [rollout for rollout in rollouts if rollout["group"] != 2]  # all four are right
        for rollout in (rollout for rollout in rollouts if rollout["reward"] is not None):
            rollout["reward"] -= max(0, len(rollout["response_tokens"]) - 20) / 5
        rollouts[10]["loss_mask"] = [0] * 22
    for iteration in (1, 2):
        responses = responses_of(rollouts, policy, start, start, 0.8)
        for first in range(0, len(rollouts), 4):
            rewards = [rollout["reward"] for rollout in rollouts[first : first + 4]]
            for r, advantage in zip(responses[first:], specification.advantages(rewards, **baseline), strict=False):
                r["adv"] = [advantage] * len(r["now"])
        assert_policy_step(run, iteration, policy, specification.clipped_loss(responses, **options))
    assert run.err == ("warning: only 3 of 4 groups vary in accuracy; the step trains on those\n" * ("dapo" in flags))


@pytest.mark.parametrize(
    ("flags", "mode", "temperature", "options"),
    [
        ("--inference-dynamic-batching-logprobs-mode raw_logprobs", "threshold", 1, {}),
        (
            "--oreal-token-weights top-k --oreal-trajectories mixed --no-oreal-pos-mult-adv",
            "top-k",
            0.8,
            {"scales_positives": False},
        ),
    ],
)
def test_oreal(out, model, rollout_batches, flags, mode, temperature, options):
    """Sampling had temperature 0.8, and `temperature` is that of the log-probs."""
    common = "--rl-algorithm oreal --train-iters 3 --seq-length 48 --oreal-freeze-steps 1 --rl-default-temperature 0.8"
    run = train(
        out, "--hf-model", model, "--rl-replay-rollouts", rollout_batches[0], common, DESCENT, REWARD_MODEL, flags
    )
    policy, start, reward_model = (oracle.load(model) for _ in range(3))
    head = torch.zeros(32, requires_grad=True)
    for iteration, rollouts in enumerate(rollout_batches[1], 1):
        responses, line = responses_of(rollouts, policy, policy, start, temperature), run.steps[iteration - 1]
        for first in range(0, 16, 4):
            signs = [None if r["correct"] is None else 2 * r["correct"] - 1 for r in responses[first : first + 4]]
            for r, advantage in zip(responses[first:], specification.advantages(signs, "rloo"), strict=False):
                r["adv"] = [advantage] * len(r["now"])
        kept = [r for r, recorded in zip(responses, run.rollouts(iteration), strict=True) if recorded["kept"]]
        drawn = sorted((r["group"], r["correct"]) for r in kept)
        assert sorted(set(drawn)) == [(group, sign) for group in (0, 1, 3) for sign in (False, True)]
        assert len(drawn) == (11 if "mixed" in flags else 6)
        for r in kept:
            tokens = torch.tensor([r["rollout"]["prompt_tokens"] + r["rollout"]["response_tokens"]])
            hidden = reward_model.model(tokens).last_hidden_state[0, len(r["rollout"]["prompt_tokens"]) - 1 : -1]
            r["scores"] = (hidden @ head).double()[r["kept"]]
            r["weight"] = specification.oreal_weights(r["scores"], r["correct"], mode, 0.5)
        loss = specification.oreal_reward_loss(kept)
        gradients = descend({"head": head, **dict(reward_model.named_parameters())}, loss, REWARD_LR)
        norm = torch.cat([gradient.flatten() for gradient in gradients.values()]).norm().item()
        assert [line["reward_model/loss"], line["reward_model/grad_norm"]] == pytest.approx(
            [loss.item(), norm], rel=1e-4
        )
        if iteration == 1:
            assert (line["grad_norm"], line["rl/computed_tokens"]) == (0, 0)
            continue
        parts = specification.oreal_loss(kept, kl_beta=0.01, **options)
        logged = [line[f"oreal/{name}_loss"] for name in ("positive", "negative", "kl")]
        assert logged == pytest.approx([part.item() for part in parts], rel=1e-4, abs=1e-7)
        assert line["oreal/advantage_mean"] == pytest.approx(sum(r["adv"][0] for r in kept) / len(kept))
        assert line["oreal/avg_gen_entropy"] == pytest.approx(-torch.cat([r["now"] for r in kept]).mean().item())
        assert_policy_step(run, iteration, policy, sum(parts))
    assert_reward_model_moved_alike(run, 3, start, reward_model)
    saved = saved_tensors(out / "checkpoints" / "reward_model", 3)["output_layer.weight"]
    torch.testing.assert_close(saved[0].float(), head.detach(), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("update", "kind", "flags", "options"),
    [
        ("before", "ce", "", {}),
        ("before", "bon_rm", "--prime-lambda 0.7 --prime-use-gt", {"discount": 0.7, "uses_ground_truth": True}),
        ("after", "dpo", "--prime-granularity whole --prime-norm none", {"granularity": "whole", "norm": "none"}),
        ("reverse", "bon_acc", "--prime-reference old --prime-outcome-weight 1", {"outcome_weight": 1}),
        ("none", "ce", "", {}),
    ],
)
def test_prime(out, tmp_path, model, rollout_batches, update, kind, flags, options):
    """The reward model takes three steps a rollout batch, the last on two responses. Sampling had temperature 0.8."""
    own_start = tiny.make_model(tmp_path / "second", seed=3)
    common = "--rl-algorithm prime --train-iters 2 --seq-length 48 --rl-default-temperature 0.8 --prime-beta 0.1"
    common += f" --rl-oversample-factor 1 --prime-batch-size 6 --prime-update {update} --prime-loss {kind}"
    files = "--rl-replay-rollouts", rollout_batches[0], "--rl-reward-model", own_start
    run = train(out, "--hf-model", model, *files, common, DESCENT, REWARD_MODEL, flags)
    policy, start, reward_model = oracle.load(model), oracle.load(model), oracle.load(own_start)

    def score(responses):
        for r in responses:
            with torch.no_grad():
                base = oracle.logprobs(policy if "old" in flags else start, r["rollout"])
            r["q"] = (oracle.logprobs(reward_model, r["rollout"]) - base)[r["kept"]]

    for iteration, rollouts in enumerate(rollout_batches[1][:2], 1):
        responses = [
            r for r in responses_of(rollouts, policy, policy, start, 0.8) if r["correct"] is not None and len(r["now"])
        ]
        groups, line, total = [[r for r in responses if r["group"] == n] for n in range(4)], run.steps[iteration - 1], 0
        score(responses)
        for r in responses:
            r["q_before"] = r["q"].sum().item()
        for first in range(0, len(responses) * (update != "none"), 6):
            score(batch := responses[first : first + 6])
            losses = [specification.prime_reward_loss(r, groups[r["group"]], kind, 0.1) for r in batch]
            descend(dict(reward_model.named_parameters()), sum(losses) / len(batch), REWARD_LR)
            total += sum(losses).item()
        if update == "before":
            score(responses)
        specification.prime_advantages(groups, beta=0.1, **options)
        expected = {
            "dpo_loss": total / len(responses),
            "reward": sum(sum(r["p"]) for r in responses) / len(responses),
            "raw_reward": sum(r["q"].sum().item() for r in responses) / len(responses),
            "dpo_acc_abs": sum(sum(r["p"]) * (2 * r["correct"] - 1) > 0 for r in responses) / len(responses),
        }
        assert {name: line.get(f"reward_model/{name}", 0) for name in expected} == pytest.approx(
            expected, rel=1e-4, abs=1e-5
        )
        loss = specification.clipped_loss(responses, dual_clip=3, entropy="true", entropy_weight=0.001)
        assert_policy_step(run, iteration, policy, loss)
    if update != "none":
        assert_reward_model_moved_alike(run, 2, oracle.load(own_start), reward_model)


def test_bon_rm_counts_a_response_in_its_own_rank_even_once_its_score_has_fallen():
    """Q was (1, 3, −1) before the update, and is now (0, 0.5, −2). Each is above 1, 1 and 0 others as they were, so
    the ranks are 2/3, 2/3 and 1/3. verl's would be 1/3, 1/3 and 0, and the last response would not be learned from."""
    rollouts = [Rollout([1], [2], correct=c, notes={"accuracy": float(c)}) for c in (True, False, False)]
    for rollout in rollouts:
        rollout.token_notes["reference"] = np.zeros(1)
    prime = PRIME(beta=1, reward_loss="bon_rm")
    prime.note_rivals(Group(0, rollouts), [1.0, 3, -1])
    losses = prime.reward_model_loss(torch.tensor([0, 0.5, -2]), responses_in(rollouts))
    pairwise = [math.log(1 + math.exp(margin)) for margin in (1 - 0, 0.5 - 1, -2 - 1)]
    assert losses.tolist() == pytest.approx(np.multiply(pairwise, [4 / 3, 4 / 3, 1 / 3]))


def on_paper(algorithm, **fields):
    """The loss of a right response of one token and a wrong one of three, with no advantage."""
    rollouts = [Rollout([1], [2] * count, notes={"correct": float(count == 1)}) for count in (1, 3)]
    logprobs, fields = -torch.ones(4), {"reference_logprobs": None} | fields
    common = {"advantages": torch.zeros(4), "responses": responses_in(rollouts), "totals": Totals(2, 4, 1)}
    return float(algorithm.loss(Tokens(logprobs, logprobs, logprobs, **common, **fields)).loss.sum() / 4)


def responses_in(rollouts):
    bin = build_bin([rollouts], Sharding())
    return Responses(bin.owners, bin.lengths, bin.notes, bin.token_notes)


@pytest.mark.parametrize(("aggregation", "entropy"), [("token", 8 / 4), ("sequence", 6 / 2), ("constant", 8 / 20)])
def test_the_entropy_is_aggregated_as_the_rest_of_the_loss(aggregation, entropy):
    """TRL takes the token mean, 2, under all three."""
    algorithm = GRPO(entropy="true", entropy_weight=1, aggregation=aggregation, max_new_tokens=10)
    assert on_paper(algorithm, entropy=torch.tensor([5.0, 1, 1, 1])) == pytest.approx(-entropy)


def test_oreals_k1_is_policy_less_reference_and_a_mean_over_all_kept_tokens():
    reference = torch.tensor([-2.0, -2, -3, -5])
    assert on_paper(OREAL(kl_beta=1, kl_estimator="k1"), reference_logprobs=reference) == pytest.approx(8 / 4)


def test_a_users_own_algorithm(out, model, rollout_batches):
    name = f"{Path(__file__).parent.parent}/examples/own_algorithm/best_of_group.py:BestOfGroup"
    flags = "--train-iters 1 --rl-algorithm", name
    run = train(out, "--hf-model", model, "--rl-replay-rollouts", rollout_batches[0], *flags, DESCENT)
    policy, best = oracle.load(model), [rollout_batches[1][0][index] for index in (0, 5, 13)]
    assert_policy_step(run, 1, policy, -torch.cat([oracle.logprobs(policy, rollout) for rollout in best]).mean())
    assert run.steps[0]["best/response_length"] == pytest.approx(19 / 3)
