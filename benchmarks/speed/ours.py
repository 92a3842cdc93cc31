"""The real `train` command, paused before each step.

Options: more `flags`, a `reward`, `stop` words, a saving to do `without`.
"""

import json
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.speed.job import Job, end_turn
from benchmarks.speed.savings import BIN_TOKENS, SAVINGS
from megatron_rl.device.patching import nothing, wrap


def train(arguments: list[str], before_each_step: Callable[[], None], patch: Callable[[], None] = nothing) -> None:
    import train_rl

    def paused(step: Callable[..., Any]) -> Callable[..., Any]:
        def stepping(*args: Any, **kwargs: Any) -> Any:
            before_each_step()
            return step(*args, **kwargs)

        return stepping

    def with_patches(connect: Callable[..., Any]) -> Callable[..., Any]:
        def connecting(*args: Any) -> Any:  # they import torch and Megatron, which any earlier would change the start
            from megatron_rl.device.patches.startup import without_a_compiler

            with without_a_compiler():
                patch()
                wrap("megatron_rl.training.trainer:Trainer.next_train_iterator", paused)
            return connect(*args)

        return connecting

    wrap("megatron_rl.runtime.launch:Launch.connect", with_patches)
    sys.argv = ["train_rl.py", "--rl-output-dir", "run", "--grpo-iterations", "1", *arguments]
    train_rl.main()


def arguments(job: Job) -> list[str]:
    Path("prompts.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in job.prompts))
    reward = f"{Path(__file__).with_name('job.py')}:{job.options.get('reward', 'scatter')}"
    settings = {"dataset": "prompts.jsonl", "rewards": [reward]}
    if "stop" in job.options:
        settings["stop"] = job.options["stop"]
    Path("env.yaml").write_text(json.dumps([{"agent_type": "DatasetAgent", "agent_args": settings}]))
    flags = f"""
        --langrl-env-config env.yaml --grpo-prompts-per-step {len(job.prompts)} --grpo-group-size {job.group}
        --rl-max-new-tokens {job.new_tokens} --grpo-kl-beta {job.beta} --seq-length {BIN_TOKENS} --lr 1e-6
        --train-iters 1000 {job.options.get("flags", "")}"""
    return ["--hf-model", job.model, *flags.split()]


def last_step() -> dict[str, float]:
    """Its metrics, and a checksum of what it sampled."""
    if not (files := sorted(Path("run/rollouts").glob("*.jsonl"))):
        return {}
    samples = [json.loads(line)["response_tokens"] for line in files[-1].read_bytes().splitlines()]
    metrics = json.loads(Path("run/metrics.jsonl").read_bytes().splitlines()[-1])
    return metrics | {"samples": zlib.crc32(str(samples).encode())}


def main() -> None:
    job = Job.given()
    patch = SAVINGS[job.options["without"]].patch if "without" in job.options else nothing
    train(arguments(job), lambda: end_turn(**last_step()), patch)


if __name__ == "__main__":
    main()
