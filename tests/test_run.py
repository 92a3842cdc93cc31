"""What a run shows and writes, and Megatron's own checks and logs around it."""

import json
import os
import re
import statistics
import struct
import subprocess
import sys

import pytest
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megatron_rl.runtime import console
from tests import oracle, tiny
from tests.launcher import command, read_lines, train

SMALL = "--grpo-prompts-per-step 4 --grpo-group-size 4 --rl-max-new-tokens 12 --lr 0.01"
MEGATRONS_SIX = (
    *("lm loss", "rl/kl_term", "rl/pi_over_pi_old", "rl/entropy_term"),
    *("rl/truncated_from_above", "rl/truncated_from_below"),
)


@pytest.fixture(scope="module")
def run(tmp_path_factory, model, env):
    flags = "--train-iters 6 --global-batch-size 8 --eval-interval 4 --timing-log-level 2 --log-straggler"
    return train(tmp_path_factory.mktemp("run") / "run", "--hf-model", model, "--langrl-env-config", env, SMALL, flags)


def test_one_metrics_line_an_iteration(run):
    assert [line["iteration"] for line in run.metrics] == list(range(7))
    assert [line["iteration"] for line in run.metrics if "eval/toy/pass@1" in line] == [0, 4, 6]
    for line in run.steps:
        assert all(isinstance(line[name], float) for name in (*MEGATRONS_SIX, "lr", "grad_norm", "memory/peak_gb"))
        assert line["time/step"] == pytest.approx(line["time/generate"] + line["time/train"])
        assert (line["time/generate"] > 0) == (line["iteration"] in (1, 5))
        assert 0 < line["rl/logprob_mismatch_mean"] < line["rl/logprob_mismatch_p99"] <= line["rl/logprob_mismatch_max"]
        assert line["rl/staleness_max"] == 0


def test_metrics_describe_the_recorded_rollouts(run):
    assert sorted(path.name for path in (run.folder / "rollouts").iterdir()) == [
        "iter_0000001.jsonl",
        "iter_0000005.jsonl",
    ]
    rollouts, line = run.rollouts(5), run.metrics[5]
    rewards, lengths = [r["reward"] for r in rollouts], [len(r["response_tokens"]) for r in rollouts]
    expected = {
        "reward_mean": statistics.mean(rewards),
        "reward_std": statistics.pstdev(rewards),
        "length_min": min(lengths),
        "length_mean": statistics.mean(lengths),
        "length_max": max(lengths),
        "cut_off_share": statistics.mean(r["finish_reason"] == "length" for r in rollouts),
        "constant_group_share": statistics.mean(len(set(rewards[i : i + 4])) == 1 for i in range(0, 16, 4)),
    }
    for prefix in ("rl/", "env/toy/"):
        assert {name: line[prefix + name] for name in expected} == pytest.approx(expected)
    assert line["rl/entropy"] == pytest.approx(-sum(sum(r["logprobs"]) for r in rollouts) / sum(lengths))
    assert [r["group"] for r in rollouts] == sorted(list(range(4)) * 4)
    assert all(r["policy_versions"] == [[0, 4]] and r["rewards"] == {"digits": r["reward"]} for r in rollouts)


