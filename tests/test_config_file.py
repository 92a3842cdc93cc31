"""`--config`, and the config.yaml that every run writes."""

import argparse
import os
import shutil
from pathlib import Path

import pytest
import yaml

from megatron_rl.config.file import CommandLine, add_opposites, repeatable
from megatron_rl.config.options import add_flags
from megatron_rl.errors import UserError
from tests.launcher import command, train, untimed

ALGORITHM = """
from dataclasses import dataclass
from megatron_rl.algorithms import GRPO, flag

@dataclass(frozen=True, kw_only=True)
class Scaled(GRPO):
    factor: float = flag("--scale-factor F", 1.0, "of each advantage")

    def advantages(self, group):
        return [self.factor * each for each in super().advantages(group)]
"""
CONFIG = """
hf_model: llama
langrl-env-config: toy/env.yaml
rl_algorithm: scaled.py:Scaled
scale_factor: 2
rl_output_dir: run
save: run/saved
train_iters: 3
lr: 1e-3
grpo_prompts_per_step: 2
grpo_group_size: 4
rl_max_new_tokens: 6
rl_prompts_per_eval: 2
rl_reward_workers: 1
rl_prefix_sharing: false
rl_inference_logprobs_is_correction: true
rl_lora_alpha: 4
grpo_kl_beta:
"""
FLAGS = """--hf-model llama --langrl-env-config toy/env.yaml --rl-algorithm scaled.py:Scaled --train-iters 3 --lr 0.001
    --grpo-prompts-per-step 2 --grpo-group-size 4 --rl-max-new-tokens 6 --rl-prompts-per-eval 2 --rl-reward-workers 1
    --no-rl-prefix-sharing --scale-factor 2"""


@pytest.fixture(scope="module")
def parser():
    from megatron.training.arguments import add_megatron_arguments

    add_flags(parser := add_megatron_arguments(argparse.ArgumentParser(allow_abbrev=False)))
    add_opposites(parser)
    return parser


@pytest.fixture
def parse(parser, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sub").mkdir()

    def parse(text, flags=""):
        Path("sub/run.yaml").write_text(text)
        return parser.parse_args(CommandLine.read([*flags.split(), "--config", "sub/run.yaml"]).words(parser))

    return parse


@pytest.mark.parametrize(
    ("text", "overrides", "flags"),
    [
        ("lr: 1e-6\ntrain-iters: 1_000\nseed: 010", "", "--lr 0.000001 --train-iters 1000 --seed 10"),
        ("wandb_exp_name: 1.10\nwandb_project: no", "", "--wandb-exp-name 1.10 --wandb-project no"),
        ("rl_entropy: true\nrl_prompts_per_eval: -1", "", "--rl-entropy true --rl-prompts-per-eval -1"),
        ("rl_lora_targets: [q_proj, v_proj]", "", "--rl-lora-targets q_proj v_proj"),
        ("rl_lora_targets: q_proj", "", "--rl-lora-targets q_proj"),
        ("bf16: Yes\nfp16: false\nlr: null\nseed: ~", "", "--bf16"),
        ("no_load_optim: true\nsave_optim: false", "", "--no-load-optim --no-save-optim"),
        ("rl_prefix_sharing: off\nrope_fusion: false", "", "--no-rl-prefix-sharing --no-rope-fusion"),
        ("lr: 1\nrl_lora_targets: [a, b]", "--lr 2 --rl-lora-targets c", "--lr 2 --rl-lora-targets c"),
        ("bf16: true\nno_load_optim: true", "--no-bf16 --load-optim", "--no-bf16 --load-optim"),
        ("save_interval: 5", "--persistent-save-interval 7", "--save-interval 7"),
        ("save: a\nrl_algorithm: b.py:C\nhf_model: c/d", "", "--save sub/a --rl-algorithm sub/b.py:C --hf-model c/d"),
        ("load: ~/a", "--save b", f"--load {os.path.expanduser('~/a')} --save b"),
    ],
)
def test_a_file_means_what_its_flags_do(parse, parser, text, overrides, flags):
    assert parse(text, overrides) == parser.parse_args(flags.split())


def test_every_switch_can_be_set_either_way_and_written_back(parse, parser):
    switches = {action.dest: flag for flag, action in parser._option_string_actions.items() if action.nargs == 0}
    for name in ("help", "ckpt_fully_parallel_save", "ckpt_fully_parallel_save_deprecated"):  # on is a no-op there
        del switches[name]
    found = []
    for value in ("true", "false"):
        found.append(parse("\n".join(f"{flag[2:]}: {value}" for flag in switches.values())))
        words = CommandLine.read(["--config=sub/run.yaml"]).words(parser)
        assert parse(yaml.safe_dump(repeatable(words, parser))) == found[-1]
    assert not [name for name in switches if {getattr(each, name) for each in found} != {True, False}]


def test_a_later_file_wins_and_its_null_restores_the_default(parse):
    Path("base.yaml").write_text("lr: 1\nseed: 2\ntrain_iters: 3")
    args = parse("lr: 4\nseed: null", "--config=base.yaml")
    assert (args.lr, args.seed, args.train_iters) == (4, 1234, 3)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("train_iter: 1", ": train_iter: unknown key; did you mean train_iters"),
        ("rewards: [math]", ": rewards: it is a key of the environment file"),
        ("hold-out: 8", ": hold-out: it is a key of the environment file"),
        ("temperature: 0.7", ": temperature: unknown key; .*TRL.* rl_default_temperature"),
        ("trainer:\n  total_epochs: 1", ": trainer: a config file has no sections"),
        ("data.train_batch_size: 8", ": data.train_batch_size: a config file has no sections"),
        ("rl_output_dir: ${oc.env:HOME}/run", ": rl_output_dir: nothing fills in"),
        ("config: other.yaml", ": config: it has no place"),
        ("lr: 1\nlr: 2", " line 2 .*lr is given twice"),
        ("train_iters: 1\ntrain-iters: 2", ": train-iters: train_iters sets the same"),
        ("rl_prefix_sharing: true\nno_rl_prefix_sharing: true", ": no_rl_prefix_sharing: rl_prefix_sharing sets"),
        ("train_iters: 1.5", ": train_iters: it must be a whole number"),
        ("lr: fast", ": lr: it must be a number"),
        ("lr: [1, 2]", ": lr: it takes one value"),
        ("bf16: 2", ": bf16: it must be true or false"),
        ("lr_decay_style: slow", ": lr_decay_style: it must be one of constant"),
        ("rl_accuracy_bounds: 0.2", ": rl_accuracy_bounds: it takes a list of 2"),
        ("rl_lora_targets: []", ": rl_lora_targets: the list is empty"),
        ("- agent_type: DatasetAgent", " holds a list"),
        ("", " holds no settings"),
    ],
)
def test_a_mistake_names_the_file_and_the_key(parse, text, cause):
    with pytest.raises(UserError, match=f"^sub/run.yaml{cause}"):
        parse(text)


