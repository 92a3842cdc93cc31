"""`megatron-rl rehearse`: how it shrinks a job, the mistakes that it catches, and whole rehearsals of tiny jobs."""

import functools
import json
import os
import re
import signal
import sys
import tempfile
from pathlib import Path

import huggingface_hub
import psutil
import pytest

from megatron_rl.errors import UserError
from megatron_rl.models.families import BUILT_IN
from megatron_rl.models.huggingface import HuggingFaceModel
from megatron_rl.preflight import reference
from megatron_rl.rehearsal import call_log, models
from megatron_rl.rehearsal.recipes import _check_text, calls_of
from megatron_rl.rehearsal.small_config import Shape
from megatron_rl.rehearsal.small_job import SmallJob
from tests import scripted
from tests.launcher import command, write_lines
from tests.published import PUBLISHED, config_of
from tests.test_examples import EXAMPLES, EXPERTS, QWEN2_7B, QWEN3, QWEN3_8B, QWEN3_30B

QWEN = {"model_type": "qwen3", **QWEN3, **QWEN3_8B}
MOE = {"model_type": "qwen3_moe", **QWEN3, **QWEN3_30B, **EXPERTS}
HYBRID = {"model_type": "nemotron_h", "hybrid_override_pattern": "M-M-M*-ME" * 3, "num_experts_per_tok": 6}
CONFIGS = {
    **{name: functools.partial(lambda name: config_of(name).to_dict(), name) for name in PUBLISHED},
    "Llama": lambda: {"model_type": "llama"},
    "Qwen2.5-7B": lambda: QWEN2_7B,
    "Qwen3-8B": lambda: QWEN,
    "Qwen3 with late windows": lambda: QWEN | {"use_sliding_window": True, "max_window_layers": 28},
    "Qwen3-30B-A3B with dense layers": lambda: MOE | {"mlp_only_layers": [47], "decoder_sparse_step": 6},
    "Qwen3.5's text": lambda: {"model_type": "qwen3_5_text"},
    "Qwen3.5's text with experts": lambda: {"model_type": "qwen3_5_moe_text"},
    "Gemma 3's text": lambda: {"model_type": "gemma3_text"},
    "Kimi-K2": lambda: config_of("DeepSeek-V3").to_dict() | {"model_type": "kimi_k2", "n_group": 1, "topk_group": 1},
    "Nemotron-H": lambda: HYBRID,
    "SmolVLM": lambda: {"model_type": "idefics3", "text_config": {"model_type": "llama"}, "scale_factor": 1},
}
BY_LAYER = ("hybrid_layer_pattern", "window_attn_skip_freq", "linear_attention_freq", "moe_layer_freq")
SIZE = re.compile(r"num_|_size$|kv_channels|_dim$|_rank$|topk$")
JOB = "--train-iters 50 --lr 1e-6 --grpo-prompts-per-step 16 --grpo-group-size 8 --seq-length 512"
TOOLS = '''
def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b
'''


def without_weights(folder, config):
    """With a tokenizer of bytes, whose template shows tools."""
    scripted.TOKENIZER._tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"do_resize": true}')
    text = config.get("text_config", config) | {"vocab_size": 300, "pad_token_id": 0, "eos_token_id": 1}
    whole = config | {"text_config": text, "image_token_id": 299, "video_token_id": 298, "pad_token_id": 0}
    (folder / "config.json").write_text(json.dumps(whole if "text_config" in config else text))
    return folder


def kinds_of_layer(flags):
    columns = [flags[name] for name in BY_LAYER if isinstance(flags.get(name), list | str)]
    return set(zip(*columns, strict=True))


def test_every_family_is_shrunk_below():
    types = {config()["model_type"] for config in CONFIGS.values()}
    assert not [family for family in BUILT_IN if types.isdisjoint(family.model_types)]


