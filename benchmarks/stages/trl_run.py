"""TRL's steps on a job, written to metrics.jsonl under the names that `megatron-rl train` uses."""

import json
import time
from collections.abc import Callable
from typing import Any

from transformers import AutoTokenizer, TrainerCallback

from benchmarks.speed import trl_step
from benchmarks.speed.job import Job
from megatron_rl.device.machine import peak_memory_bytes, synchronise
from megatron_rl.device.patching import wrap


def now() -> float:
    synchronise()
    return time.perf_counter()


def main() -> None:
    job, facts = Job.given(), {}

    def timed(generate: Callable[..., Any]) -> Callable[..., Any]:
        def generating(*args: Any, **kwargs: Any) -> Any:
            started = now()
            result = generate(*args, **kwargs)
            facts["time/generate"] = now() - started
            return result

        return generating

    class Stopwatch(TrainerCallback):
        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            self._started = now()

        def on_step_end(self, args: Any, state: Any, *other: Any, **kwargs: Any) -> None:
            own = {"time/step": now() - self._started, "memory/peak_gb": peak_memory_bytes() / 1e9}
            with open("metrics.jsonl", "a") as file:
                print(json.dumps({"iteration": state.global_step, **facts, **own}), file=file)

    wrap("trl:GRPOTrainer._generate", timed)
    tokenizer = AutoTokenizer.from_pretrained(job.model, padding_side="left")
    # TRL needs a stop token. This one lies beyond the model's vocabulary, so it is never sampled.
    tokenizer.add_special_tokens({"eos_token": "<stop>", "pad_token": "t0"})
    trl_step.train(job, job.prompts * job.options["max_steps"], Stopwatch(), facts, processing_class=tokenizer)


if __name__ == "__main__":
    main()
