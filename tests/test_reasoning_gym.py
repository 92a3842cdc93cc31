"""`ReasoningGymAgent`, against the real package."""

import inspect
import json
import re

import pytest

from megatron_rl.envs.agent import Context
from megatron_rl.envs.config import load_environments
from megatron_rl.errors import UserError
from megatron_rl.rewards import reasoning_gym as gym
from tests.launcher import command, train, write_lines

DATASETS = pytest.importorskip("reasoning_gym.factory", reason="reasoning-gym is not installed").DATASETS
SMALL = {"chain_sum": {"min_terms": 2, "max_terms": 2, "min_digits": 1, "max_digits": 1}}


@pytest.fixture
def env_file(tmp_path):
    return lambda **keys: write_lines(
        tmp_path / "env.yaml", [[{"agent_type": "ReasoningGymAgent", "agent_args": keys}]]
    )


@pytest.fixture
def load(env_file):
    return lambda **keys: load_environments(env_file(**keys), Context(None, 2560, print))[0].agent


def scored(name, item, text, reason="stop"):
    return gym.score([text], [reason], [name], [item["answer"]], [item["metadata"]], {name: {}})[0]


def test_every_task_is_listed_and_no_allowed_scorer_evaluates_an_answer():
    assert sorted(DATASETS) == sorted([*gym.TASKS, *gym.REFUSED])
    evaluates = re.compile(r"\b(eval|exec|parse_expr|sympify)\(answer")
    found = {name for name, (kind, _) in DATASETS.items() if evaluates.search(inspect.getsource(kind.score_answer))}
    assert found == {name for name, reason in gym.REFUSED.items() if "eval" in reason} and len(found) == 9


@pytest.mark.parametrize("name", ["acre", "arc_agi", "bf", "gsm_symbolic", "pool_matrix", "word_ladder"])
def test_awkward_tasks_give_items_that_score_also_from_json(name, capsys):
    task = gym._task(name, "{}")
    item = json.loads(json.dumps(task.item(gym.SEEDS - 1)))
    assert item["question"] == task.item(gym.SEEDS - 1)["question"] != task.item(0)["question"]
    assert scored(name, item, f"<answer>{item['answer']}</answer>") == {"score": 1, "acc": 1, name: 1}
    assert capsys.readouterr().out == ""


def test_only_a_full_score_is_correct():
    item = {"answer": "12", "metadata": {}}
    assert scored("gcd", item, "<answer>12 8</answer>") == {"score": 0.5, "acc": 0, "gcd": 0}
    assert scored("gcd", item, "12")["score"] == scored("gcd", item, "<answer>12</answer>", "length")["score"] == 0


@pytest.mark.parametrize(
    ("name", "answer"), [("prime_factorization", "words"), ("complex_arithmetic", "nan"), ("coin_flip", "1e999999999")]
)
def test_an_answer_that_breaks_fools_or_hangs_a_scorer_is_wrong(name, answer, monkeypatch):
    monkeypatch.setattr(gym, "_SECONDS_FOR_AN_ANSWER", 0.1)
    assert scored(name, gym.Task(name, {}).item(0), f"<answer>{answer}</answer>")["score"] == 0


def test_prompts_are_seeded_and_never_held_out_ones(load):
    """The small task has only 200 questions."""
    agent, again = (load(tasks=SMALL | {"gcd": None}, hold_out=100) for _ in range(2))
    held_out = {prompt.content for prompt in agent.eval_prompts(1000)}
    prompts = [agent.train_prompt(position, 1) for position in (*range(300), 10**12)]
    assert len(held_out) == 100 and held_out.isdisjoint(prompt.content for prompt in prompts)
    assert [prompt.source for prompt in prompts[:4]] == ["chain_sum", "gcd"] * 2
    assert prompts[7] == again.train_prompt(7, 1) != again.train_prompt(7, 2 << 32)
    assert agent.fingerprint() == again.fingerprint() != load(tasks=["chain_sum", "gcd"]).fingerprint()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "tasks is missing"),
        ({"tasks": "chainsum"}, "did you mean chain_sum"),
        ({"tasks": ["gcd", "n_queens"]}, "n_queens is refused, as its scorer passes the model's answer to eval"),
        ({"tasks": {"chain_sum": {"max_term": 3}}}, "did you mean max_terms"),
        ({"tasks": {"chain_sum": {"max_terms": "many"}}}, "max_terms must be a whole number"),
        ({"tasks": {"chain_sum": {"min_terms": 0}}}, "refuses its options .min_terms must be positive"),
        ({"tasks": {"chain_sum": 3}}, "options must be a mapping"),
        ({"tasks": {"chain_sum": {"seed": 3}}}, "remove seed"),
        ({"tasks": SMALL, "hold_out": 300}, "lower hold_out"),
    ],
)
def test_mistakes(load, keys, message):
    with pytest.raises(UserError, match=message):
        load(**keys)


def test_another_version_is_refused(load, monkeypatch):
    monkeypatch.setattr(gym, "VERSION", "0.1.24")
    with pytest.raises(UserError, match="whose scorers may run the model's text"):
        load(tasks="gcd")


def test_check_and_training(out, env_file, model):
    env = env_file(tasks=SMALL | {"gcd": None}, hold_out=2, instruction="")
    assert "task accepts 8 of 8 gold answers, and 0 wrong ones" in command(out, "check", env, "--rows 8").out
    flags = "--train-iters 1 --grpo-prompts-per-step 2 --grpo-group-size 2 --rl-max-new-tokens 2 --seq-length 256"
    run = train(out, "--hf-model", model, "--langrl-env-config", env, flags, "--lr 1e-3 --rl-reward-workers 1")
    assert [line["reward"] for line in run.rollouts(1)] == [0] * 4
    assert run.steps[0]["env/reasoning_gym/logged/gcd"] == run.steps[0]["eval/reasoning_gym/pass@1"] == 0
