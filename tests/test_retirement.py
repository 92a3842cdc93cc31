"""`--rl-retire-at`, against the order of the data with the solved rows struck out, and against uninterrupted runs."""

import itertools
import json
import signal
from collections import Counter

import numpy as np
import pytest
import torch

from megatron_rl.envs import DatasetAgent
from megatron_rl.envs.mix import Entry, Mix, has_fixed_rows
from megatron_rl.errors import UserError
from megatron_rl.metrics.progress import NothingToTrainOn
from megatron_rl.rollout import Group, Rollout
from megatron_rl.rollouts.retirement import Retirement
from megatron_rl.storage.files import Damaged
from megatron_rl.storage.state import Backlog, Identity, Position, Retired, RunState
from tests import tiny
from tests.characters import open_agent
from tests.disturb import at, terminate
from tests.launcher import train, untimed, write_lines
from tests.test_lag import AS_THEY_FINISH, PARTIAL, rollout_batches, with_many_stops
from tests.test_layouts import TP2
from tests.test_methods import saved_tensors
from tests.test_mistakes import assert_refused

ROWS, SEED = 10, 1234
EASY = {0, 3, 6, 9}
LIVE = (
    "--grpo-prompts-per-step 4 --grpo-group-size 4 --grpo-iterations 1 --rl-max-new-tokens 4 --lr 1e-3 --eval-iters 0 "
    f"--grpo-kl-beta 0 --seed {SEED} --train-iters 7 --rl-retire-at 0.75"
)


def make_environment(folder, easy=EASY, question="What is"):
    """Every response to an easy row is right, and at most half of those to another."""
    write_lines(folder / "train.jsonl", [{"prompt": f"{question} {n}?", "easy": n in easy} for n in range(ROWS)])
    (folder / "reward.py").write_text(
        "def passes(completion_ids, easy):\n"
        "    return [float(easy[0] or (n < 2 and ids[0] % 2)) for n, ids in enumerate(completion_ids)]\n"
    )
    (folder / "env.yaml").write_text(
        "- {agent_type: DatasetAgent, agent_args: {env_id: toy, dataset: train.jsonl, rewards: [reward.py:passes]}}"
    )
    return folder / "env.yaml"


@pytest.fixture(scope="module")
def flags(tmp_path_factory, model):
    return "--hf-model", model, "--langrl-env-config", make_environment(tmp_path_factory.mktemp("env")), LIVE


def order(rows=ROWS, seed=SEED):
    for epoch in itertools.count():
        yield from np.random.default_rng([seed, epoch]).permutation(rows).tolist()


def expected_rows(batches, lag=0, easy=EASY):
    """A batch is drawn `lag` batches early, and lacks the easy rows of the batches that had been scored by then."""
    rows, drawn = order(), []
    for number in range(batches):
        retired = easy & {row for batch in drawn[: max(0, number - lag)] for row in batch}
        drawn.append(list(itertools.islice((row for row in rows if row not in retired), 4)))
    return drawn


def rows_of(run):
    return [list({r["group"]: r["row"] for r in own}.values()) for own in rollout_batches(run).values()]


