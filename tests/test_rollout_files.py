"""Reading and writing rollout files."""

import dataclasses

import pytest

from megatron_rl.errors import UserError
from megatron_rl.rollout import Group, Rollout
from megatron_rl.rollout_json import encode_lines
from megatron_rl.rollouts.replay import RolloutReader
from megatron_rl.storage.files import FORMAT, write_atomically
from tests.launcher import write_lines

READER = RolloutReader(vocab_size=50, max_length=6)
MINIMAL = {"group": 0, "prompt_tokens": [1, 2], "response_tokens": [3, 4], "reward": 1}


def test_round_trip_keeps_any_text_on_one_line(tmp_path):
    text = 'a\nb\r\u2028\x85"}\x1b[2J\ud800 é'
    rollout = Rollout([1], [2, 3], 0.1, [0, 1], [-1e-9, -2.5], "stop", False, "e", 3, {"a": [1]}, {"r": None}, "x", 0.7)
    rollout = dataclasses.replace(rollout, policy_versions=[[0, 4]], prompt=text, response=text)
    write_atomically(tmp_path / "f", [encode_lines(Group(0, [rollout] * 2), FORMAT)])
    assert len((tmp_path / "f").read_text().splitlines()) == 2
    assert READER.groups(tmp_path / "f", lambda index: True) == [
        Group(0, [dataclasses.replace(rollout, advantage=0)] * 2)
    ]


def test_groups_may_be_named_and_interleaved(tmp_path):
    path = write_lines(tmp_path / "f", [{**MINIMAL, "group": name, "reward": n} for n, name in enumerate("baba")])
    groups = READER.groups(path, lambda index: True)
    assert [(g.index, [r.reward for r in g.rollouts]) for g in groups] == [(0, [0, 2]), (1, [1, 3])]
    assert READER.groups(path, lambda index: index == 1) == groups[1:]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"group": None}, "group is None"),
        ({"prompt_tokens": []}, "one or more token ids"),
        ({"response_tokens": [-1]}, "list of token ids"),
        ({"response_tokens": "34"}, "list of token ids"),
        ({"response_tokens": [50]}, "outside the vocabulary"),
        ({"response_tokens": [1] * 5}, "raise --seq-length"),
        ({"reward": "1"}, "finite number or null"),
        ({"reward": float("inf")}, "finite number or null"),
        ({"loss_mask": [1]}, "1 entries for 2"),
        ({"loss_mask": [1, 0.5]}, "0 and 1"),
        ({"logprobs": [-1, None]}, "finite numbers"),
        ({"finish_reason": "eos"}, "stop or length"),
    ],
)
def test_a_bad_line_is_named(tmp_path, change, message):
    with pytest.raises(UserError, match=f"line 2: .*{message}"):
        list(READER.rollouts(write_lines(tmp_path / "f", [MINIMAL, MINIMAL | change])))