def test_evaluation_is_greedy_on_the_held_out_rows(run, model, env):
    policy, tokenizer, passed, texts = oracle.load(model), tiny.make_tokenizer(), [], []
    for row in read_lines(env.parent / "eval.jsonl"):
        chat = [{"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        tokens = policy.generate(prompt, attention_mask=prompt >= 0, max_new_tokens=12, do_sample=False)
        text = tokenizer.decode(tokens[0, prompt.shape[1] :], skip_special_tokens=True).removesuffix("#")
        texts.append(text)
        passed.append(sum(c.isdigit() for c in text) / max(len(text), 1) > 0.3)
    assert run.metrics[0]["eval/toy/pass@1"] == statistics.mean(passed)
    assert [r["response"] for r in read_lines(run.folder / "eval" / "iter_0000000.jsonl")] == texts


def test_tensorboard_has_each_metric_once(run):
    events = EventAccumulator(str(run.folder / "tensorboard")).Reload()
    for name in {name for line in run.metrics for name in line} - {"iteration"}:
        logged = [(event.step, pytest.approx(event.value, rel=1e-5)) for event in events.Scalars(name)]
        assert [(line["iteration"], line[name]) for line in run.metrics if name in line] == logged, name


def test_console_is_short_and_megatron_is_in_the_log(run):
    starts = [line.split()[0] for line in run.out.splitlines()]
    steps = ["held-out", *["step"] * 4, "held-out", *["step"] * 2, "held-out"]
    assert starts == ["model", "env", "data", "training", "output", *steps, "done;"] and run.err == ""
    assert "end of arguments" in run.log
    assert all(timer in run.log for timer in ("batch-generator", "forward-backward", "rl/generate", "rl/logprobs"))
    assert re.search(r"MxRtt/Rnk: (?!0\.00ms)", run.log), "the straggler detector timed the forward passes"
    assert re.search(r"iteration +6/ +6 \| consumed samples: +48 .* global batch size: +8 ", run.log)


def test_replaying_a_run_repeats_it(out, run, model):
    again = train(
        out, "--hf-model", model, "--rl-replay-rollouts", run.folder, "--train-iters 6 --global-batch-size 8 --lr 0.01"
    )
    for name in (*MEGATRONS_SIX, "grad_norm", "rl/reward_mean"):
        assert [line[name] for line in again.steps] == [line[name] for line in run.steps]


def test_four_flags_are_enough(tmp_path, model, env):
    run = command(tmp_path / "x", "train --hf-model", model, "--langrl-env-config", env, "--train-iters 1 --lr 1e-4")
    (folder,) = (tmp_path / "runs").iterdir()
    assert folder.name in run.out and len(read_lines(folder / "rollouts" / "iter_0000001.jsonl")) == 64


def test_skip_train_only_evaluates(out, run, model, env):
    flags = "--hf-model", model, "--langrl-env-config", env, "--rl-max-new-tokens 12 --skip-train --load"
    evaluated = train(out, *flags, run.folder / "checkpoints")
    assert evaluated.metrics == [{n: v for n, v in run.metrics[6].items() if n.startswith(("iteration", "eval/"))}]


def test_the_export_does_not_need_its_source_any_more(out, tmp_path):
    model, env = tiny.make_model(tmp_path / "model"), tiny.make_environment(tmp_path)
    (tmp_path / "reward.py").write_text(
        f"import shutil\ndef digits(completions):\n    shutil.rmtree({str(model)!r}, True)\n"
        "    return [0] * len(completions)\n"
    )
    train(out, "--hf-model", model, "--langrl-env-config", env, SMALL, "--train-iters 1")
    assert (out / "hf" / "iter_0000001" / "tokenizer.json").exists() and not model.exists()


def test_flags_that_do_nothing_say_so_and_verbose_shows_megatron(out, model, recorded):
    flags = "--train-iters 1 --lr 1e-3 --mock-data --rl-importance-sampling-truncation-coef 2 --rl-verbose"
    unread = "--apply-residual-connection-post-layernorm --openai-gelu"
    run = train(out, "--hf-model", model, "--rl-replay-rollouts", recorded, flags, unread)
    assert "warning: --mock-data has no effect" in run.err
    assert "warning: --apply-residual-connection-post-layernorm, --openai-gelu have no effect" in run.err
    assert "warning: --rl-importance-sampling-truncation-coef has no effect without" in run.err
    assert "end of arguments" in run.out


@pytest.mark.parametrize("source", ["replay", "live"])
def test_nan_stops_the_run(out, tmp_path, recorded, env, source):
    weights = tiny.make_model(tmp_path / "model") / "model.safetensors"
    tensors = load_file(weights)
    save_file(tensors | {"model.norm.weight": tensors["model.norm.weight"] * float("nan")}, weights)
    data = ("--rl-replay-rollouts", recorded) if source == "replay" else ("--langrl-env-config", env, SMALL)
    run = train(out, "--hf-model", weights.parent, *data, "--train-iters 1 --lr 1e-3", check=False)
    assert run.statuses == [1] and run.metrics == []
    assert ("found NaN in local grad norm" if source == "replay" else "logits are NaN") in run.err


def test_a_spiky_loss_is_reported(out, tmp_path, model):
    def rollout_batch(long):
        return [
            {"group": group, "prompt_tokens": [5], "response_tokens": [6] * length, "reward": reward}
            for group in range(55)
            for length, reward in ((long, 0), (1, 1))
        ]

    files = tiny.record(tmp_path / "files", rollout_batch(2), rollout_batch(60))
    flags = "--train-iters 2 --grpo-iterations 1 --lr 1e-5 --no-rl-use-sequence-packing --check-for-spiky-loss"
    assert "Spiky loss" in train(out, "--hf-model", model, "--rl-replay-rollouts", files, flags).log


class Stream(list):
    write, flush = list.append, list.__len__

    def __init__(self, terminal):
        self.isatty = lambda: terminal

    def __bool__(self):
        return True


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_has_an_eta(monkeypatch, terminal):
    clock = iter(range(0, 10000, 40))
    monkeypatch.setattr("tqdm.std.time", lambda: next(clock))
    stream = Stream(terminal)
    with console.Console(stream, stream, speaks=True).progress("generating") as progress:
        progress(25, 100)
    assert re.search(r"generating  25% .* ETA \d\d:\d\d", "".join(stream))
    assert ("\r" in "".join(stream)) == terminal


def test_help_needs_no_heavy_import_and_lists_rl_flags_first():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "megatron_rl", "train", "--help"], capture_output=True, text=True
    )
    assert result.returncode == 0 and not re.search(r"\| +(torch|megatron)$", result.stderr, re.MULTILINE)
    assert result.stdout.index("--grpo-group-size") < result.stdout.index("--global-batch-size")


