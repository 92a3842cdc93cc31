"""`make bench-gpu`: the speed and memory of `megatron-rl train` on one GPU, with random weights in Qwen3-0.6B's shape.

Training replays full bins. Its time is the whole step's: reading and packing the rollouts, the passes and Adam.
"""

import argparse
import shutil
import sys
from pathlib import Path
from statistics import median

from benchmarks.gpu_work import COMMON, GROUP, TARGET_MFU, WARM_UP, FullBins
from benchmarks.roofline import FORMULA, training_flops
from megatron_rl.cli.preflight import check_packages, new_folder
from megatron_rl.device.gpu.datasheets import datasheet
from megatron_rl.preflight.launching import Processes, interrupt_on_signals
from megatron_rl.runtime.command import mistakes_exit_2

TARGET_SPEED_UP = 2
EAGER, GRAPHS = "--cuda-graph-impl none", "--cuda-graph-impl local"
FP8 = "--fp8-format hybrid --fp8-recipe tensorwise --fp8-param-gather --use-distributed-optimizer"


def benchmark(folder, size, machine, launch, peak_tflops, bin_tokens=16384, bins=8, prompts=16, new_tokens=128):
    """Yields (what was measured, its figures or why there are none, whether a run failed)."""
    import transformers

    from megatron_rl.preflight import workload
    from megatron_rl.preflight.runs import RunFailed, Runs

    transformers.logging.disable_progress_bar()
    model, task = workload.write_model(folder / "model", size, stops_early=False), workload.write_task(folder, size)
    work, runs = FullBins(bin_tokens, bins), Runs(folder, launch)
    replay = work.write(folder / "rollouts", size, WARM_UP + 3)
    eager_rates = {}

    def steady(run, name):
        return median(run.metric(name)[WARM_UP:])

    def memory(run):
        return f"peak memory {max(run.metric('memory/peak_gb')):.1f} GB"

    def train(layers, flags):
        run = runs.train("training", "--hf-model", model, "--transformer-impl", layers, COMMON, flags, replay)
        work.check(run)
        seconds = steady(run, "time/train")
        tflops = bins * training_flops(size, *work.group) / seconds / 1e12
        mfu = f"MFU {tflops / peak_tflops:.1%} of {peak_tflops:g}" if peak_tflops else "no MFU without --peak-tflops"
        rate = bins * bin_tokens / seconds
        return f"{rate:,.0f} tokens/s, {tflops:.3g} TFLOP/s, {mfu} (target {TARGET_MFU:.0%}), {memory(run)}"

    def generate(layers, flags):
        sizes = f"--grpo-prompts-per-step {prompts} --grpo-group-size {GROUP} --rl-max-new-tokens {new_tokens}"
        live = f"--train-iters {WARM_UP + 2} --rl-reward-workers 1 --langrl-env-config", task
        run = runs.train("generation", "--hf-model", model, "--transformer-impl", layers, COMMON, flags, sizes, *live)
        rate = steady(run, "throughput/generated_tokens_per_s")
        figures = [f"{rate:,.0f} tokens/s"]
        if flags == EAGER:
            eager_rates[layers] = rate
        else:
            figures.append(f"{steady(run, 'inference/graph_step_share'):.0%} of steps on graphs")
            if layers in eager_rates:
                figures.append(f"{rate / eager_rates[layers]:.2f} × eager (target {TARGET_SPEED_UP})")
        return ", ".join([*figures, memory(run)])

    cases = []
    for layers, lack in (("local", None), ("transformer_engine", machine.transformer_engine_lack)):
        cases += [
            ("training", train, layers, "", lack),
            ("eager generation", generate, layers, EAGER, lack),
            ("generation with graphs", generate, layers, GRAPHS, lack or machine.graphs_lack),
        ]
    cases.append(("FP8 training, against the bf16 peak", train, layers, FP8, machine.fp8_lack("tensorwise")))
    try:
        for name, measure, layers, flags, lack in cases:
            try:
                yield f"{name}, {layers} layers", f"skipped: it {lack}" if lack else measure(layers, flags), False
            except RunFailed as failure:
                yield f"{name}, {layers} layers", f"FAILED: {failure}", True
    finally:
        shutil.rmtree(model)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peak-tflops", type=float, help="the GPU's dense bf16 peak (default: by its name)")
    args = parser.parse_args()
    with mistakes_exit_2():
        check_packages()
    from megatron_rl.device.machine import describe
    from megatron_rl.preflight.checks import Machine
    from megatron_rl.preflight.workload import SIZES

    if not (machine := Machine.here()).has_gpu:
        print("skipped: the benchmark needs a GPU, and this machine has none")
        return
    interrupt_on_signals()
    card = datasheet(describe())
    peak = args.peak_tflops or (card and card.tflops)
    folder, failed = Path.cwd() / new_folder("bench-gpu"), False
    print(f"{describe()}; medians after {WARM_UP} warm-up steps; the runs are in {folder}")
    print(FORMULA)
    for name, figures, has_failed in benchmark(folder, SIZES["0.6b"], machine, Processes().launch, peak):
        print(f"{name}: {figures}", flush=True)
        failed |= has_failed
    sys.exit(failed)


if __name__ == "__main__":
    main()