def test_a_typed_name_of_trls_is_answered_with_ours(parse):
    with pytest.raises(UserError, match=r"unknown flag --learning-rate; .* is lr "):
        parse("seed: 1", "--learning-rate=1e-6")


def test_a_repeat_does_not_push_weights_into_the_first_runs_folder(parse):
    args = parse("rl_output_dir: first\nrl_vllm_weights_dir: first/weights", "--rl-output-dir second")
    assert args.rl_vllm_weights_dir == os.path.abspath("second/weights")


def test_no_secret_is_written():
    parser = argparse.ArgumentParser()
    for flag in ("--teacher-api-key", "--fim-pad-token"):
        parser.add_argument(flag)
    assert repeatable(["--teacher-api-key=abc", "--fim-pad-token", "x"], parser) == {"fim_pad_token": "x"}


def test_a_run_writes_the_config_that_continues_and_repeats_it(tmp_path, model, env):
    project, elsewhere = tmp_path / "project", tmp_path / "elsewhere"
    shutil.copytree(model, project / "llama")
    shutil.copytree(env.parent, project / "toy")
    (project / "scaled.py").write_text(ALGORITHM)
    (project / "run.yaml").write_text(CONFIG)
    expected = untimed(train(project / "typed", FLAGS))

    switch_off = "--no-rl-inference-logprobs-is-correction"
    first = command(project / "run", "train --config run.yaml --exit-interval 2", switch_off)
    assert "--rl-lora-alpha has no effect" in first.err and "(run.yaml sets rl_lora_alpha)" in first.err
    written = project / "run" / "config.yaml"
    text = written.read_text()
    assert yaml.safe_load(text)["lr"] == 1e-3

    for change in ("--rl-lora-rank 2", "--train-iters 4"):  # the second is refused only as the checkpoint loads
        refused = command(elsewhere / "refused", "train --config", written, change, check=False)
        assert refused.statuses == [2] and written.read_text() == text

    continued = command(elsewhere / "continued", "train --config", written)
    assert "from the checkpoint of step 2" in continued.out and "changed" not in continued.out
    assert untimed(first) == expected and written.read_text() == text

    repeated = train(elsewhere / "repeated", "--config", written, "--exit-interval 4")
    assert untimed(repeated) == expected and (repeated.folder / "saved" / "iter_0000003").is_dir()

    command(elsewhere / "longer", "train --config", written, "--train-iters 4 --override-opt-param-scheduler")
    assert yaml.safe_load(written.read_text())["train_iters"] == 4
    assert written.with_name("config.1.yaml").read_text() == text


def test_eval_takes_a_file_and_a_later_refusal_names_it(out, tmp_path, model, env):
    path = tmp_path / "eval.yaml"
    path.write_text(f"hf_model: {model}\nrl_max_new_tokens: 4\nrl_prompts_per_eval: 3\nrl_verbose: true")
    run = command(out, "eval --config eval.yaml", env, "--rl-output-dir run")
    assert len((out / "eval" / "iter_0000000.jsonl").read_text().splitlines()) == 3
    assert not (out / "logs").exists() and "pass@1" in run.out

    path.write_text(f"hf_model: {model}\nrl-default-top-p: 7")
    refused = command(out, "eval", env, "--config eval.yaml", check=False)
    assert refused.statuses == [2] and refused.err.endswith("(eval.yaml sets rl-default-top-p)\n")
