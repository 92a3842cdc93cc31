"""An algorithm in one file outside the package, with its own flag, a trained model and a frozen one."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests import oracle, specification, tiny
from tests.launcher import train
from tests.test_damage import TENSORS, cut
from tests.test_gradients import DESCENT
from tests.test_layouts import PP2, assert_same_record, exported
from tests.test_methods import assert_policy_step, descend, responses_of, saved_tensors
from tests.test_mistakes import refused

FILE = Path(__file__).parent.parent / "examples" / "own_algorithm" / "learned_baseline.py"
NAME = f"{FILE}:LearnedBaseline"
VALUES = Path("checkpoints", "auxiliary", "value_model")
HEADER = "from dataclasses import dataclass\nfrom megatron_rl.algorithms import *\n"
DATACLASS = "@dataclass(frozen=True, kw_only=True)\n"


@pytest.fixture(scope="module")
def common(model, recorded):
    return "--hf-model", model, "--rl-replay-rollouts", recorded, "--train-iters 3 --seq-length 48"


def test_both_trained_models_follow_transformers_with_autograd(out, common, model, other_model):
    flags = "--teacher-weight 0.3 --rl-value-model-lr 0.02 --rl-value-model-clip-grad 0 --rl-teacher-model", other_model
    run = train(out, *common, "--rl-algorithm", NAME, *flags, DESCENT)
    policy, trunk, teacher = oracle.load(model), oracle.load(model), oracle.load(other_model)
    head = torch.zeros(32, requires_grad=True)
    for step in (1, 2, 3):
        responses = responses_of(tiny.awkward_rollouts(step - 1), policy, policy, teacher)
        responses = [r for r in responses if r["correct"] is not None and len(r["now"])]
        errors = []
        for r in responses:
            prompt, response = r["rollout"]["prompt_tokens"], r["rollout"]["response_tokens"]
            hidden = trunk.model(torch.tensor([prompt + response])).last_hidden_state[0, len(prompt) - 1 : -1]
            gaps = r["rollout"]["reward"] - (hidden @ head).double()[r["kept"]]
            errors.append(gaps.square().mean())
            terms = zip(gaps.tolist(), r["ref"], r["old"], strict=True)
            r["adv"] = [gap + 0.3 * (wanted - own) for gap, wanted, own in terms]
        loss = sum(errors) / len(errors)
        gradients = descend({"head": head, **dict(trunk.named_parameters())}, loss, 0.02)
        norm = torch.cat([gradient.flatten() for gradient in gradients.values()]).norm()
        logged = [run.steps[step - 1][f"value_model/{name}"] for name in ("loss", "grad_norm")]
        assert logged == pytest.approx([loss.item(), norm.item()], rel=1e-4)
        assert_policy_step(run, step, policy, specification.clipped_loss(responses))
    saved = saved_tensors(out / VALUES, 3)["output_layer.weight"]
    torch.testing.assert_close(saved[0].float(), head.detach(), rtol=1e-4, atol=1e-6)
    assert [path.name for path in (out / VALUES).parent.iterdir()] == ["value_model"] and run.err == ""


def test_two_ranks_go_back_past_a_damaged_value_model_and_end_like_one(tmp_path, common, model, other_model):
    source = Path(shutil.copy(FILE, tmp_path))
    source.write_text(source.read_text().replace('W", 0.0', 'W", 0.3'))
    flags = *common, f"--rl-algorithm {source.name}:LearnedBaseline --lr 1e-3 --rl-value-model-lr 1e-2 --adam-eps 0.01"
    flags += "--save-interval 1 --rl-keep-checkpoints 2 --rl-teacher-model", other_model
    whole, folder = train(tmp_path / "whole", *flags), tmp_path / "parts"
    train(folder, *flags, PP2, ranks=2)
    cut(folder / VALUES / "iter_0000003" / TENSORS)
    parts = train(folder, *flags, PP2, ranks=2)
    assert "checkpoint of step 2" in parts.out and "change " not in parts.out and str(VALUES) in parts.err
    assert_same_record(parts, whole)
    oracle.assert_same_tensors(exported(parts, 3), exported(whole, 3))
    oracle.assert_same_tensors(*(saved_tensors(run.folder / VALUES, 3) for run in (parts, whole)))
    assert sorted(path.name for path in (folder / VALUES).glob("*iter_*")) == ["iter_0000002", "iter_0000003"]
    assert any(folder.glob("checkpoints/damaged/*/auxiliary/value_model/iter_0000003"))

    other = train(folder, *flags, "--rl-dry-run 1 --rl-teacher-model", model, check=False)
    assert other.statuses == [2] and "the teacher model changed" in other.err
    source.write_text(source.read_text().replace('W", 0.3', 'W", 0.25'))
    assert "--teacher-weight changed from 0.3 to 0.25" in train(folder, *flags, "--rl-dry-run 1").out


def test_its_flags_are_in_the_help():
    words = [sys.executable, "-m", "megatron_rl", "train", "--rl-algorithm", NAME, "--help"]
    text = " ".join(subprocess.check_output(words, text=True).split())
    assert "--teacher-weight W of the bonus; 0 needs no teacher (default: 0)" in text
    assert "--rl-value-model-lr LR its peak learning rate" in text
    assert "--rl-teacher-model M" in text and "--rl-teacher-model-lr" not in text


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--teacher-weight -1", "--teacher-weight is -1.0; it must be 0 or more"),
        ("--rl-value-model-min-lr 1", "may not exceed --rl-value-model-lr"),
        ("--rl-teacher-model x", "needs a teacher model"),
        ("--rl-algorithm grpo --teacher-weight 1", "unrecognized arguments: --teacher-weight"),
    ],
)
def test_mistakes_in_its_flags(out, common, flags, words):
    refused(out, *common, "--lr 1 --rl-algorithm", NAME, flags, words=[words])


@pytest.mark.parametrize(
    ("decorator", "body", "words"),
    [
        (DATACLASS, 'rate_: float = flag("--lr", 1.0, "")', "declares --lr, which is a flag already"),
        (DATACLASS, 'beta: float = flag("--prime-beta", 1.0, "")', "declares --prime-beta, which is a flag already"),
        (DATACLASS, 'table: dict | None = flag("--table", None, "")', "--table fills"),
        ("", 'weight: float = flag("--weight", 1.0, "")', "put @dataclass"),
        ("", 'auxiliary_models = {"../critic": None}', "name it like value_model"),
    ],
)
def test_mistakes_in_a_class(out, tmp_path, common, decorator, body, words):
    (tmp_path / "mine.py").write_text(f"{HEADER}{decorator}class Mine(GRPO):\n    {body}\n")
    refused(out, *common, "--lr 1 --rl-algorithm mine.py:Mine", words=[words])


def test_kl_in_the_reward_is_refused_where_a_class_shapes_the_reward_itself(out, tmp_path, common):
    (tmp_path / "mine.py").write_text(f"{HEADER}class Mine(GRPO):\n    def shaped_reward(self, rollout): return 1\n")
    flags = "--lr 1 --rl-algorithm mine.py:Mine --rl-kl-in-reward --grpo-kl-beta 0.1"
    refused(out, *common, flags, words=["--rl-kl-in-reward would not reach Mine's own advantages"])


def test_a_field_named_like_one_of_a_later_method_stays_its_own(out, tmp_path, common):
    """Written against a release that had no such settings."""
    own = {"gamma": 0.3, "kl_in_reward": True, "batch_scaling": 2.0, "trust_region": 0.1, "soft_gate": 4.0}
    fields = "".join(f"    {name}: {type(value).__name__} = {value}\n" for name, value in own.items())
    report = f"    def prepare(self, groups, runner): return {{name: float(getattr(self, name)) for name in {own}}}\n"
    (tmp_path / "mine.py").write_text(f"{HEADER}{DATACLASS}class Mine(GRPO):\n{fields}{report}")
    flags = "--lr 1e-3 --train-iters 1 --grpo-kl-beta 0.1"
    (line,) = train(out, *common, flags, "--rl-algorithm mine.py:Mine").steps
    (plain,) = train(tmp_path / "plain", *common, flags).steps
    assert {name: line[name] for name in own} == own and line["grad_norm"] == plain["grad_norm"]


RELEASED = """
from dataclasses import dataclass, field
from megatron_rl.algorithms import Algorithm, TokenLoss
from megatron_rl.algorithms.reward_model import Optimisation, RewardModel, Workbench

