"""Generating with gated delta layers: what is computed once, and that the states branch rightly."""

import functools
import json
import shutil

import pytest

from tests import test_architectures, test_lag
from tests.families import folder_of
from tests.launcher import train, untimed
from tests.test_architectures import LIVE
from tests.test_episodes import assert_logprobs_are_transformers
from tests.test_families import assert_bit_equal
from tests.test_generation import count_engine_work
from tests.test_hybrid import assert_sampler_agrees
from tests.test_layouts import CP2, PP2

long_env = test_architectures.long_env
FAMILY = "qwen3_5"
ASYNC = "--inference-dynamic-batching-async-sched-mode async"
AGENT = """
from megatron_rl.envs import DatasetAgent


class Long(DatasetAgent):
    async def episode(self, episode):
        for turn in range(10):
            said = await episode.generate(max_new_tokens=3)
            episode.append(f"{said.text} " + "9" * 20)
        return len(said.text)
"""


def computed(path):
    return sum(int(line.split()[0]) for line in path.read_text().splitlines())


def samples(run):
    return [[rollout["response_tokens"] for rollout in run.rollouts(step)] for step in (1, 2)]


@pytest.fixture(scope="module")
def live(long_env):
    flags = "--hf-model", folder_of(FAMILY), "--langrl-env-config", long_env, LIVE, "--grpo-prompts-per-step 4"
    return lambda folder, *more, **options: train(folder, *flags, *more, **options)


@pytest.fixture(scope="module")
def baseline(tmp_path_factory, live):
    folder = tmp_path_factory.mktemp("baseline")
    return live(folder / "run", before=functools.partial(count_engine_work, folder / "work"))


def test_a_groups_prompt_is_computed_once(baseline):
    """Each later response reads one token of it, for its first logits. A response of one token takes the prompt's
    cache with it."""
    expected = 0
    for group in (baseline.rollouts(step)[first : first + 4] for step in (1, 2) for first in range(0, 16, 4)):
        lengths = [len(rollout["response_tokens"]) for rollout in group]
        readers = 1 + next((place for place, length in enumerate(lengths) if length > 1), 3)
        expected += readers * (len(group[0]["prompt_tokens"]) - 1) + sum(lengths)
    assert computed(baseline.folder.parent / "work") <= expected


@pytest.mark.parametrize(
    ("ranks", "engine"),
    [
        (1, f"{ASYNC} --inference-max-requests 6"),
        (1, f"{ASYNC} --enable-chunked-prefill --inference-dynamic-batching-max-tokens 40"),
        (1, "--inference-max-requests 8 --inference-dynamic-batching-buffer-size-gb 0.00017"),
        (2, f"{PP2} --no-inference-dynamic-batching-prefix-caching"),  # its first stage has no attention
        (2, f"{PP2} --decoder-last-pipeline-num-layers 1"),  # and here its last has nothing else
        (2, f"{CP2} --rl-inference-tensor-model-parallel-size 2"),
    ],
)
def test_samples_depend_on_neither_the_engine_nor_the_layout(out, live, baseline, ranks, engine):
    run = live(out, engine, ranks=ranks)
    assert samples(run) == samples(baseline)
    assert_sampler_agrees(run, folder_of(FAMILY))
    assert (run.steps[0]["inference/evictions"] > 0) == ("size-gb" in engine)


def test_a_turn_does_not_read_its_history_again(out, tmp_path, env):
    """A turn reads what is new, and what lies after the last whole block of the prompt before."""
    (tmp_path / "agent.py").write_text(AGENT)
    args = {"dataset": str(env.parent / "train.jsonl")}
    (tmp_path / "env.yaml").write_text(json.dumps([{"agent_type": "agent.py:Long", "agent_args": args}]))
    flags = "--hf-model", folder_of(FAMILY), "--langrl-env-config", tmp_path / "env.yaml", LIVE
    more = "--train-iters 1 --seq-length 320 --inference-max-seq-length 320 --rl-max-new-tokens 300"
    run = train(out, *flags, more, before=functools.partial(count_engine_work, tmp_path / "work"))
    rollouts = run.rollouts(1)
    assert_logprobs_are_transformers(rollouts, folder_of(FAMILY))
    lengths = [len(rollout["prompt_tokens"] + rollout["response_tokens"]) for rollout in rollouts]
    assert min(lengths) > 200 and computed(tmp_path / "work") <= sum(lengths) + len(rollouts) * 9 * (15 + 3)


def test_a_run_continues_like_one_that_was_left_alone(out, tmp_path, live):
    whole = live(tmp_path / "whole", "--save-interval 1")
    live(out, "--save-interval 1 --exit-interval 1")
    assert untimed(live(out, "--save-interval 1")) == untimed(whole)
    assert_bit_equal(out / "hf" / "iter_0000002", whole.folder / "hf" / "iter_0000002")


def test_a_response_that_spans_an_update_goes_on_from_the_new_weights_states(out, tmp_path, long_env):
    model = shutil.copytree(folder_of(FAMILY), tmp_path / "model")
    (model / "generation_config.json").write_text('{"eos_token_id": [2, 3, 50, 51, 52, 53, 54, 55]}')
    lag = test_lag.LIVE, test_lag.PARTIAL, test_lag.RECOMPUTE, "--rl-generation-lag 1 --train-iters 4"
    run = train(out, "--hf-model", model, "--langrl-env-config", long_env, LIVE, *lag)
    test_lag.assert_sampled_by_the_named_weights(run, model, True)
