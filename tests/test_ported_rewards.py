"""Reward functions as they are written for TRL and verl, and which of several decides what is correct."""

import json

import pytest

from megatron_rl.algorithms import GRPO, TokenLoss
from megatron_rl.rewards.rubric import Rubric
from megatron_rl.rollout import Prompt, Rollout
from megatron_rl.rollouts.replay import RolloutReader
from tests.characters import epoch, open_agent
from tests.launcher import train, write_lines

TRL = """
import re

def correctness_reward_func(prompts, completions, answer, **kwargs):
    found = [c[0]["content"].split("<answer>")[-1].split("</answer>")[0].strip() for c in completions]
    return [2.0 if each == gold else 0.0 for each, gold in zip(found, answer)]

def hidden_correctness(completions, **kwargs):
    return correctness_reward_func(None, completions, kwargs["answer"])

def format_reward_func(completions, **kwargs):
    return [0.5 if re.search("<answer>.*</answer>", c[0]["content"]) else 0.0 for c in completions]

def partial_credit(completions, answer, **kwargs):
    return [score / 2 or 0.1 for score in correctness_reward_func(None, completions, answer)]

def abstains(completions, answer, **kwargs):
    return [None] * len(completions)

def scheduled(completions, **kwargs):
    state = kwargs.get("trainer_state")
    kwargs["log_metric"]("epoch", state.epoch)
    kwargs["log_extra"]("shout", [str(c).upper() for c in completions])
    return [state.global_step / state.max_steps if state else 0] * len(completions)
"""
VERL = """
def compute_score(data_source, solution_str, ground_truth, extra_info=None, bonus=0.2):
    answer = solution_str.removeprefix("<answer>").removesuffix("</answer>")
    return {"score": bonus + (answer == ground_truth), "acc": answer == ground_truth, "pred": answer, **extra_info}

async def plain(solution_str, ground_truth, **kwargs):
    return 1.0 if ground_truth in solution_str else 0.1

def batch(data_sources, solution_strs, ground_truths, extra_infos):
    return [float(truth in text) for text, truth in zip(solution_strs, ground_truths)]
"""
RESPONSES = "<answer>5</answer>", "<answer>72</answer>"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "trl_script.py").write_text(TRL)
    (tmp_path / "verl_score.py").write_text(VERL)
    write_lines(tmp_path / "rows.jsonl", [{"prompt": [{"role": "user", "content": "8 * 9?"}], "answer": "72"}])
    return tmp_path


def score(scorer, rubric, prompt, texts=RESPONSES):
    return scorer.submit(rubric, prompt, [Rollout([], [], finish_reason="stop", response=t) for t in texts]).result()


@pytest.mark.parametrize(
    ("rewards", "correct", "warns"),
    [
        (["format_reward_func", "correctness_reward_func"], [False, True], False),
        (["format_reward_func", "hidden_correctness"], [False, True], True),
        (["format_reward_func", ("hidden_correctness", {"verifier": True})], [False, True], False),
        (["format_reward_func", "partial_credit", "correctness_reward_func"], [False, True], True),
        ([("partial_credit", {"correct_above": 0.5})], [False, True], False),
        (["format_reward_func", "abstains"], [None, None], False),
        (["format_reward_func", ("abstains", {"verifier": True})], [None, None], False),
    ],
)
def test_a_well_formed_wrong_answer_is_never_correct(scorer, folder, rewards, correct, warns):
    pairs, said = [(each, {}) if isinstance(each, str) else each for each in rewards], []
    entries = [{"function": f"trl_script.py:{name}", **keys} for name, keys in pairs]
    agent = open_agent(folder, dataset="rows.jsonl", rewards=entries, warnings=said)
    rollouts = score(scorer, agent.rubric, *epoch(agent))
    assert [rollout.correct for rollout in rollouts] == correct and rollouts[0].reward > 0
    assert ["verifier: true" in line for line in said] == [True] * warns


def test_a_replay_does_not_invent_a_verdict(tmp_path):
    line = {"group": 0, "prompt_tokens": [1], "response_tokens": [2], "reward": 0.5}
    path = write_lines(tmp_path / "iter_1.jsonl", [line | {"correct": None}, line])
    assert [rollout.correct for _, rollout in RolloutReader(9, 9).rollouts(path)] == [None, True]


def test_verls_functions_run_as_they_are(scorer, folder):
    columns = {"reward_model": {"ground_truth": "72"}, "extra_info": {"index": 3}}
    prompt = Prompt("e", 0, [{"role": "user", "content": "8 * 9?"}], [], columns, "72", "openai/gsm8k")

    def outcome(entry):
        rubric = Rubric.of([entry], folder)
        next(iter(rubric.rewards.values())).check_columns(columns)
        return [(each.reward, each.correct, each.logged) for each in score(scorer, rubric, prompt)]

    assert outcome({"function": "verl_score.py:compute_score", "bonus": 0.75}) == [
        (0.75, False, {"acc": False, "pred": "5", "index": 3}),
        (1.75, True, {"acc": True, "pred": "72", "index": 3}),
    ]
    assert outcome("verl_score.py:plain") == [(0.1, False, {}), (1, True, {})]
    assert outcome("verl_score.py:batch") == [(0, False, {}), (1, True, {})]


def test_verls_own_file_and_a_list_of_files(scorer, folder, data):
    files = [data / "verl_math500.parquet"] * 2
    agent = open_agent(folder, max_length=4000, dataset=files, rewards=["verl_score.py:compute_score"])
    prompt = agent.training.prompt(501)
    right, wrong = score(scorer, agent.rubric, prompt, [prompt.columns["reward_model"]["ground_truth"], "no"])
    assert (len(agent.epoch_rows), right.correct, wrong.correct) == (1000, True, False)


def test_trls_state_and_logs_reach_a_runs_rewards_and_files(folder, out, model):
    write_lines(folder / "rows.jsonl", [{"prompt": f"say {n}"} for n in range(8)])
    arguments = {"dataset": "rows.jsonl", "rewards": ["trl_script.py:scheduled"]}
    (folder / "env.yaml").write_text(json.dumps([{"agent_type": "DatasetAgent", "agent_args": arguments}]))
    flags = "--train-iters 4 --lr 1e-3 --grpo-iterations 1 --grpo-prompts-per-step 2 --rl-max-new-tokens 4"
    run = train(out, "--hf-model", model, "--langrl-env-config", folder / "env.yaml", flags)
    assert [step["rl/reward_mean"] for step in run.steps] == [0, 0.25, 0.5, 0.75]
    assert [step["env/rows/logged/epoch"] for step in run.steps] == [0, 0.25, 0.5, 0.75]
    assert all(line["logged"]["shout"] == line["response"].upper() for line in run.rollouts(4))


def test_a_new_loss_is_computed_unless_it_says_otherwise():
    class Imitating:
        def loss(self, tokens):
            return TokenLoss(-tokens.logprobs, {})

    class Own(GRPO):
        loss = Imitating.loss

    class Mixed(Imitating, GRPO):
        pass

    class Saying(Own):
        def has_gradient(self, rollout):
            return False

    class OnlyAdvantages(GRPO):
        def advantages(self, group):
            return []

    kinds, no_advantage = (Own, Mixed, Saying, OnlyAdvantages, GRPO), Rollout([1], [2], 1.0)
    assert [kind(kl_beta=0).has_gradient(no_advantage) for kind in kinds] == [True, True, False, False, False]