@pytest.mark.parametrize("name", CONFIGS)
def test_a_shrunken_model_keeps_every_kind_of_layer_and_all_but_its_sizes(tmp_path, name):
    real = HuggingFaceModel(str(without_weights(tmp_path / "real", CONFIGS[name]())))
    models.write_small(real, Shape(layers=4), 0, tmp_path / "small")
    small = HuggingFaceModel(str(tmp_path / "small"))

    assert type(small.family) is type(real.family) and small.flags["num_layers"] == 4
    assert kinds_of_layer(small.flags) == kinds_of_layer(real.flags)
    for key, value in real.flags.items():
        if key not in BY_LAYER and not (key == "rotary_base" and "Gemma" in name):  # there, that of the last layer
            assert bool(small.flags[key]) == bool(value) if SIZE.search(key) else small.flags[key] == value, key
    assert small.flags["vocab_size"] == 300
    assert small.files.tokenizer_contents() == real.files.tokenizer_contents()
    assert reference.load(tmp_path / "small").num_parameters() < 3_000_000


@pytest.mark.parametrize(("groups", "tensor_ranks", "expected"), [(32, 8, 4), (8, 8, 2), (4, 8, 1), (1, 1, 1)])
def test_key_value_heads_are_shared_as_in_the_real_layout(tmp_path, groups, tensor_ranks, expected):
    real = HuggingFaceModel(str(without_weights(tmp_path, QWEN | {"num_key_value_heads": groups})))
    assert models.small_config(real, Shape(4, tensor_ranks))["num_key_value_heads"] == expected


def test_a_script_gives_its_commands_and_its_environment_and_starts_none(tmp_path):
    script = tmp_path / "job.sh"
    script.write_text(
        'cd /\nexport OWN=1  # not for torchrun\nmegatron-rl train --x "a b" "$@"\nmegatron-rl report .\n'
    )
    with calls_of(script, ["--y", ""], tmp_path) as calls:
        assert [call.words for call in calls] == [["train", "--x", "a b", "--y", ""], ["report", "."]]
        assert (calls[0].folder, calls[0].variables["OWN"]) == ("/", "1")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("torchrun --no-python megatron-rl train", "has torchrun, and so might start the real job"),
        (".venv/bin/megatron-rl train", "might start the real job"),
        ("false && nohup ssh megatron-rl train &", "has ssh, and so might"),
        ("false && A=1 timeout 5m docker run image megatron-rl train", "has docker, and so might"),
        ("python -m torch.distributed.run --no-python megatron-rl train", "has torch.distributed.run"),
        ("env -i megatron-rl train", "has env -i"),
        ('start="mpiexec -n 2"; $start megatron-rl train || true', "has mpiexec, and so might"),
        ("#!/usr/bin/env bash\r\nmegatron-rl train\r\n", "has Windows line ends"),
        ("megatron-rl train --rl-output-dir runs/a\r\n", "has Windows line ends"),
        ("echo hello", "is no script that runs megatron-rl train"),
        ("megatron-rl train; echo no data >&2; exit 3", r"ended with status 3 \(no data\)"),
    ],
)
def test_a_script_that_cannot_be_read_so_is_refused(tmp_path, text, message):
    (tmp_path / "job.sh").write_text(text)
    with pytest.raises(UserError, match=message), calls_of(tmp_path / "job.sh", [], tmp_path):
        pass


@pytest.mark.parametrize(
    "line",
    [
        'megatron-rl train "$@" 2>&1 | tee kept',
        "megatron-rl train \\\n  --lr 1 > kept",
        "megatron-rl train &>>kept",
        "exec > >(tee kept)",
        "cat >kept <<EOF\nit's\nEOF",
        "# it's old\nif true; then /bin/rm -f kept; fi  # isn't it",
        'trap "rm kept" EXIT',
        'bash -ec "true; mv kept other"',
        'echo "$(rm "$(echo kept)")"',
        "echo kept | xargs -n 1 rm",
        "find . -name kept -delete",
        "rsync job.sh kept",
        "scp job.sh kept",
        "false && hf upload us/model kept",
    ],
)
def test_a_script_that_would_change_files_is_refused_before_it_runs(tmp_path, monkeypatch, line):
    monkeypatch.chdir(tmp_path)
    Path("kept").write_text("a log")
    Path("job.sh").write_text(f"{line}\nmegatron-rl train\n")
    with pytest.raises(UserError, match="give train's flags or --config"), calls_of(Path("job.sh"), [], tmp_path):
        pass
    assert Path("kept").read_text() == "a log"


