"""Decoding and a training step, against the device's peaks, and where their time goes.

Rates come from steps without the profiler. One later step is traced, for the kernels and the host's calls.
"""

import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.gpu_work import COMMON, TARGET_BANDWIDTH_SHARE, TARGET_MFU, WARM_UP, EvenBatch, FullBins
from benchmarks.roofline import decoding_bytes, training_flops
from benchmarks.stages.results import against
from benchmarks.stages.stage import Stage
from benchmarks.stages.watched import WINDOWS
from megatron_rl.device import machine
from megatron_rl.device.gpu.datasheets import Peak, datasheet
from megatron_rl.jsonl import read_jsonl
from megatron_rl.preflight import workload
from megatron_rl.preflight.runs import Run, RunFailed, Runs

type Figures = dict[str, Any]

_DECODING = {"0.6b": EvenBatch(32, 128, 512, bin_tokens=16384), "tiny": EvenBatch(2, 16, 16, bin_tokens=256)}
_TRAINING = {"0.6b": FullBins(16384, 8), "tiny": FullBins(256, 2)}
_TRACED_STEP = WARM_UP + 3 + 1
_OWN_METRICS = ("time/", "throughput/", "inference/", "memory/", "rl/logprob_mismatch")


def perform(stage: Stage) -> None:
    measured = _measured_peak()
    peak = datasheet(machine.describe())
    stage.results.add(
        "peaks",
        "passed",
        measured_tflops=measured.tflops,
        measured_gb_per_s=measured.memory_gb_per_s,
        shares_are_of=f"the datasheet's {peak.tflops} TFLOP/s and {peak.memory_gb_per_s} GB/s" if peak else "those",
    )
    model = workload.write_model(stage.folder / "model", stage.size, stops_early=False)
    for name, measure in (("decoding", _decoding), ("training", _training)):
        with stage.part(name) as figures:
            measure(stage, model, peak or measured, figures)


def _decoding(stage: Stage, model: Path, peak: Peak, figures: Figures) -> None:
    work = _DECODING[stage.size_name]
    figures["work"] = f"{work.requests} requests, {work.prompt_tokens} + {work.new_tokens} tokens"
    launch = stage.launcher(*f"--decoding {work.requests} {work.new_tokens} --traced-step {_TRACED_STEP}".split())
    flags = work.write(stage.folder, stage.size, _TRACED_STEP)
    run = Runs(stage.folder, launch).attempt("decoding", "--hf-model", model, COMMON, flags, stage.flags)
    timed, traced = _windows(run)
    work.check(run.metric("rl/length_mean"))
    window = sorted(timed, key=lambda each: each["seconds"] / each["steps"])[len(timed) // 2]
    seconds, requests = window["seconds"] / window["steps"], window["tokens"] / window["steps"]
    if requests != work.requests:
        raise RunFailed(f"a step of {seconds * 1e3:.3g} ms had {requests:.1f} requests, so its bytes are not known")
    read = decoding_bytes(stage.size, work.prompts * work.prompt_tokens + work.requests * window["mean_length"])
    figures |= {
        "bandwidth_share": against(read / seconds / 1e9 / peak.memory_gb_per_s, TARGET_BANDWIDTH_SHARE),
        "step_ms": seconds * 1e3,
        "gb_read_a_step": read / 1e9,
        "tokens_per_s": work.requests / seconds,
    }
    _add_the_trace(run, traced, seconds, figures)


def _training(stage: Stage, model: Path, peak: Peak, figures: Figures) -> None:
    work = _TRAINING[stage.size_name]
    figures["work"] = f"{work.count} bins of {work.tokens} tokens"
    flags = work.write(stage.folder / "rollouts", stage.size, _TRACED_STEP + 1)  # the last start ends the trace
    runs = Runs(stage.folder, stage.launcher("--traced-step", str(_TRACED_STEP)))
    run = runs.attempt("training", "--hf-model", model, COMMON, flags, stage.flags)
    timed, traced = _windows(run)
    work.check(run)
    seconds = median(window["seconds"] for window in timed)
    tflops = work.count * training_flops(stage.size, *work.group) / seconds / 1e12
    figures |= {
        "mfu": against(tflops / peak.tflops, TARGET_MFU),
        "step_ms": seconds * 1e3,
        "tflops": tflops,
        "tokens_per_s": work.count * work.tokens / seconds,
    }
    _add_the_trace(run, traced, seconds, figures)


def _windows(run: Run) -> tuple[list[Figures], Figures | None]:
    """Those that were timed after the warm-up, and the traced one. A run that failed late still gives the former."""
    path = run.folder / "output" / WINDOWS
    windows = [line for _, line in read_jsonl(path)] if path.exists() else []
    if not (timed := [window for window in windows[WARM_UP:] if "trace" not in window]):
        run.check()
        raise RunFailed(f"no step of the run in {run.folder} was timed")
    return timed, next((window for window in windows if "trace" in window), None)


def _add_the_trace(run: Run, window: Figures | None, seconds: float, figures: Figures) -> None:
    """For one step, which without the profiler takes `seconds`."""
    steps = [line for _, line in read_jsonl(run.folder / "metrics.jsonl") if 0 < line["iteration"] < _TRACED_STEP]
    figures["run_metrics"] = {name: value for name, value in steps[-1].items() if name.startswith(_OWN_METRICS)}
    if window is not None and window["trace"]["kernels"]:
        trace, count = window["trace"], window["steps"]
        figures |= {
            "device_idle_share": max(0.0, 1 - trace["busy_seconds"] / count / seconds),
            "device_ms": trace["busy_seconds"] / count * 1e3,
            "traced_step_ms": window["seconds"] / count * 1e3,
            "traced_host_ms": (window["seconds"] - trace["waiting_seconds"]) / count * 1e3,
            **{name: trace[name] / count for name in ("kernels", "launches", "graph_launches", "waits")},
            "top_kernels": [
                f"{own / trace['busy_seconds']:.1%}, {own / count * 1e3:.3g} ms, {calls / count:.4g} calls: {name}"
                for name, own, calls in trace["top_kernels"]
            ],
        }
    run.check()
    if "top_kernels" not in figures:
        raise RunFailed("the profiler recorded no kernel")


def _measured_peak() -> Peak:
    """A large matmul in bf16, and a large copy, of which the bytes that are read and written both count."""
    side = 8192 if machine.has_gpu() else 256
    matrix = torch.randn(side, side, dtype=torch.bfloat16, device=machine.current_device())
    source = matrix.repeat(8, 1)
    target = torch.empty_like(source)
    tflops = 2 * side**3 / _least_seconds(lambda: matrix @ matrix) / 1e12
    return Peak(tflops, 2 * source.nbytes / _least_seconds(lambda: target.copy_(source)) / 1e9)


def _least_seconds(work: Callable[[], object], calls: int = 10) -> float:
    times = []
    for _ in range(3):
        machine.synchronise()
        started = time.perf_counter()
        for _ in range(calls):
            work()
        machine.synchronise()
        times.append((time.perf_counter() - started) / calls)
    return min(times)
