"""A family that the package does not ship, as one file outside it: Phi-3, with fused projections and partial RoPE."""

import shutil
from pathlib import Path

import pytest
import torch

from megatron_rl.errors import UserError
from megatron_rl.models.huggingface import open_model
from tests import oracle, test_lora, tiny
from tests.launcher import command, train
from tests.test_families import assert_bit_equal, import_and_compare_logits, stored
from tests.test_layouts import TP2
from tests.test_mistakes import assert_refused

FILE = Path(__file__).parents[1] / "examples" / "own_family" / "phi3.py"
FAMILY = ("--rl-model-family", Path(f"{FILE}:Phi3"))
PHI3 = {"partial_rotary_factor": 0.5, "pad_token_id": 0, "tie_word_embeddings": False}
LR = 10


@pytest.fixture(scope="module")
def phi3(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("phi3"), "phi3", **PHI3)


def test_gradients_match_autograd_with_a_reference_of_the_same_family(out, tmp_path, phi3, recorded):
    reference = tiny.make_model(tmp_path / "reference", "phi3", seed=1, num_hidden_layers=2, **PHI3)
    step = f"--train-iters 1 --optimizer sgd --sgd-momentum 0 --lr {LR} --weight-decay 0 --clip-grad 0"
    models = "--hf-model", phi3, "--rl-reference-model", reference, *FAMILY
    step += " --lr-decay-style constant --grpo-iterations 1 --grpo-kl-beta 0.3"
    train(out, *models, "--rl-replay-rollouts", recorded, step, TP2, ranks=2)

    rollouts = tiny.awkward_rollouts()
    batch = list(zip(rollouts, oracle.advantages(rollouts), strict=True))
    ((_, expected, _),) = oracle.descend(phi3, reference, [batch], LR, beta=0.3)
    before, after = stored(phi3), stored(out / "hf" / "iter_0000001")
    assert any("qkv_proj" in name for name in expected) and any("gate_up_proj" in name for name in expected)
    oracle.assert_same_tensors({name: (before[name] - after[name]) / LR for name in before}, expected)


def test_generation_agrees_and_the_run_continues_elsewhere_and_exports(tmp_path, phi3, env, recorded):
    out = tmp_path / "run"
    flags = "--hf-model", phi3, "--langrl-env-config", env, "--train-iters 2 --lr 1e-2 --grpo-iterations 1"
    flags += ("--grpo-prompts-per-step 4 --rl-max-new-tokens 8 --rl-reward-workers 1 --rl-output-dir", out)
    train(out, *flags, *FAMILY, "--exit-interval 1")
    elsewhere = tmp_path / "elsewhere"  # a command's working folder is the one that holds its output
    elsewhere.mkdir()
    shutil.copy(FILE, elsewhere / "mine.py")
    continued = command(elsewhere / "log", "train", *flags, "--rl-model-family mine.py:Phi3")
    assert "mine.py" not in continued.out + continued.err  # as it would be among changed settings
    continued.folder = out
    assert [step["iteration"] for step in continued.steps] == [1, 2]
    assert all(step["rl/logprob_mismatch_max"] < 1e-4 for step in continued.steps)

    exported = elsewhere / "exported"
    (elsewhere / "mine.py").write_text("open('imported', 'w')")
    assert_refused(command(exported, "export", out, exported, check=False), "mine.py:Phi3", "--rl-model-family")
    assert not (elsewhere / "imported").exists()
    command(exported, "export", out, exported, *FAMILY)
    assert_bit_equal(exported, out / "hf" / "iter_0000002")
    assert not torch.equal(stored(exported)["model.norm.weight"], stored(phi3)["model.norm.weight"])
    import_and_compare_logits(tmp_path / "again", exported, recorded, *FAMILY)


def test_adapters_on_fused_modules_match_peft(out, phi3, recorded):
    run = train(out, "--hf-model", phi3, *FAMILY, "--rl-replay-rollouts", recorded, test_lora.STEPS, TP2, ranks=2)
    test_lora.assert_gradient_is_pefts(run, phi3)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("class Phi3(Llama):", "class Phi3(Llama)", "--rl-model-family: .*SyntaxError"),
        ("Phi3(Llama)", "Phi3", "is no family; subclass"),
        ('("phi3",)', '("phi3")', "lists no model_types"),
        ('("phi3",)', '("phi4",)', "unsupported architecture 'phi3'.*phi4.*--rl-model-family"),
        ("intermediate_size", "inner_size", r"--rl-model-family .*mine.py:Phi3 raised AttributeError: .*inner_size"),
    ],
)
def test_a_broken_file_is_refused(tmp_path, phi3, old, new, words):
    (tmp_path / "mine.py").write_text(FILE.read_text().replace(old, new))
    with pytest.raises(UserError, match=words):
        open_model(str(phi3), f"{tmp_path}/mine.py:Phi3")


def test_a_misspelled_flag_is_refused_and_an_unused_family_is_pointed_out(out, tmp_path, phi3, model, recorded):
    (tmp_path / "mine.py").write_text(FILE.read_text().replace("rotary_percent", "rotary_precent"))
    flags = "--rl-model-family mine.py:Phi3 --train-iters 1 --lr 0 --rl-dry-run 1 --rl-replay-rollouts", recorded
    assert_refused(train(out, "--hf-model", phi3, *flags, check=False), "did you mean rotary_percent?")
    assert "no model has the model_type phi3" in train(out, "--hf-model", model, *flags).err
