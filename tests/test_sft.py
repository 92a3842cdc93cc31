"""Supervised fine-tuning, alone and beside RL, against transformers with autograd."""

import json
import random

import pytest
import torch

from tests import oracle, tiny, tiny_vlm
from tests.disturb import at
from tests.launcher import command, train, write_lines
from tests.test_layouts import CP2, INVERTIBLE_ADAM, OVERLAP, SP, VIRTUAL, exported, gradients
from tests.test_mistakes import assert_refused, refused
from tests.test_resume import assert_bit_equal

TOKENIZER = tiny.make_tokenizer()
SFT = "--rl-algorithm sft --seq-length 96"


def conversations(count, seed=0):
    """Of uneven lengths, with tool turns and a system prompt in common."""
    rng = random.Random(seed)

    def message(role):
        return {"role": role, "content": "".join(rng.choices("0123456789xyz", k=rng.randint(1, 9)))}

    rows = []
    for _ in range(count):
        later = [role for _ in range(rng.randint(0, 2)) for role in (rng.choice(["tool", "user"]), "assistant")]
        system = [{"role": "system", "content": "sum"}] * rng.randint(0, 1)
        rows.append({"messages": [*system, *map(message, ["user", "assistant", *later])]})
    return rows


def mean_loss(model, rows):
    """The tiny template, written out by hand."""
    losses = []
    for row in rows:
        tokens, counts = [], []
        for message in row["messages"]:
            heading, said = TOKENIZER.encode(f"<s>{message['role'][0]}:"), TOKENIZER.encode(f"{message['content']}</s>")
            tokens += heading + said
            counts += [False] * len(heading) + [message["role"] == "assistant"] * len(said)
        losses.append(-oracle.logprobs(model, {"prompt_tokens": tokens[:1], "response_tokens": tokens[1:]})[counts[1:]])
    return torch.cat(losses).mean()


def gradient_of(model, loss):
    loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def environment(folder, rows, kind="DatasetAgent", **keys):
    write_lines(folder / "chats.jsonl", rows)
    (folder / "env.yaml").write_text(
        json.dumps([{"agent_type": kind, "agent_args": {"dataset": "chats.jsonl", **keys}}])
    )
    return folder / "env.yaml"


LAYOUTS = {"one rank": (1, ""), "DP2 PP2": (4, f"{VIRTUAL} {OVERLAP}"), "TP2 CP2": (4, f"{SP} {CP2}")}


@pytest.mark.parametrize(("ranks", "layout"), LAYOUTS.values(), ids=LAYOUTS)
def test_the_gradient_and_the_held_out_loss_match_autograd(out, tmp_path, model, ranks, layout):
    rows = conversations(11)
    flags = SFT, "--grpo-prompts-per-step 8 --train-iters 1", INVERTIBLE_ADAM, layout
    run = train(
        out, "--hf-model", model, "--langrl-env-config", environment(tmp_path, rows, hold_out=3), *flags, ranks=ranks
    )
    reference = oracle.load(model)
    loss = mean_loss(reference, rows[:8])
    oracle.assert_same_tensors(gradients(run, model, 1), gradient_of(reference, loss))
    assert run.steps[0]["lm loss"] == pytest.approx(loss.item(), rel=1e-5) == run.steps[0]["sft/loss"]
    held_out = [line["eval/chats/loss"] for line in run.metrics if "eval/chats/loss" in line]
    after = oracle.load(out / "hf" / "iter_0000001")
    assert held_out == pytest.approx([mean_loss(each, rows[8:]).item() for each in (reference, after)], rel=1e-5)
    assert run.err == "" and "unscored" not in run.out and "done;" in run.out


@pytest.mark.parametrize("more", ["", "--rl-lora-rank 2"], ids=["whole", "LoRA"])
def test_a_killed_run_goes_on_bit_for_bit_and_sees_each_row_once_an_epoch(out, tmp_path, model, more):
    env = environment(tmp_path, conversations(15), hold_out=3)
    steps = "--rl-epochs 2 --global-batch-size 4 --lr 1e-2 --lr-warmup-fraction 0.5 --save-interval 2"
    flags = "--hf-model", model, "--langrl-env-config", env, SFT, steps, more
    whole = train(tmp_path / "whole", *flags)
    assert train(out, *flags, check=False, before=at("update", 4)).statuses == [-9]
    assert_bit_equal(train(out, *flags), whole)
    for epoch in ((1, 2, 3), (4, 5, 6)):
        assert sorted(line["row"] for step in epoch for line in whole.rollouts(step)) == list(range(12))
    rates = [line["lr"] for line in whole.metrics if "lr" in line]
    assert rates[:4] == pytest.approx([0, 1e-2 / 3, 2e-2 / 3, 1e-2]) and len(rates) == 6
    losses = [line["eval/chats/loss"] for line in whole.metrics if "eval/chats/loss" in line]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize(("ranks", "layout"), [(1, ""), (4, VIRTUAL)], ids=["one rank", "DP2 PP2"])