def test_solved_rows_leave_and_a_run_killed_inside_a_rollout_batch_continues_bit_for_bit(tmp_path, flags):
    flags += ("--grpo-iterations 2 --train-iters 12 --rl-durable-rollout-bank",)
    whole = train(tmp_path / "whole", *flags)
    assert rows_of(whole) == expected_rows(6) and sum(line["grad_norm"] > 0 for line in whole.steps) > 8
    seen = [len(EASY & set(itertools.chain(*rows_of(whole)[: step // 2 + 1]))) for step in range(12)]
    assert [line["rl/retired_rows"] for line in whole.steps] == seen
    assert [line["env/toy/retired_rows"] for line in whole.steps] == seen

    train(tmp_path / "run", *flags, before=at("update", 5, terminate))
    assert (tmp_path / "run/checkpoints/iter_0000005/megatron_rl/collection_0.jsonl").exists()
    assert train(tmp_path / "run", *flags, check=False, before=at("update", 4)).statuses == [-signal.SIGKILL]
    run = train(tmp_path / "run", *flags)
    assert [line["bank/restored_groups"] for line in run.steps[6::2]] == [4, 4, 0]
    own, expected = (saved_tensors(each.folder / "checkpoints", 12) for each in (run, whole))
    assert all(torch.equal(own[name], expected[name]) for name in expected)
    assert untimed(run) == untimed(whole) and rollout_batches(run) == rollout_batches(whole)


def test_later_rounds_draw_no_retired_row_under_any_layout(out, flags):
    flags += ("--rl-filter-groups accuracy --rl-filter-rounds 3",)
    train(out, *flags, "--exit-interval 2", ranks=2)
    run, retired = train(out, *flags, TP2, "--exit-interval 5", ranks=2), set()
    rows = order()
    for batch in rows_of(run):
        assert batch[:4] == list(itertools.islice((row for row in rows if row not in retired), 4))
        for round in itertools.batched(batch, 4):
            assert not retired & set(round)
            retired |= EASY & set(round)
    assert max(map(len, rows_of(run))) > 4 and run.steps[-1]["rl/retired_rows"] == len(EASY)


def test_groups_that_started_early_keep_their_prompts_after_a_kill(out, flags):
    flags += (PARTIAL, "--rl-generation-lag 2 --save-interval 2")
    assert train(out, *flags, check=False, before=at("update", 4)).statuses == [-signal.SIGKILL]
    assert rows_of(train(out, *flags)) == expected_rows(7, lag=2) != expected_rows(7)


def test_groups_taken_as_they_finish_are_neither_lost_nor_repeated(out, tmp_path, flags):
    flags += ("--hf-model", with_many_stops(tmp_path / "model"), "--rl-max-new-tokens 30 --grpo-group-size 3")
    flags += (PARTIAL, "--rl-generation-lag 1", AS_THEY_FINISH, "--train-iters 8")
    train(out, *flags, before=at("update", 5, terminate))
    state = json.loads((out / "checkpoints/iter_0000005/megatron_rl/state.json").read_text())["position"]["backlog"]
    assert state["owed"] and state["retired"]["toy"]["next_place"] > 6 * 4
    counts = Counter(itertools.chain(*rows_of(train(out, *flags))))
    state = json.loads((out / "checkpoints/iter_0000008/megatron_rl/state.json").read_text())["position"]["backlog"]
    passed = Counter(itertools.islice(order(), state["retired"]["toy"]["next_place"]))
    assert all(counts[row] in (1, 2) if row in EASY else counts[row] == passed[row] for row in range(ROWS))


def test_with_every_row_retired_the_run_saves_and_says_how_to_go_on(out, tmp_path, flags):
    flags += ("--langrl-env-config", make_environment(tmp_path, easy=range(ROWS)), "--train-iters 5")
    stopped = train(out, *flags, "--grpo-prompts-per-step 6", check=False)
    assert_refused(stopped, "all 10 prompts are retired", "--rl-retire-at 0", "continues from step 2")
    run = train(out, *flags, "--rl-retire-at 0")
    passed = list(itertools.islice(order(), 100))
    used = [row for row in passed[ROWS:] if row not in passed[:6]][:2]
    start = passed.index(used[-1], ROWS) + 1
    assert list(itertools.chain(*rows_of(run))) == [*passed[:ROWS], *used, *passed[start : start + 12]]
    assert "rl/retired_rows" not in run.steps[-1]


def test_a_run_without_it_can_take_it_up_and_other_data_starts_afresh(out, tmp_path, flags):
    without = (*flags[:-1], LIVE.removesuffix("--rl-retire-at 0.75"))
    train(out, *without, "--exit-interval 1")
    position = json.loads((out / "checkpoints/iter_0000001/megatron_rl/state.json").read_text())["position"]
    assert position["backlog"] == position["next_backlog"] == {"owed": [], "taken": []}
    run = train(out, *flags, "--exit-interval 3")
    assert rows_of(run)[:2] == expected_rows(2) and run.steps[-1]["rl/retired_rows"] > 0
    other = "--langrl-env-config", make_environment(tmp_path, easy=(), question="And"), "--load", out / "checkpoints"
    branch = train(tmp_path / "branch", *flags, *other, "--exit-interval 6")
    assert rows_of(branch) == expected_rows(3, easy=set()) and branch.steps[-1]["rl/retired_rows"] == 0


def test_where_it_cannot_apply_only_a_typed_flag_is_warned_of(out, tmp_path, flags, model):
    (tmp_path / "own.py").write_text(
        "from megatron_rl.algorithms import GRPO\n"
        "from megatron_rl.envs import Agent\n"
        "class Retiring(GRPO):\n"
        "    flag_defaults = {'rl_retire_at': 0.9}\n"
        "class Endless(Agent):\n"
        "    def train_prompt(self, position, seed):\n"
        "        return self.prompt(f'What is {position}?', '1')\n"
    )
    (tmp_path / "env.yaml").write_text("- {agent_type: 'own.py:Endless', agent_args: {rewards: [math]}}")
    write_lines(tmp_path / "recorded/iter_0000001.jsonl", tiny.awkward_rollouts())
    dry = "--hf-model", model, "--rl-dry-run 1 --lr 1 --train-iters 1"
    endless = "--langrl-env-config", tmp_path / "env.yaml"
    replay = "--rl-replay-rollouts", tmp_path / "recorded"
    assert "--rl-retire-at has no effect on endless" in train(out, *dry, *endless, "--rl-retire-at 1").err
    assert "--rl-retire-at has no effect in a replay" in train(out, *dry, *replay, "--rl-retire-at 1").err
    assert "retire" not in train(out, *dry, *endless, f"--rl-algorithm {tmp_path}/own.py:Retiring").err
    assert_refused(train(out, *dry, *endless, "--rl-retire-at 90", check=False), "between 0 and 1")


def agent_of(folder, name, prompts, **keys):
    dataset = write_lines(folder / f"{name}.jsonl", [{"prompt": prompt, "answer": "1"} for prompt in prompts])
    return open_agent(folder, dataset=dataset, **keys)


def batches(mix, is_solved, warn=print, restarts=False):
    """The prompts of one rollout batch after another, as on a rank that plays them all."""
    backlog, retirement = Backlog(), None
    for number in itertools.count():
        if restarts or retirement is None:
            retirement = Retirement(mix, 1, number, Backlog.read(json.loads(json.dumps(backlog.stored()))), warn)
        retirement.begin_round(0)
        retirement.draw(number)
        prompts = [retirement.prompt(turn, 0) for turn in mix.prompt_ids(number)]
        backlog = retirement.after_round(number, 0, [(p.env_id, p.row) for p in prompts if is_solved(p)], backlog)
        yield prompts


def test_a_used_up_environment_leaves_its_share_to_the_others(tmp_path):
    sizes = {"few": 3, "some": 20, "more": 40}
    agents = [agent_of(tmp_path, name, map(str, range(size))) for name, size in sizes.items()]
    mix, warnings = Mix([Entry(*pair) for pair in zip(agents, (3, 1, 2), strict=True)], 6, SEED), []
    drawn = list(itertools.islice(batches(mix, lambda p: p.env_id == "few", warnings.append), 30))
    assert warnings == ["every prompt of few is retired; the other environments take over its share"]
    assert all(Counter(p.env_id for p in batch) == {"some": 2, "more": 4} for batch in drawn[1:])
    for name in ("some", "more"):
        rows = [p.row for batch in drawn for p in batch if p.env_id == name]
        assert rows == list(itertools.islice(order(sizes[name]), len(rows)))
    assert list(itertools.islice(batches(mix, lambda p: p.env_id == "few", restarts=True), 30)) == drawn


@pytest.mark.parametrize("restarts", [False, True])
def test_rows_found_too_long_bring_back_no_retired_row_and_do_not_keep_the_run_going(tmp_path, restarts):
    agent = agent_of(tmp_path, "toy", map(str, range(40)))
    build = agent.training.prompt
    agent.training.prompt = lambda row: build(row) if row % 4 else None  # as if the survey had not reached them
    retired, stand_ins = set(), 0
    with pytest.raises(NothingToTrainOn, match="all 30 prompts"):
        for prompts in itertools.islice(batches(Mix([Entry(agent, 1)], 2, SEED), bool, restarts=restarts), 40):
            assert not retired & {p.row for p in prompts}
            retired |= {p.row for p in prompts}
            stand_ins += sum(p.skipped > 0 for p in prompts)
    assert stand_ins > 5


def test_the_pass_rate_counts_every_response(tmp_path):
    retirement = Retirement(Mix([Entry(agent_of(tmp_path, "toy", "abcd"), 1)], 4, SEED), 0.9, 0, Backlog(), print)
    verdicts = [[True] * 9 + [False], [True] * 8 + [False] * 2, [True] + [None] * 9, [True] * 10]
    groups = [
        Group(row, [Rollout([1], [2], env_id="toy", row=row, correct=each) for each in own])
        for row, own in enumerate(verdicts)
    ]
    assert retirement.solved(groups) == [("toy", 0), ("toy", 3)]


def test_a_subclass_with_its_own_order_must_say_it_and_truly(tmp_path):
    class Shifted(DatasetAgent):
        def train_prompt(self, position, seed):
            return super().train_prompt(position + 1, seed)

    class Mistaken(Shifted):
        def epoch_order(self, epoch, seed):
            return super().epoch_order(epoch, seed)

    agent = agent_of(tmp_path, "toy", "abcd")
    assert has_fixed_rows(agent)
    agent.__class__ = Shifted
    assert not has_fixed_rows(agent)
    agent.__class__ = Mistaken
    with pytest.raises(UserError, match="make them agree"):
        next(batches(Mix([Entry(agent, 1)], 2, SEED), bool))


def test_a_million_rows_take_little_of_the_checkpoint_and_damage_to_them_is_named(tmp_path):
    rows = np.packbits(np.random.default_rng(0).random(10**6) < 0.5).tobytes()
    backlog = Backlog(retired={"toy": Retired(rows, 7, ((4, "toy", 6),))})
    RunState(1, True, Position(backlog=backlog), [], Identity({}, {}, {}, {}, None)).write(tmp_path)
    text = (tmp_path / "state.json").read_text()
    assert len(text) < 170_000 and RunState.read(tmp_path).position.backlog.retired == backlog.retired
    (tmp_path / "state.json").write_text(text[:5000] + text[5004:])
    with pytest.raises(Damaged, match=r"state\.json"):
        RunState.read(tmp_path)
