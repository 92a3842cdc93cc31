"""Train SmolLM2-135M on the quickstart's sums with each preset. Prints a table, and draws the held-out scores."""

import argparse
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

from megatron_rl.algorithms.auxiliary import pair_accuracy

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
PRESETS = ("grpo", "dr-grpo", "dapo", "gspo", "cispo", "rloo", "oreal", "prime")
SCORE, RANKING = "eval/sums/pass@1", "eval/sums/reward_model_accuracy"
TASK = ["--hf-model", "HuggingFaceTB/SmolLM2-135M-Instruct", "--rl-max-new-tokens", "16", "--seq-length", "1024"]
TASK += ["--langrl-env-config", str(EXAMPLES / "quickstart" / "env.yaml")]
# Eight rollout batches, each trained on twice: with one pass the ratio is 1, and no preset would clip.
FAMILY = "--grpo-prompts-per-step 8 --grpo-group-size 8 --train-iters 16 --lr 1e-5 --lr-decay-style linear"
FAMILY += " --eval-interval 4 --rl-prompts-per-eval 64"

type Metrics = list[dict[str, float]]


def run(command: list[str], folder: Path) -> Metrics:
    """A run that finished earlier is read, not repeated."""
    if not (folder / "seconds").exists():
        shutil.rmtree(folder, ignore_errors=True)
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        started = time.perf_counter()
        subprocess.run([*command, "--rl-output-dir", folder], check=True, env=os.environ | {"PATH": path})
        (folder / "seconds").write_text(f"{time.perf_counter() - started:.0f}")
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def sampled_so_far(folder: Path, iteration: float) -> int:
    files = (path for path in (folder / "rollouts").iterdir() if int(path.stem.removeprefix("iter_")) <= iteration)
    return sum(len(path.read_text().splitlines()) for path in files)


def ranking_by_shortness(folder: Path) -> float:
    """Wrong answers are often the cut-off ones, so this is a harder baseline than chance."""
    (path,) = (folder / "eval").iterdir()
    shares = []
    for _, lines in itertools.groupby(map(json.loads, path.read_text().splitlines()), key=lambda line: line["group"]):
        group = list(lines)
        shares.append(pair_accuracy([-len(r["response_tokens"]) for r in group], [r["correct"] for r in group]))
    return statistics.fmean(share for share in shares if share is not None)


def measure(preset: str, folder: Path, seed: int) -> tuple[str, list[tuple[int, float]]]:
    """(The table's row, the held-out score by responses sampled)."""
    recipe, method = EXAMPLES / preset / "sums.sh", ["--rl-algorithm", preset, "--seed", str(seed)]
    command = [str(recipe)] if recipe.exists() else ["megatron-rl", "train", *TASK, *FAMILY.split()]
    metrics = run([*command, *method, "--rl-export-hf-interval", "0", "--no-save-optim"], folder)
    ranking = ""
    if recipe.exists():
        again = ["megatron-rl", "eval", *TASK, *method, "--load", str(folder / "checkpoints"), "--rl-eval-samples", "8"]
        (line,) = run(again, folder / "ranking")
        ranking = f"{line[RANKING]:.2f} ({line[f'{RANKING}_low']:.2f} to {line[f'{RANKING}_high']:.2f}), "
        ranking += f"{line['eval/sums/reward_model_prompts']} prompts"
        ranking += f"; by shortness alone {ranking_by_shortness(folder / 'ranking'):.2f}"
    shutil.rmtree(folder / "checkpoints", ignore_errors=True)
    curve = [(sampled_so_far(folder, line["iteration"]), line[SCORE]) for line in metrics if SCORE in line]
    last = metrics[-1]
    cells = [
        f"`{preset}`",
        f"{curve[0][1]:.2f}",
        f"{last[SCORE]:.2f} ({last[f'{SCORE}_low']:.2f} to {last[f'{SCORE}_high']:.2f})",
        *(last["iteration"], curve[-1][0], (folder / "seconds").read_text(), ranking),
    ]
    return f"| {' | '.join(map(str, cells))} |", curve


def draw(curves: dict[str, list[tuple[int, float]]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for (preset, curve), marker in zip(curves.items(), "osD^v<>P", strict=False):
        axes.plot(*zip(*curve, strict=True), marker=marker, markersize=4, label=preset)
    axes.set(xlabel="responses sampled", ylabel="held-out score (greedy, 64 sums)", ylim=(0, 1))
    axes.grid(alpha=0.3)
    axes.legend(ncols=2, loc="lower right")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", default=PRESETS)
    parser.add_argument("--seed", type=int, default=1234)
    parser.add_argument("--output", type=Path, default=Path("runs/algorithms"))
    args = parser.parse_args()
    subprocess.run([sys.executable, EXAMPLES / "quickstart" / "make_sums.py"], check=True)
    results = {preset: measure(preset, args.output / f"{preset}-{args.seed}", args.seed) for preset in args.presets}
    print("| Preset | Before | After (95% interval) | Steps | Responses | Seconds | Reward model's ranking |")
    print("|---|---|---|---|---|---|---|", *(row for row, _ in results.values()), sep="\n")
    draw({preset: curve for preset, (_, curve) in results.items()}, args.output / "algorithms.png")
    if stuck := [preset for preset, (_, curve) in results.items() if curve[-1][1] <= curve[0][1]]:
        sys.exit(f"the held-out score did not rise with {', '.join(stuck)}")


if __name__ == "__main__":
    main()
