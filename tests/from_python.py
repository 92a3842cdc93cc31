"""Scripts that use the Python API. Each call starts Megatron anew, so the name keeps this out of `make test`."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import datasets
import psutil
import pytest

import megatron_rl
from megatron_rl.algorithms import GRPO
from tests.launcher import read_lines, train, untimed, wait_until
from tests.test_api import FLAGS, SIZES, weights

ROOT = Path(__file__).parent.parent
# No guard of __main__, and every kind of callable. A step takes long enough to be interrupted.
SCRIPT = """
import asyncio, dataclasses, functools, json, sys
import datasets, megatron_rl
from megatron_rl.algorithms import GRPO, flag
import neighbour

DIGITS = set("0123456789")

@dataclasses.dataclass(frozen=True, kw_only=True)
class Scaled(GRPO):
    factor: float = flag("--scale-factor F", 1.0, "of each advantage")
    def advantages(self, group):
        return [self.factor * each for each in super().advantages(group)]

@dataclasses.dataclass
class Share:
    of: set
    def __call__(self, completions):
        return [sum(c in self.of for c in text) / 6 for text in completions]

async def slow(completions, seconds):
    await asyncio.sleep(seconds)
    return [float(text[:1] in {"a", "b", "c", "d"}) for text in completions]

def constant(value):
    return lambda completions: [value] * len(completions)

rows = datasets.Dataset.from_list([{"prompt": f"What is {a}?"} for a in range(12)])
rewards = [Share(DIGITS), functools.partial(slow, seconds=0.3), constant(VALUE), constant(0.0), neighbour.odd, "length"]
arguments = dict(dataset=rows.train_test_split(2, seed=0), rewards=rewards, **SIZES)
arguments |= dict(rl_algorithm=Scaled, scale_factor=2)
"""


def start(folder, sizes, ending, value=1.0, padding=0):
    (folder / "neighbour.py").write_text(
        "def odd(completion_ids):\n    return [ids[0] % 2 for ids in completion_ids]\n"
    )
    constants = f"VALUE, SIZES = {value}, {sizes}"
    (folder / "script.py").write_text("\n" * padding + constants + SCRIPT + textwrap.dedent(ending))
    env = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "PYTHONHASHSEED": str(padding)}
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    # A suite that runs in the background inherits an ignored SIGINT.
    as_on_a_terminal = {"process_group": 0, "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    return subprocess.Popen([sys.executable, "script.py"], cwd=folder, env=env, **as_on_a_terminal, **streams)


def read_until(process, text):
    lines = []
    while not (lines and text in lines[-1]):
        lines.append(process.stdout.readline())
        assert lines[-1], "".join(lines)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_script_that_is_interrupted_or_killed_saves_and_continues(tmp_path, model):
    sizes = SIZES | {"hf_model": str(model), "rl_output_dir": "run", "train_iters": 12, "grpo_iterations": 1}
    call = "print(json.dumps(megatron_rl.train(**arguments).metrics))"
    with start(tmp_path, sizes, call) as script:
        read_until(script, "step  1/12")
        os.killpg(script.pid, signal.SIGINT)
        shown = script.communicate()[0]
    assert "KeyboardInterrupt" in shown and "continues from step" in shown

    with start(tmp_path, sizes, call, padding=1) as script:  # on other lines, and with sets in another order
        read_until(script, "continuing from the checkpoint")
        read_until(script, "/12")
        descendants = psutil.Process(script.pid).children(recursive=True)
        script.kill()
    wait_until(lambda: all(map(has_ended, descendants)))

    with start(tmp_path, sizes, call, padding=2) as script:
        shown = script.communicate()[0]
    assert script.returncode == 0 and "continuing from" in shown and "changed" not in shown, shown
    assert not (tmp_path / "run" / "config.1.yaml").exists()
    run = SimpleNamespace(metrics=json.loads(shown.splitlines()[-1]))
    assert {"Share", "slow", "reward", "reward_2", "odd", "length"} == set(
        read_lines(tmp_path / "run" / "rollouts" / "iter_0000001.jsonl")[0]["rewards"]
    )
    assert "eval/dataset/pass@1" in run.metrics[0]
    unbroken = train(tmp_path / "elsewhere" / "unbroken", "--config", tmp_path / "run" / "config.yaml")
    assert untimed(run) == untimed(unbroken)

    with start(tmp_path, sizes | {"train_iters": 13}, call, value=2.0) as script:
        shown = script.communicate()[0]
    assert "the rewards of environment dataset changed" in shown, shown


def test_calls_follow_one_another_in_a_notebook(tmp_path, model, env, monkeypatch, capsys):
    """Two ranks, a refusal, a failure and an evaluation. As in Jupyter, `sys.stdout` is no file."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "ipykernel", SimpleNamespace())
    Path("sizes.yaml").write_text("".join(f"{name}: {value}\n" for name, value in SIZES.items()))
    rows = datasets.Dataset.from_json(str(env.with_name("train.jsonl")))
    task = {"dataset": rows, "eval_dataset": env.with_name("eval.jsonl"), "env_id": "toy"}
    task |= {"rewards": f"{env.with_name('reward.py')}:digits", "hf_model": model}
    run = megatron_rl.train("sizes.yaml", ranks=2, rl_output_dir="run", **task)
    shown = capsys.readouterr().out
    assert shown.count("step 2/2") == 1 and "0% |" in shown
    typed = train(tmp_path / "typed", "--hf-model", model, "--langrl-env-config", env, FLAGS, ranks=2)
    assert untimed(run) == untimed(typed) and weights(run.model_dir) == weights(typed.folder / "hf" / "iter_0000002")

    def files():
        return {path: path.read_bytes() for path in run.output_dir.rglob("*") if path.is_file()}

    before = files()
    with pytest.raises(megatron_rl.UserError, match=r"^the run in .* the data of environment toy changed[^\n]*$"):
        megatron_rl.train("sizes.yaml", rl_output_dir="run", **task | {"dataset": rows.select(range(19))})
    assert files() == before and "error" not in capsys.readouterr().out
    with pytest.raises(megatron_rl.UserError, match=r"^dataset row 2: "):
        megatron_rl.train("sizes.yaml", **task | {"dataset": [{"prompt": "?"}, {"prompt": None}]})
    assert not Path("runs").exists()

    class Broken(GRPO):
        def loss(self, tokens):
            os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(RuntimeError, match="killed by SIGKILL"):
        megatron_rl.train("sizes.yaml", rl_algorithm=Broken, **task)

    task |= {"dataset": task.pop("eval_dataset"), "hf_model": run.model_dir}
    scores = megatron_rl.evaluate(rl_max_new_tokens=6, **task)
    assert scores.model_dir is None and "warning" not in capsys.readouterr().out
    evaluated = [name for name in scores.metrics[0] if name.startswith("eval/")]
    assert evaluated and all(scores.metrics[0][name] == pytest.approx(run.metrics[-1][name]) for name in evaluated)