HARMLESS = """
REPO=/path/megatron-rl OTHER=$(dirname "$0")/megatron-rl
cd ~/megatron-rl 2>/dev/null || echo "no srun; rm > nothing" >&2
if command -v srun &>/dev/null && [[ a > b ]] || (( 2 > 1 )); then echo $(( (1 + 2) > 1 )); fi
cat <<EOF
rm isn't run
EOF
exec megatron-rl train --name rm --stop '</answer>' --data "$REPO/docker" 2>&1  # | tee `rm log`
"""


def test_only_commands_are_refused_and_no_shipped_recipe():
    for text in [HARMLESS, *(path.read_text() for path in EXAMPLES.rglob("*.sh"))]:
        _check_text(Path("job.sh"), text)


@pytest.mark.parametrize("entry", ['-m megatron_rl "$@"', f'{EXAMPLES.parent / "train_rl.py"} "${{@:2}}"'])
def test_a_script_that_changes_its_path_starts_no_job_and_sees_no_gpu(tmp_path, monkeypatch, entry):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    (tmp_path / "megatron-rl").write_text(f"#!/bin/bash\nREACHED=1 exec {sys.executable} {entry}\n")
    (tmp_path / "megatron-rl").chmod(0o755)
    (tmp_path / "activate").write_text(f"export PATH={tmp_path}:$PATH")
    (tmp_path / "job.sh").write_text(f"source {tmp_path}/activate\nPATH=$PATH:/opt\nmegatron-rl train --lr 1")
    with calls_of(tmp_path / "job.sh", [], tmp_path) as (call,):
        assert call.words == ["train", "--lr", "1"] and call_log.VARIABLE not in call.variables
        assert (call.variables["REACHED"], call.variables["CUDA_VISIBLE_DEVICES"]) == ("1", "")


def write_job(folder, config=QWEN, reward=None, **arguments):
    """Returns the flags of a job on a large model, of which there are no weights."""
    rows = [{"prompt": f"What is {a} + {a}?" + " Say." * a, "answer": str(2 * a)} for a in range(1, 21)]
    write_lines(folder / "rows.jsonl", rows)
    right = "[float(text.strip() == gold) for text, gold in zip(completions, answer)]"
    (folder / "own.py").write_text(f"{TOOLS}\n\ndef right(completions, answer):\n    return {reward or right}\n")
    arguments = {"env_id": "sums", "dataset": "rows.jsonl", "hold_out": 4, "rewards": ["own.py:right"]} | arguments
    (folder / "env.yaml").write_text(json.dumps([{"agent_type": "DatasetAgent", "agent_args": arguments}]))
    return "--hf-model", without_weights(folder / "model", config), "--langrl-env-config", folder / "env.yaml", JOB


@pytest.fixture
def job(tmp_path):
    return functools.partial(write_job, tmp_path)


def _with_scratch_in(folder, then):
    tempfile.tempdir = str(folder)
    if then is not None:
        then()


def rehearse(out, *flags, before=None):
    scratch = out.with_name("scratch")
    scratch.mkdir(exist_ok=True)
    return command(out, "rehearse", *flags, check=False, before=functools.partial(_with_scratch_in, scratch, before))


def left_behind(out):
    """Files of a rehearsal, and processes that work in the test's folder."""
    processes = [each for each in psutil.process_iter(["cwd"]) if each.info["cwd"] == str(out.parent)]
    return [*out.with_name("scratch").glob("megatron-rl-rehearsal-*"), *processes]


