"""Gated delta layers, windows, sinks, YaRN and latent attention, through the whole command, against transformers."""

import functools

import pytest

from tests import oracle, tiny
from tests.families import FAMILIES, folder_of
from tests.launcher import command, train
from tests.test_families import assert_bit_equal, import_and_compare_logits
from tests.test_forks import STEP, forked_rollouts, true_step
from tests.test_hybrid import assert_sampler_agrees
from tests.test_layouts import CP2, EP2, INVERTIBLE_ADAM, OVERLAP, RECOMPUTE, SP, TP2, VIRTUAL

STEEP = 4096  # or small gradients would drown in the rounding of the weights that give them back
SMALL_VOCABULARY = "--make-vocab-size-divisible-by 8"
LIVE = (
    "--grpo-prompts-per-step 2 --grpo-group-size 4 --grpo-iterations 1 --rl-max-new-tokens 12 --seq-length 128 "
    f"--train-iters 2 --grpo-kl-beta 0 --eval-iters 0 --rl-reward-workers 1 {INVERTIBLE_ADAM}"
)


@pytest.fixture(scope="module")
def forked(tmp_path_factory):
    return tiny.record(tmp_path_factory.mktemp("forked"), forked_rollouts())


@functools.cache
def truth(family):
    return true_step(folder_of(family), folder_of(family, seed=1), forked_rollouts(), is_gspo=False)


def assert_true_gradients(out, family, forked, *flags, train=train, **options):
    """Of three groups of forked rollouts under one system prompt, whose calls are all longer than the window."""
    models = "--hf-model", folder_of(family), "--rl-reference-model", folder_of(family, seed=1)
    run = train(out, *models, "--rl-replay-rollouts", forked, STEP, f"--lr {STEEP} --seq-length 512", *flags, **options)
    before, after = (dict(oracle.load(each).named_parameters()) for each in (models[1], out / "hf" / "iter_0000001"))
    updates = {name: (before[name].detach().double() - after[name].detach()) / STEEP for name in before}
    loss, _, expected = truth(family)
    worst = oracle.assert_same_tensors({name: 5 * each / (1 - each.abs()) for name, each in updates.items()}, expected)
    print(f"worst relative error {worst:.1e}")
    assert run.steps[0]["lm loss"] == pytest.approx(loss, rel=1e-4)
    return run


@pytest.mark.parametrize("family", FAMILIES)
def test_import_then_export(out, tmp_path, recorded, family):
    import_and_compare_logits(out, folder_of(family), recorded)
    assert_bit_equal(out / "hf" / "iter_0000001", folder_of(family))
    command(tmp_path / "converted", "export", out, tmp_path / "converted")
    assert_bit_equal(tmp_path / "converted", folder_of(family))


@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_on_one_rank(out, forked, family):
    (line,) = assert_true_gradients(out, family, forked).steps
    assert line["rl/computed_tokens"] < line["rl/raw_tokens"] / 3


def layouts_of(family):
    """Two runs that between them have each kind of parallelism, with and without sequence parallelism."""
    experts = EP2 if any("expert" in key for key in FAMILIES[family][1]) else ""
    return [
        pytest.param(
            family, f"{TP2} {CP2} {SMALL_VOCABULARY} --recompute-granularity selective", id=f"{family}: TP CP"
        ),
        pytest.param(family, f"{VIRTUAL} {experts or SP} {OVERLAP} {RECOMPUTE} --seq-length 64", id=f"{family}: PP"),
    ]


@pytest.mark.parametrize(("family", "layout"), [each for family in FAMILIES for each in layouts_of(family)])
def test_gradients_under_layouts(out, forked, family, layout):
    assert_true_gradients(out, family, forked, layout, ranks=4)


@pytest.fixture(scope="module")
def long_env(tmp_path_factory):
    """Its prompts fill several KV blocks, and more than one of latents."""
    env = tiny.make_coin_environment(tmp_path_factory.mktemp("long"))
    rows = [{"prompt": f"{a} is {a * a}?" + " hi" * (19 + a % 6), "answer": 0} for a in range(8)]
    tiny.write_lines(env.with_name("train.jsonl"), rows)
    return env


@pytest.mark.parametrize("family", FAMILIES)
def test_the_engine_agrees_before_and_after_an_update(out, long_env, family):
    assert_sampler_agrees(
        train(out, "--hf-model", folder_of(family), "--langrl-env-config", long_env, LIVE), folder_of(family)
    )