NOTEBOOK = """
import dataclasses, enum, functools, re
from megatron_rl.algorithms import GRPO, flag

class Kind(enum.Enum):
    ONE = 1

@dataclasses.dataclass(frozen=True, kw_only=True)
class Scaled(GRPO):
    factor: float = flag("--scale-factor F", VALUE, "of each advantage")

@dataclasses.dataclass
class Share:
    of: set
    clean: object = lambda text: text
    def __call__(self, completions):
        return [Kind.ONE.value * VALUE * (text in self.of) for text in completions]

def closure(value, pattern=re.compile("a")):
    def again(completions):
        return again(completions) if pattern is None else [value * (text in {"a", "b", "c"}) for text in completions]
    return again

objects = [Scaled, Share(set("0123456789")), closure(VALUE), functools.partial(closure(1), VALUE), lambda: VALUE]
"""
STORE = """
import json, pathlib, sys
from megatron_rl.config.inputs import Inputs

def names(value, padding):
    scope = {"__name__": "__main__", "__file__": f"cell{padding}.py", "VALUE": value}
    exec(compile("\\n" * padding + sys.argv[1], scope["__file__"], "exec"), scope)
    return [Inputs(pathlib.Path()).store_callable("rewards", each) for each in scope["objects"]]

print(json.dumps([names(1.0, int(sys.argv[2])), names(2.0, 0)]))
"""


def test_equal_code_is_stored_under_one_name_in_any_process_and_changed_values_are_not(tmp_path):
    found = []
    for seed in ("1", "2"):
        env = os.environ | {"PYTHONHASHSEED": seed, "PYTHONPATH": str(ROOT)}
        words = [sys.executable, "-c", STORE, NOTEBOOK, seed]
        found.append(json.loads(subprocess.check_output(words, cwd=tmp_path, env=env)))
    assert found[0] == found[1]
    assert not set(found[0][0]) & set(found[0][1])
