"""Environment files, datasets and rewards."""

import json
import math

import numpy as np
import pytest

from megatron_rl.envs.config import load_environments
from megatron_rl.envs.mix import Mix, largest_remainder
from megatron_rl.errors import UserError
from megatron_rl.rewards.scoring import Reward, score_group
from megatron_rl.rollout import Prompt, Rollout
from tests.launcher import write_lines

ROWS = [{"prompt": f"quéstion {index}", "answer": index} for index in range(6)]
ARGS = "dataset: rows.jsonl, rewards: [reward.py:one]"


class Characters:
    has_chat_template = True

    def encode(self, prompt):
        return list(map(ord, prompt if isinstance(prompt, str) else "".join(f"<{m['content']}>" for m in prompt)))

    def decode(self, tokens):
        return "".join(map(chr, tokens))


def entry(args=ARGS, rest=""):
    return f"- {{agent_type: DatasetAgent, agent_args: {{{args}}}{rest}}}\n"


@pytest.fixture
def load(tmp_path):
    write_lines(tmp_path / "rows.jsonl", ROWS)
    (tmp_path / "reward.py").write_text(
        "def one(completions, answer):\n    return [1] * len(completions)\ndef needy(completions, gold): ...\n"
    )
    (tmp_path / "broken.py").write_text("import no_such_module\n")

    def load(text=None):
        (tmp_path / "env.yaml").write_text(entry() if text is None else text)
        return load_environments(tmp_path / "env.yaml", Characters(), max_length=30)

    return load


def test_each_epoch_is_a_seeded_shuffle_of_every_row(load):
    mix = Mix(load(), prompts_per_collection=4, seed=1)
    order = [mix.train_prompt(collection, index).row for collection in range(3) for index in range(4)]
    assert sorted(order[:6]) == sorted(order[6:]) == list(range(6)) and order[:6] != order[6:]
    assert [Mix(load(), 4, seed=1).train_prompt(2, index).row for index in range(4)] == order[8:]
    assert [Mix(load(), 6, seed=2).train_prompt(0, index).row for index in range(6)] != order[:6]


def test_weights_and_evaluation_only_entries(load):
    text = entry(f"env_id: a, {ARGS}", ", weight: 3") + entry(f"env_id: b, {ARGS}")
    entries = load(text + entry(f"env_id: c, {ARGS}", ", evaluation_only: true"))
    mix = Mix(entries, 8, seed=1)
    assert "".join(mix.train_prompt(0, index).env_id for index in range(8)) == "aaaaaabb"
    assert [(prompt.env_id, prompt.row) for prompt in mix.eval_prompts(2)] == [("c", 0), ("c", 1)]
    assert largest_remainder([0.5, 0.3, 0.2], 7) == [4, 2, 1]
    with pytest.raises(UserError, match="b would get none"):
        Mix(entries, 1, seed=1)


