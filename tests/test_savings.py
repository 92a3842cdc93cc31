"""Whichever saving `make bench` switches off, the samples and the gradient stay the same."""

import pytest

from benchmarks.speed.savings import BIN_TOKENS, SAVINGS
from tests import oracle
from tests.launcher import train

FLAGS = f"""
    --grpo-prompts-per-step 6 --grpo-group-size 3 --grpo-iterations 1 --grpo-kl-beta 0 --rl-max-new-tokens 8
    --seq-length {BIN_TOKENS} --max-position-embeddings {BIN_TOKENS} --train-iters 1 --eval-iters 0 --lr 1e-3
    --save-wgrads-interval 1"""


@pytest.fixture(scope="module")
def usual(tmp_path_factory, model, coin_env):
    run = train(tmp_path_factory.mktemp("usual") / "run", "--hf-model", model, "--langrl-env-config", coin_env, FLAGS)
    assert 0 < run.steps[0]["rl/constant_group_share"] < 1
    return run


@pytest.mark.parametrize("saving", SAVINGS.values(), ids=SAVINGS)
def test_the_gradient_is_the_same_without(out, model, coin_env, usual, saving):
    run = train(out, "--hf-model", model, "--langrl-env-config", coin_env, FLAGS, saving.flags, before=saving.patch)
    assert [r["response_tokens"] for r in run.rollouts(1)] == [r["response_tokens"] for r in usual.rollouts(1)]
    config = oracle.load(model).config
    oracle.assert_same_tensors(*(oracle.saved_by_megatron(each, "wgrads", 1, config) for each in (run, usual)))