def refusal(run):
    assert run.statuses == [2], run.out + run.err
    (line,) = (line for line in run.err.splitlines() if not line.startswith("warning: "))
    return line


TEMPLATE = scripted.TEMPLATES["qwen"]
BREAKS_ON_TOOLS = TEMPLATE.replace("{{ m.content }}", "{{ m.content.text.strip() if m.role == 'tool' else m.content }}")
MISTAKES = {
    "a layout that does not divide": (
        {},
        "--pipeline-model-parallel-size 8",  # two stages would divide both the real and the small model
        "--pipeline-model-parallel-size 8 does not divide the model's 36 layers",
    ),
    "a batch that does not divide among the real ranks": ({}, "--gpus 48", "48 data-parallel ranks"),
    "a reward that rejects the gold answers": (
        {"reward": "[float(text == int(gold)) for text, gold in zip(completions, answer)]"},
        "",
        r"sums: reward right refuses the gold answer '\d+' of row \d+, and 100% of all",
    ),
    "a reward that raises": ({"reward": "[text.score for text in completions]"}, "", "right raised AttributeError"),
    "a template that breaks on tool turns": (
        {"tools": ["own.py:add"], "chat_template": BREAKS_ON_TOOLS},
        "--gold-answers 0",
        "sums: the chat template refused a tool's result",
    ),
    "a template that leaves out tool turns": (
        {
            "tools": ["own.py:add"],
            "chat_template": TEMPLATE.replace("m in messages", "m in messages if m.role != 'tool'"),
        },
        "--gold-answers 0",
        "replies as 'tool', which the chat template leaves out",
    ),
    "nothing to push": ({}, "--rl-push-to-hub us/real --rl-export-hf-interval 0", "has nothing to push"),
    "a repository's name": ({}, "--rl-push-to-hub us/real/too", "is no name for a repository"),
    "a load from an empty place": ({}, "--save new --load other", "other holds no Megatron checkpoint"),
    "a schedule that the small run would not have": ({}, "--lr-warmup-iters 60", "the warm-up must end before"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_planted_mistake_is_named_in_one_line(out, job, mistake):
    arguments, flags, message = MISTAKES[mistake]
    assert re.search(message, refusal(rehearse(out, *job(**arguments), flags)))
    assert not left_behind(out)


def rehearse_reward(out, job, body):
    flags = job()
    (out.parent / "own.py").write_text(f"""
import re

def gold(columns):
    return map(int, columns["answer"])

def right(completions, **kwargs):
    return {body}
""")
    return rehearse(out, *flags, "--gold-answers 2", before=_nothing_small)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("[float(c == a) for c, a in zip(completions, gold(kwargs))]", "refuses the gold answer .* 100% of all"),
        ("[float([c] == kwargs.get('answer')) for c in completions]", "refuses the gold answer .* 100% of all"),
        ("[None for c in completions]", "no reward scores any of the rows"),
        ("[len(re.search('[0-9]+', c)[0]) for c in completions]", r"on an empty response \(''\), reward right raised"),
        ("[c and len(re.search('[0-9]+', c)[0]) or 0 for c in completions]", r"no answer \('I do not know.'\)"),
        ("[{'stop': 1}[why] for why in kwargs['finish_reasons']]", "on a response that was cut off"),
    ],
    ids=["kwargs", "kwargs.get", "no score", "empty", "no answer", "cut off"],
)
def test_a_reward_that_cannot_train_is_a_mistake(out, job, body, message):
    assert re.search(message, refusal(rehearse_reward(out, job, body)))


@pytest.mark.parametrize(
    ("body", "warning"),
    [
        ("[float(c == str(a)) - 1 for c, a in zip(completions, gold(kwargs))]", "set its correct_above"),
        ("[float(c.startswith('<reasoning>')) for c in completions]", "refuses the gold answer"),
        ("[-1 / len(ids) for ids in kwargs['completion_ids']]", "warning: sums: reward right"),
    ],
    ids=["0 for right", "format", "length"],
)
def test_a_reward_that_calls_nothing_correct_but_can_train_gets_a_warning(out, job, body, warning):
    run = rehearse_reward(out, job, body)
    assert run.statuses == [0] and warning in run.err, run.out + run.err


