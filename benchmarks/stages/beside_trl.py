"""A GRPO step beside TRL's: one after the other, with the same model, prompts, lengths, reward and KL term."""

import dataclasses
import json
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.gpu_work import COMMON, GROUP, TARGET_OVER_TRL, WARM_UP, EvenBatch
from benchmarks.speed.job import Job
from benchmarks.stages.results import against
from benchmarks.stages.stage import Stage
from megatron_rl.preflight import workload
from megatron_rl.preflight.runs import Run, RunFailed, Runs

_WORK = {"0.6b": EvenBatch(16, 128, 256, bin_tokens=12288), "tiny": EvenBatch(2, 16, 16, bin_tokens=256)}
_STEPS, _BETA = WARM_UP + 3, 0.04


def perform(stage: Stage) -> None:
    work, seconds = _WORK[stage.size_name], {}
    model = workload.write_model(stage.folder / "model", stage.size, stops_early=False)
    for name, train in (("megatron_rl", _ours), ("TRL", _trl)):
        with stage.part(name) as figures:
            figures |= _figures(train(stage, model, work), work)
            seconds[name] = figures["step_s"]
    with stage.part("ratio") as figures:
        figures["work"] = f"{work.prompts} prompts × {GROUP}, {work.prompt_tokens} + {work.new_tokens} tokens"
        if len(seconds) < 2:
            raise RunFailed("it needs both times")
        figures["times_as_fast"] = against(seconds["TRL"] / seconds["megatron_rl"], TARGET_OVER_TRL)


def _ours(stage: Stage, model: Path, work: EvenBatch) -> Run:
    flags = COMMON, f"--grpo-kl-beta {_BETA}", work.write(stage.folder, stage.size, _STEPS), stage.flags
    return Runs(stage.folder, stage.launcher()).train("ours", "--hf-model", model, *flags)


def _trl(stage: Stage, model: Path, work: EvenBatch) -> Run:
    """Where its defaults would be slower, it gets bf16 weights, no recomputation, and micro-batches of a bin's size."""
    settings = {
        "use_cpu": stage.plan.rehearses,
        "bf16": True,
        "model_init_kwargs": {"dtype": "bfloat16"},
        "gradient_checkpointing": False,
        "per_device_train_batch_size": work.bin_tokens // (work.prompt_tokens + work.new_tokens),
        "max_steps": _STEPS,
    }
    job = Job(str(model), work.texts(stage.size), work.new_tokens, GROUP, _BETA, settings)
    (logs := stage.folder / "2-trl" / "output").mkdir(parents=True)
    (logs.parent / "job.json").write_text(json.dumps(dataclasses.asdict(job)))
    torch.cuda.empty_cache()
    run = Run(logs.parent, stage.python(["-m", "benchmarks.stages.trl_run", "job.json"], logs / "0.txt", logs.parent))
    run.check()
    return run


def _figures(run: Run, work: EvenBatch) -> dict[str, Any]:
    work.check(run.metric("rl/length_mean"))
    steps = run.metric("time/step")
    return {
        "step_s": median(steps[WARM_UP:]),
        "generating_s": median(run.metric("time/generate")[WARM_UP:]),
        "peak_gb": max(run.metric("memory/peak_gb")),
        "each_step_s": steps,
    }