@dataclass(frozen=True, kw_only=True)
class Mine(Algorithm):
    flag_defaults = {"grpo_iterations": 1}
    kl_beta: float = 0.5
    optimisation: Optimisation = field(default_factory=Optimisation)

    @property
    def reward_model(self):
        return RewardModel(output="scores", optimisation=self.optimisation)

    def advantages(self, group):
        return [1.0] * len(group.rollouts)

    def prepare(self, groups, bench: Workbench):
        _, report = bench.train(groups, lambda scores, responses: responses.mean((scores - 1).square()))
        after = [own.sum() for group in bench.run("reward_model", groups) for own in group]
        return {"mine/lr": report["lr"], "mine/beta": self.kl_beta, "mine/after": sum(bench.gather(after))}

    def loss(self, tokens):
        return TokenLoss(-tokens.logprobs)
"""


def test_a_class_written_for_the_one_reward_model_has_its_fields_filled_by_name(out, tmp_path, common):
    (tmp_path / "mine.py").write_text(RELEASED)
    flags = "--lr 1e-3 --train-iters 1 --rl-algorithm mine.py:Mine --rl-reward-model-lr 0.01 --grpo-kl-beta 0.25"
    (line,) = train(out, *common, flags).steps
    assert (line["mine/lr"], line["mine/beta"]) == (0.01, 0.25) and line["mine/after"] > 0
    assert (out / "checkpoints" / "reward_model" / "iter_0000001").is_dir()