def test_text_is_a_users_turn_unless_raw(load, tmp_path):
    chat = [{"role": "system", "content": "s"}, {"role": "user", "content": "u"}]
    write_lines(tmp_path / "rows.jsonl", [{"q": "hi", "answer": 1}, {"q": chat}])
    for raw, expected in (("false", "<hi>"), ("true", "hi")):
        (only,) = load(entry(f"{ARGS}, eval_dataset: rows.jsonl, prompt_column: q, raw_prompts: {raw}"))
        text, messages = only.agent.eval_prompts(9)
        assert Characters().decode(text.tokens) == expected and Characters().decode(messages.tokens) == "<s><u>"
        assert (text.columns, messages.columns) == ({"answer": 1}, {"answer": None})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(load, tmp_path, encoding):
    rows = [*ROWS, {"prompt": "a\u2028b", "answer": 0}]
    (tmp_path / "rows.jsonl").write_bytes(
        "\r\n\r\n".join(json.dumps(r, ensure_ascii=False) for r in rows).encode(encoding)
    )
    (only,) = load(entry(f"{ARGS}, eval_dataset: rows.jsonl"))
    assert [prompt.content for prompt in only.agent.eval_prompts(9)] == [row["prompt"] for row in rows]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must hold a list"),
        ("agent_type: DatasetAgent", "must hold a list"),
        ("- a: [\n- b", "line 2 is not valid YAML"),
        ("- !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("[" * 5000, "not valid YAML"),
        ("- 3", "entry 1: found a int"),
        ("- {agent_type: Nope, agent_args: {}}", "unknown agent_type 'Nope'"),
        (entry(rest=", wieght: 1"), "did you mean weight"),
        (entry(rest=", weight: 0"), "make it positive"),
        (entry(rest=", weight: heavy"), "weight must be a number"),
        (entry(f"{ARGS}, eval_datset: x"), "did you mean eval_dataset"),
        (entry(f"{ARGS}, dataset: other.jsonl"), "dataset is given twice"),
        (entry("rewards: [reward.py:one]"), "dataset is missing"),
        (entry("dataset: gone.jsonl, rewards: [reward.py:one]"), "cannot read .*gone.jsonl"),
        (entry("dataset: rows.jsonl, rewards: reward.py:one"), "must be a list"),
        (entry("dataset: rows.jsonl, rewards: [one]"), "file.py:function"),
        (entry("dataset: rows.jsonl, rewards: [gone.py:one]"), "no file .*gone.py"),
        (entry("dataset: rows.jsonl, rewards: [reward.py:onee]"), "did you mean one"),
        (entry("dataset: rows.jsonl, rewards: [broken.py:one]"), "no_such_module"),
        (entry("dataset: rows.jsonl, rewards: [reward.py:needy]"), "'gold'.*it may take .*answer"),
        (entry(f"{ARGS}, reward_weights: [1, 2]"), "2 reward_weights for 1"),
        (entry() * 2, "entry 2: env_id rows is used twice"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_bad_environment_file(load, text, message):
    with pytest.raises(UserError, match=message):
        load(text)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "a"', "line 3 is not valid JSON"),
        (b"[1]", "line 3 holds a list"),
        (b'{"question": "a"}', "line 3 has no 'prompt' .*question.*prompt_column"),
        (b'{"prompt": " "}', "line 3: 'prompt' is ' '"),
        (b'{"prompt": [{"text": "a"}]}', "line 3: .*role and content"),
        (b'{"prompt": "' + b"x" * 28 + b'"}', "line 3: .*30 tokens leave no room"),
        (b'{"prompt": "a", "completions": 1}', "'completions' clashes"),
        (b'{"prompt": "caf\xe9"}', "not UTF-8"),
    ],
)
def test_a_bad_row(load, tmp_path, line, message):
    (tmp_path / "rows.jsonl").write_bytes(b'{"prompt": "fine", "answer": 1}\n\n' + line)
    with pytest.raises(UserError, match=message):
        load()


def scored(*rewards, content="q"):
    rollouts = [
        Rollout([1], [5, 2], finish_reason="stop", response="x"),
        Rollout([1], [6], finish_reason="length", response="y"),
    ]
    score_group(rewards, Prompt("e", 0, content, [1], {"answer": 4}), rollouts)
    return rollouts


def test_rewards_get_trls_arguments():
    seen = []
    spy = Reward("spy", lambda **arguments: seen.append(arguments) or [0, 0])
    chat = [{"role": "user", "content": "q"}]
    scored(spy)
    scored(spy, content=chat)
    shared = {"answer": [4, 4], "completion_ids": [[5, 2], [6]], "finish_reasons": ["stop", "length"]}
    replies = [[{"role": "assistant", "content": text}] for text in "xy"]
    assert seen[0] == {"prompts": ["q", "q"], "completions": ["x", "y"], **shared}
    assert seen[1] == {"prompts": [chat, chat], "completions": replies, **shared}


def test_weighted_sum_over_the_scores_that_apply():
    async def later(completions):
        return [0.5, None]

    first, second = scored(Reward("a", lambda completions: np.array([2, math.nan]), 3), Reward("b", later, -2))
    assert (first.reward, first.correct, first.rewards) == (5, True, {"a": 2, "b": 0.5})
    assert (second.reward, second.correct, second.rewards) == (None, None, {"a": None, "b": None})


def test_a_reward_cannot_edit_the_tokens():
    first, _ = scored(Reward("greedy", lambda completion_ids: [ids.pop() for ids in completion_ids]))
    assert first.response_tokens == [5, 2]


@pytest.mark.parametrize("result", [1.0, None, [1], ["1", "0"], [math.inf, 0], [[1], [0]], {0: 1, 1: 0}])
def test_a_bad_score(result):
    with pytest.raises(UserError, match=r"reward odd returned .* list of 2"):
        scored(Reward("odd", lambda completions: result))
