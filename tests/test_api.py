"""`megatron_rl.train` against the command. tests/from_python.py has the slower tests."""

import functools
import io
import subprocess
import sys
import threading

import datasets
import PIL.Image
import pytest
import yaml
from transformers.utils import get_json_schema

import megatron_rl
from megatron_rl.algorithms import GRPO
from megatron_rl.config.inputs import Inputs
from megatron_rl.envs import DatasetAgent
from megatron_rl.envs.tables import open_table
from megatron_rl.loading import load_object
from tests.launcher import read_lines, train, untimed

SIZES = {"train_iters": 2, "lr": 1e-3, "grpo_prompts_per_step": 2, "grpo_group_size": 4, "rl_max_new_tokens": 6}
SIZES |= {"rl_reward_workers": 1}
FLAGS = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in SIZES.items())


class Seeded(DatasetAgent):
    seed: int = 0
    level: int = 0


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def test_a_list_and_a_closure_train_as_files_do_and_the_config_repeats_it(tmp_path, model, env, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    offset = 0.3

    def digits(completions, **other):
        assert other["trainer_state"].max_steps == 2
        return [sum(c.isdigit() for c in text) / max(len(text), 1) - offset for text in completions]

    rows, held_out = (read_lines(env.with_name(name)) for name in ("train.jsonl", "eval.jsonl"))
    run = megatron_rl.train(SIZES, hf_model=model, dataset=rows, eval_dataset=held_out, rewards=digits, env_id="toy")
    assert "step 2/2" in capsys.readouterr().out
    assert run.output_dir.parent == tmp_path / "runs" and run.model_dir == run.output_dir / "hf" / "iter_0000002"

    typed = train(tmp_path / "typed", "--hf-model", model, "--langrl-env-config", env, FLAGS)
    repeated = train(tmp_path / "elsewhere" / "repeated", "--config", run.output_dir / "config.yaml")
    for other in (typed, repeated):
        assert untimed(run) == untimed(other)
        assert weights(run.model_dir) == weights(other.folder / "hf" / "iter_0000002")


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"rewards": functools.partial(max, threading.Lock())}, "rewards: max cannot be pickled"),
        ({"dataset": iter([])}, "dataset must be a datasets.Dataset"),
        ({"dataset": []}, "dataset has no rows"),
        ({"dataset": [{"prompt": object()}]}, "dataset holds what neither JSON nor Arrow can"),
        ({"langrl_env_config": "env.yaml"}, "stand for langrl_env_config"),
        ({"config": "missing.yaml"}, "cannot read the config file missing.yaml"),
        ({"rl_algorithm": GRPO()}, "rl_algorithm is a GRPO object; a flag takes"),
        ({"train_dataset": datasets.Dataset.from_dict({})}, "TRL's name, and the nearest here is dataset"),
        ({"agent_type": Seeded, "seed": 7}, "seed is both a flag and a key"),
        ({"ranks": 0}, "ranks is 0"),
    ],
)
def test_a_mistake_is_an_exception_and_leaves_nothing_behind(tmp_path, monkeypatch, keywords, cause):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(megatron_rl.UserError, match=cause):
        megatron_rl.train(**{"dataset": [{"prompt": "?"}], "rewards": "math"} | keywords)
    assert not list(tmp_path.iterdir())


def test_keywords_reach_the_environment_as_they_were_given(tmp_path):
    keywords = {"agent_type": Seeded, "agent_args": {"seed": 1}, "seed": 2, "level": 3, "instruction": "Fix a.py:42"}
    path = Inputs(tmp_path).take_environment(keywords, only_evaluates=False)
    assert yaml.safe_load(path.read_text())[0]["agent_args"] == {"seed": 1, "level": 3, "instruction": "Fix a.py:42"}
    assert keywords == {"seed": 2}


@pytest.mark.parametrize("choice", [{"rl_algorithm": "sft"}, {"agent_type": "SFTAgent"}])
def test_the_keys_of_conversations_reach_the_environment(tmp_path, choice):
    keys = {"dataset": "chats.jsonl", "completion_column": "reply", "loss_weight": 2}
    path = Inputs(tmp_path).take_environment(keywords := keys | choice, only_evaluates=False)
    assert yaml.safe_load(path.read_text())[0]["agent_args"].keys() == keys.keys() and not keywords.keys() & keys


def test_a_tool_keeps_its_hints_and_docstring(tmp_path):
    def double(number: int) -> int:
        """Doubles.

        Args:
            number: Any.
        """
        return 2 * number

    path = Inputs(tmp_path).take_environment({"dataset": [{"prompt": "a"}], "tools": [double]}, only_evaluates=False)
    (name,) = yaml.safe_load(path.read_text())[0]["agent_args"]["tools"]
    assert get_json_schema(load_object(name, tmp_path)) == get_json_schema(double)


def test_a_stored_functions_traceback_names_the_file_that_defined_it(tmp_path):
    name = Inputs(tmp_path).store_callable("rewards", lambda completions: 1 / 0)
    with pytest.raises(ZeroDivisionError) as raised:
        load_object(name, tmp_path)([])
    assert str(raised.traceback[-1].path) == __file__


def test_importing_the_package_is_light():
    code = "import sys, megatron_rl; print({'torch', 'numpy', 'datasets', 'yaml'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_list_may_hold_images_and_a_dataset_is_stored_by_its_rows(tmp_path):
    def stored(data):
        path = Inputs(tmp_path).take_environment({"dataset": data}, only_evaluates=False)
        return yaml.safe_load(path.read_text())[0]["agent_args"]["dataset"]

    picture = PIL.Image.new("RGB", (3, 2), "red")
    row = open_table(stored([{"prompt": "?", "images": [picture]}]), tmp_path)[0]
    assert PIL.Image.open(io.BytesIO(row["images"][0]["bytes"])).tobytes() == picture.tobytes()
    rows = datasets.Dataset.from_dict({"prompt": list("abc")})
    assert stored(rows.select([2, 0])) == stored(datasets.Dataset.from_dict({"prompt": list("ca")})) != stored(rows)