def _nothing_small():
    SmallJob.rehearse = lambda self: None


def test_a_template_whose_turns_end_in_no_stop_token_gets_a_warning(out, job):
    flags = job(chat_template=TEMPLATE.replace("</s>", "<|python_tag|>"))
    run = rehearse(out, *flags, "--gold-answers 0", before=_nothing_small)
    assert run.statuses == [0] and "ends a turn with <|python_tag|>, which is no stop token" in run.err


@pytest.mark.parametrize("folders", ["--save new --load new", "--rl-output-dir new --load new/checkpoints"])
def test_a_first_run_may_load_from_where_it_will_save(out, job, tmp_path, folders):
    run = rehearse(out, *job(), folders, "--gold-answers 0", before=_nothing_small)
    assert run.statuses == [0] and not (tmp_path / "new").exists(), run.out + run.err


def _without_wandb_or_a_token():
    _nothing_small()
    sys.modules["wandb"] = None
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_OIDC_RESOURCE"):
        os.environ.pop(name, None)
    huggingface_hub.constants.HF_HUB_OFFLINE, huggingface_hub.constants.HF_TOKEN_PATH = False, "no-token"
    huggingface_hub.get_token = huggingface_hub.HfApi = None  # either may go online


def test_what_this_machine_lacks_for_wandb_and_the_hub_is_a_warning(out, job):
    flags = "--wandb-project real --rl-push-to-hub us/real --gold-answers 0"
    run = rehearse(out, *job(), flags, before=_without_wandb_or_a_token)
    assert run.statuses == [0] and "needs the wandb package" in run.err and "has no token" in run.err, run.out + run.err


def _only_a_dry_run():
    """In place of the shrunken job's runs."""

    def rehearse(self):
        self.write_inputs()
        self._run("dry", self.command, 1, f"--rl-dry-run {self._small.ranks}")
        print(json.dumps([self._job.ranks, self._small.ranks, self.command.words()]))

    SmallJob.rehearse = rehearse


@pytest.mark.parametrize(
    ("flags", "ranks", "kept", "untried"),
    [
        (
            "--tensor-model-parallel-size 4 --pipeline-model-parallel-size 4 --num-layers-per-virtual-pipeline-stage 3 "
            "--expert-model-parallel-size 8 --expert-tensor-parallel-size 1 --use-distributed-optimizer --bf16 "
            "--fp8-format hybrid --cuda-graph-impl local --wandb-project real --rl-push-to-hub us/real",
            [32, 8],
            "--tensor-model-parallel-size=2 --pipeline-model-parallel-size=2 --expert-model-parallel-size=2 "
            "--num-layers-per-virtual-pipeline-stage=1 --expert-tensor-parallel-size=1 --use-distributed-optimizer",
            ["FP8: --fp8-format", "CUDA graphs: --cuda", "arithmetic: --bf16", "--wandb-project", "--rl-push-to-hub"],
        ),
        (
            "--context-parallel-size 4 --rl-generator-ranks 8 --rl-inference-tensor-model-parallel-size 4 "
            "--rl-partial-rollouts --rl-generation-lag 3 --rl-lora-rank 8 --rl-algorithm ppo",
            [12, 6],
            "--context-parallel-size=2 --rl-generator-ranks=4 --rl-inference-tensor-model-parallel-size=2 "
            "--rl-partial-rollouts --rl-generation-lag=1 --rl-lora-rank=8 --rl-algorithm=ppo",
            [],
        ),
    ],
)
def test_a_layout_keeps_every_kind_of_parallelism_and_what_is_left_out_is_listed(out, job, flags, ranks, kept, untried):
    run = rehearse(out, *job(MOE), flags, before=_only_a_dry_run)
    assert run.statuses == [0], run.out + run.err
    *sizes, words = json.loads(re.search(r"^\[.*", run.out, re.MULTILINE)[0])
    assert sizes == ranks and set(kept.split()) <= set(words)
    listed = " ".join(run.out.partition("not tried")[2].split())
    assert all(each in listed and each.split()[-1] not in " ".join(words) for each in untried)