def test_beside_rl_each_term_is_a_mean_over_its_own_tokens(out, tmp_path, model, recorded, ranks, layout):
    rows = conversations(4)
    env = environment(tmp_path, rows, "SFTAgent", loss_weight=0.3)
    flags = "--train-iters 1 --grpo-kl-beta 0 --rl-default-temperature 0.7 --seq-length 96", INVERTIBLE_ADAM, layout
    run = train(
        out, "--hf-model", model, "--langrl-env-config", env, "--rl-replay-rollouts", recorded, *flags, ranks=ranks
    )
    policy, frozen, rollouts = oracle.load(model), oracle.load(model), tiny.awkward_rollouts()
    batch = list(zip(rollouts, oracle.advantages(rollouts), strict=True))
    supervised = mean_loss(policy, rows)
    loss = oracle.grpo(policy, frozen, frozen, batch, temperature=0.7)["lm loss"] + 0.3 * supervised
    oracle.assert_same_tensors(gradients(run, model, 1), gradient_of(policy, loss))
    assert [run.steps[0][name] for name in ("lm loss", "sft/loss")] == pytest.approx(
        [loss.item(), supervised.item()], rel=1e-5
    )


def test_beside_live_rl_it_continues_inside_a_rollout_batch(out, tmp_path, model, env):
    write_lines(tmp_path / "chats.jsonl", conversations(9))
    prompts = {"dataset": str(env.with_name("train.jsonl")), "rewards": [f"{env.with_name('reward.py')}:digits"]}
    entries = [
        {"agent_type": "DatasetAgent", "agent_args": prompts | {"hold_out": 2}},
        {"agent_type": "SFTAgent", "agent_args": {"dataset": "chats.jsonl", "hold_out": 2}, "weight": 0.5},
    ]
    (tmp_path / "env.yaml").write_text(json.dumps(entries))
    steps = "--grpo-prompts-per-step 4 --global-batch-size 4 --rl-max-new-tokens 5 --lr 1e-2 --train-iters 8"
    flags = "--hf-model", model, "--langrl-env-config", tmp_path / "env.yaml", steps, "--rl-save-interval-minutes 1e-9"
    whole = train(tmp_path / "whole", *flags)
    train(out, *flags, check=False, before=at("update", 6))
    run = train(out, *flags)
    assert "step 5" in run.out and "2 conversations (2 from chats)" in run.out
    assert_bit_equal(run, whole)
    assert {"eval/chats/loss", "eval/train/pass@1"} <= whole.metrics[0].keys()
    assert all("sft/loss" in line for line in whole.metrics if "lr" in line)


def test_conversations_reach_every_step_and_carry_a_run_whose_rewards_are_constant(out, tmp_path, model, env):
    """By their weight there would be one for the three mini-batches. Alone, RL stops after three such batches."""
    write_lines(tmp_path / "chats.jsonl", conversations(9))
    (tmp_path / "zero.py").write_text("def zero(completions):\n    return [0] * len(completions)\n")
    prompts = {"dataset": str(env.with_name("train.jsonl")), "rewards": ["zero.py:zero"]}
    entries = [
        {"agent_type": "DatasetAgent", "agent_args": prompts},
        {"agent_type": "SFTAgent", "agent_args": {"dataset": "chats.jsonl"}, "weight": 0.01},
    ]
    (tmp_path / "env.yaml").write_text(json.dumps(entries))
    steps = "--grpo-prompts-per-step 12 --global-batch-size 8 --grpo-iterations 1 --train-iters 12 --lr 1e-3"
    filtered = "--rl-filter-groups reward --rl-filter-rounds 1 --rl-max-new-tokens 2"
    run = train(out, "--hf-model", model, "--langrl-env-config", tmp_path / "env.yaml", steps, filtered)
    assert len(run.steps) == 12 and all(line["sft/loss"] > 0 and line["grad_norm"] > 0 for line in run.steps)
    assert "3 conversations" in run.out and "done;" in run.out