def test_help_agrees_with_megatrons_parser(out):
    from megatron_rl.config import options

    text = command(out, "train --help-all").out.partition("All of Megatron's flags")[2]
    for flag in (options.MEGATRON_RL | options.MEGATRON_COMMON).keys() - {"--help-all"}:
        assert flag.split()[0] in text


def wandb_offline():
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_DISABLE_GIT="true")


def test_wandb_has_the_same_record_when_another_rank_writes_it(out, model, env):
    from wandb.proto.wandb_internal_pb2 import Record

    flags = "--train-iters 2 --wandb-project test --wandb-exp-name test --pipeline-model-parallel-size 2"
    run = train(out, "--hf-model", model, "--langrl-env-config", env, SMALL, flags, ranks=2, before=wandb_offline)
    (path,) = out.glob("**/offline-run-*/*.wandb")
    # LevelDB's log format: 32 KiB blocks of (checksum, length, type, data), after W&B's own 7-byte header.
    data, at, pending, logged = path.read_bytes(), 7, b"", {}
    while at + 7 <= len(data):
        if -at % 32768 in range(1, 7):
            at += -at % 32768
            continue
        length, kind = struct.unpack_from("<4xHB", data, at)
        pending, at = pending + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # a whole record, or the last piece of one
            history, pending = Record.FromString(pending).history, b""
            for item in history.item:
                logged[history.step.num, item.key or item.nested_key[0]] = json.loads(item.value_json)
    for line in run.metrics:
        for name in line.keys() - {"iteration"}:
            assert logged[line["iteration"], name] == pytest.approx(line[name]), name


def test_a_nan_loss_stops_the_run_though_its_gradient_is_finite(out, tmp_path, model, recorded):
    (tmp_path / "own.py").write_text(
        "from megatron_rl.algorithms import GRPO\n"
        "from megatron_rl.algorithms.tokens import TokenLoss\n"
        "class Own(GRPO):\n"
        "    def loss(self, tokens):\n"
        "        return TokenLoss(tokens.logprobs + float('nan'))\n"
    )
    flags = "--hf-model", model, "--rl-replay-rollouts", recorded, "--train-iters 1 --lr 1 --rl-algorithm own.py:Own"
    run = train(out, *flags, check=False)
    assert run.statuses == [1] and "found NaN in local forward loss" in run.err and not (out / "hf").exists()