def test_a_sound_job_with_tools_and_a_filter_passes_and_touches_nothing(out, job, tmp_path):
    """A random model is never right, so the filter would drop every group."""
    reward = "[float(text.strip() == f'Sum: {gold}') for text, gold in zip(completions, answer)]"
    _, model, _, env, _ = job(reward=reward, tools=["own.py:add"])
    settings = {"hf_model": str(model), "langrl_env_config": str(env), "rl_output_dir": "real", "rl_algorithm": "dapo"}
    (tmp_path / "job.yaml").write_text(json.dumps(settings | {"tensor_model_parallel_size": 4, "grpo_iterations": 1}))
    run = rehearse(out, "--config job.yaml", JOB, "--rl-default-temperature 0.7 --answer-form", Path("Sum: ANSWER"))

    assert (run.statuses, run.err) == ([0], ""), run.out + run.err
    checks = ["flags", "rewards", "episodes", "steps", "evaluation", "resume", "log-probs", "gradient", "export"]
    assert re.findall(r"^passed +(\S+)", run.out, re.MULTILINE) == checks
    assert "read 2 replies of tools" in run.out and "dapo, 3 with a gradient" in run.out and "2 ranks for 4" in run.out
    assert "difference from the unbroken run" in run.out
    assert not (tmp_path / "real").exists() and not left_behind(out)


def _break_three_things():
    """The log-probs are those of another temperature, and a checkpoint loses Adam's first moment."""
    from megatron_rl.config import settings
    from megatron_rl.training import worker

    def forgetting(context, schedule):
        resume(context, schedule)
        for state in context.optimizer.chained_optimizers[0].optimizer.state.values():
            state["exp_avg"].zero_()

    resume, worker.resume_schedule = worker.resume_schedule, forgetting
    settings.logprob_temperature = lambda flags: 1.01  # the rehearsal has imported the sound one


def test_wrong_numbers_fail_their_checks(out, job):
    run = rehearse(out, *job(), "--grpo-iterations 1 --gold-answers 0", before=_break_three_things)
    assert run.statuses == [1], run.out + run.err
    assert re.findall(r"^FAILED +(\S+)", run.out, re.MULTILINE) == ["resume", "log-probs", "gradient"]
    assert Path(run.err.strip().rpartition("the files are in ")[2], "run", "metrics.jsonl").exists()


HANGS = """
import os, signal, subprocess, time
from megatron_rl.envs import DatasetAgent

class Hangs(DatasetAgent):
    async def episode(self, episode):
        subprocess.Popen(["sleep", "600"], start_new_session=True)
        if SIGNALS:
            os.kill(os.getppid(), signal.SIGINT)
        time.sleep(600)
"""


def _hearing_ctrl_c():
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.mark.parametrize("signals", [True, False], ids=["Ctrl-C", "the time limit"])
def test_nothing_outlives_a_rehearsal_that_hangs(out, job, tmp_path, signals):
    flags = job()
    (tmp_path / "hangs.py").write_text(HANGS.replace("SIGNALS", str(signals)))
    (tmp_path / "env.yaml").write_text((tmp_path / "env.yaml").read_text().replace("DatasetAgent", "hangs.py:Hangs"))
    run = rehearse(out, *flags, f"--gold-answers 0 --run-seconds {100 if signals else 3}", before=_hearing_ctrl_c)
    if signals:
        assert run.statuses == [130] and not left_behind(out), run.out + run.err
    else:
        assert run.statuses == [1] and "took more than the 3 s of --run-seconds" in run.err, run.out + run.err
        assert all(isinstance(each, Path) for each in left_behind(out))  # only its logs