def test_sft_evaluates_an_environment_by_sampling_and_eval_gives_the_loss_of_an_export(out, tmp_path, model, env):
    rows = conversations(6)
    entries = json.loads(environment(tmp_path, rows, hold_out=2).read_text())
    prompts = {"dataset": str(env.with_name("eval.jsonl")), "rewards": [f"{env.with_name('reward.py')}:digits"]}
    both = [*entries, {"agent_type": "DatasetAgent", "agent_args": prompts, "evaluation_only": True}]
    (tmp_path / "both.yaml").write_text(json.dumps(both))
    flags = SFT, "--grpo-prompts-per-step 4 --train-iters 1 --lr 1e-2 --rl-max-new-tokens 3"
    run = train(out, "--hf-model", model, "--langrl-env-config", tmp_path / "both.yaml", *flags)
    assert "eval/eval/pass@1" in run.metrics[-1] and exported(run, 1)
    folder, export = tmp_path / "evaluated", out / "hf" / "iter_0000001"
    alone = command(folder, "eval", tmp_path / "env.yaml", "--hf-model", export, SFT, "--rl-output-dir", folder)
    assert alone.metrics[0]["eval/chats/loss"] == pytest.approx(run.metrics[-1]["eval/chats/loss"], rel=1e-6)


def test_a_replay_trains_on_every_rollout_whatever_its_reward(out, model, recorded):
    run = train(out, "--hf-model", model, "--rl-replay-rollouts", recorded, SFT, "--train-iters 1", INVERTIBLE_ADAM)
    policy = oracle.load(model)
    losses = [
        -oracle.logprobs(policy, each)[[bool(bit) for bit in each.get("loss_mask", each["response_tokens"])]]
        for each in tiny.awkward_rollouts()
    ]
    oracle.assert_same_tensors(gradients(run, model, 1), gradient_of(policy, torch.cat(losses).mean()))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--grpo-group-size 2", ["read once", "--grpo-group-size"]),
        ("--rl-filter-groups reward", ["no rewards to filter"]),
        ("--grpo-kl-beta 0.1", ["--grpo-kl-beta does not go with --rl-algorithm sft"]),
        ("--train-iters 3", ["--rl-epochs does not go with --train-iters"]),
        ("--seq-length 12", ["conversations are longer than 12 tokens", "--seq-length"]),
        ("--rl-algorithm grpo", ["rewards is missing"]),
    ],
)
def test_mistakes(out, tmp_path, model, flags, words):
    env = environment(tmp_path, conversations(6))
    refused(out, "--hf-model", model, "--langrl-env-config", env, SFT, "--rl-epochs 1 --lr 1e-3", flags, words=words)


def test_check_shows_what_is_trained_on(out, tmp_path, model):
    env = environment(tmp_path, [{"prompt": "1+1?", "completion": 2}])
    run = command(out, "check", env, "--hf-model", model, "--rl-algorithm sft")
    assert "trained  '2</s>'" in run.out and "| <s>u:1+1?</s><s>a:2</s>" in run.out
    assert_refused(
        command(out, "check", environment(tmp_path, [{"text": "a"}]), "--rl-algorithm sft", check=False), "messages"
    )


def test_a_conversation_shows_its_picture(out, tmp_path):
    vlm = tiny_vlm.make_model(tmp_path / "vlm")
    pictures = [tiny_vlm.picture(seed) for seed in range(2)]
    for seed, picture in enumerate(pictures):
        picture.save(tmp_path / f"{seed}.png")
    env = environment(tmp_path, [{"prompt": "What?", "completion": f"{n}1", "images": [f"{n}.png"]} for n in range(2)])
    run = train(out, "--hf-model", vlm, "--langrl-env-config", env, SFT, "--global-batch-size 2 --train-iters 1 --lr 1")
    processor, losses = tiny_vlm.processor(vlm), []
    for line in run.rollouts(1):
        inputs = tiny_vlm.inputs(processor, [None, "What?"], [pictures[line["row"]]])
        assert line["prompt_tokens"] == inputs["input_ids"][0].tolist()
        assert f"{line['row']}1" in processor.decode(line["response_tokens"])
        logits = tiny_vlm.logits(tiny_vlm.load(vlm), line | {"inputs": inputs})
        losses.append(
            torch.nn.functional.cross_entropy(logits, torch.tensor(line["response_tokens"]), reduction="none")
        )
    assert run.steps[0]["sft/loss"] == pytest.approx(torch.cat(losses).mean().item(), rel=1e-5)


def test_epochs_count_the_rows_that_another_batch_size_drew(out, tmp_path, model):
    env = environment(tmp_path, conversations(8))
    flags = (
        "--hf-model",
        model,
        "--langrl-env-config",
        env,
        SFT,
        "--rl-epochs 2 --lr 1e-3 --override-opt-param-scheduler",
    )
    train(out, *flags, "--global-batch-size 2 --exit-interval 4")
    run = train(out, *flags, "--global-batch-size 4")
    assert run.steps[-1]["iteration"] == 6
    assert sorted(line["row"] for step in (5, 6) for line in run.rollouts(step)) == list(range(8))
