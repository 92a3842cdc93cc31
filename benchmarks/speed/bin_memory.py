"""One training pass over one bin: the memory that it adds, and its largest tensor. Option: the bin's `tokens`."""

import contextlib
import json
import random
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.speed.contest import resident_gb
from benchmarks.speed.job import Job, end_turn
from benchmarks.speed.ours import last_step, train


class LargestNewTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        if not any(each.alias_info for each in operator._schema.returns) and operator.namespace == "aten":
            self.elements = max([self.elements, *(t.numel() for t in tree_leaves(result) if torch.is_tensor(t))])
        return result


def write_one_group(job: Job, tokens: int) -> None:
    """A fifth of the bin is the prompt. A response's last token takes no row."""
    rng, length = random.Random(0), tokens * 4 // 5 // job.group
    prompt = rng.choices(range(100), k=tokens - job.group * length)
    responses = ([member, *rng.choices(range(100), k=length)] for member in range(job.group))  # none begin alike
    rows = [{"group": 0, "prompt_tokens": prompt, "response_tokens": own, "reward": rng.random()} for own in responses]
    Path("recorded").mkdir()
    for step in (1, 2):
        Path(f"recorded/iter_{step:07d}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def main() -> None:
    job, largest, watching = Job.given(), LargestNewTensor(), contextlib.ExitStack()
    write_one_group(job, tokens := job.options["tokens"])
    resting: list[float] = []

    def before_each_step() -> None:
        watching.close()
        end_turn(**last_step(), added_gb=resident_gb("VmHWM") - sum(resting), largest_tensor=largest.elements)
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
        resting[:] = [resident_gb("VmRSS")]
        watching.enter_context(largest)

    flags = f"--rl-replay-rollouts recorded --seq-length {tokens} --grpo-kl-beta 0 --lr 1e-6 --train-iters 2"
    train(["--hf-model", job.model, *flags.split()], before_each_step)


if __name__ == "__main__":
    main()
