"""What detecting damage adds to a save and to a load, in real runs: python benchmarks/checkpoint_integrity.py"""

import argparse
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

TIMED = {
    "save": "megatron_rl.training.saving:Saving.save",
    "manifest": "megatron_rl.storage.checkpoints:CheckpointFolder._write_manifest",
    "check": "megatron_rl.config.damage:find_damage",
    "load": "megatron.training.training:load_checkpoint",
}


def train(folder: Path, model: str, steps: int) -> None:
    """One more step and one more save, after loading the last one. Appends the seconds to `times.jsonl`."""
    from megatron_rl.cli.main import main
    from megatron_rl.device.patching import wrap

    def timing(name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        def wrapper(call: Callable[..., Any]) -> Callable[..., Any]:
            def timed(*args: Any, **kwargs: Any) -> Any:
                started, result = time.perf_counter(), call(*args, **kwargs)
                with (folder / "times.jsonl").open("a") as file:
                    print(json.dumps([name, time.perf_counter() - started]), file=file)
                return result

            return timed

        return wrapper

    for name, target in TIMED.items():
        wrap(target, timing(name))
    flags = f"--train-iters {steps} --grpo-iterations 1 --lr 1e-6 --grpo-kl-beta 0"
    flags += " --rl-export-hf-interval 0 --rl-keep-checkpoints 2 --override-opt-param-scheduler"
    places = [
        "--hf-model",
        model,
        "--rl-replay-rollouts",
        str(folder / "rollouts"),
        "--rl-output-dir",
        str(folder / "run"),
    ]
    sys.argv = ["megatron-rl", "train", *places, *flags.split()]
    main()


def forget_cached_pages(folder: Path) -> None:
    """As on another node. Only Linux can."""
    for path in folder.rglob("*.distcp") if hasattr(os, "posix_fadvise") else ():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hf-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--loads", type=int, default=3, help="there is one more save than this")
    args = parser.parse_args()
    rollouts = [{"group": 0, "prompt_tokens": [5, 6], "response_tokens": [7 + n], "reward": n} for n in range(2)]
    with tempfile.TemporaryDirectory() as name:
        folder, seconds = Path(name), defaultdict(list)
        (folder / "rollouts").mkdir()
        for step in range(1, args.loads + 2):
            (folder / "rollouts" / f"iter_{step:07d}.jsonl").write_text("".join(json.dumps(r) + "\n" for r in rollouts))
            forget_cached_pages(folder)
            run = multiprocessing.get_context("spawn").Process(target=train, args=(folder, args.hf_model, step))
            run.start()
            run.join()
            if run.exitcode:
                sys.exit(run.exitcode)
        for part, value in map(json.loads, (folder / "times.jsonl").read_text().splitlines()):
            seconds[part].append(value)
        size = sum(
            path.stat().st_size for path in max((folder / "run" / "checkpoints").glob("iter_*")).glob("*.distcp")
        )
    for part, values in seconds.items():
        print(
            f"{part:9}{statistics.median(values):8.3f} s  ({min(values):.3f} to {max(values):.3f}, {len(values)} times)"
        )
    shares = [manifest / (save - manifest) for manifest, save in zip(seconds["manifest"], seconds["save"], strict=True)]
    print(
        f"{size / 1e9:.2f} GB; the manifest adds {statistics.median(shares):.2%} to a save (at most {max(shares):.2%})"
    )


if __name__ == "__main__":
    main()
