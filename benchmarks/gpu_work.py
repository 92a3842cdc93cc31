"""The work that the GPU's benchmarks give to `megatron-rl train`, and their targets. torch is imported late."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from megatron_rl.preflight.runs import Run
    from megatron_rl.preflight.workload import Size

TARGET_MFU, TARGET_BANDWIDTH_SHARE, TARGET_OVER_TRL = 0.35, 0.6, 3
WARM_UP, GROUP = 2, 8
COMMON = "--lr 1e-6 --grpo-kl-beta 0 --grpo-iterations 1 --no-save-optim --rl-export-hf-interval 0"
_SCATTER = f"{Path(__file__).resolve().parent / 'speed' / 'job.py'}:scatter"


@dataclass(frozen=True)
class FullBins:
    """Recorded rollouts, of which each group fills a bin exactly."""

    tokens: int
    count: int

    @property
    def group(self) -> tuple[int, list[int]]:
        """The lengths of its prompt and its responses."""
        prompt = self.tokens // 32
        return prompt, [(self.tokens - prompt) // GROUP + 1] * GROUP

    def write(self, folder: Path, size: "Size", steps: int) -> list[str]:
        """Returns the flags that replay them."""
        from megatron_rl.preflight.workload import write_rollouts

        write_rollouts(folder, size, [self.group] * self.count, steps)
        return [*f"--train-iters {steps} --seq-length {self.tokens} --rl-replay-rollouts".split(), str(folder)]

    def check(self, run: "Run") -> None:
        from megatron_rl.preflight.runs import RunFailed

        if {*run.metric("rl/bins")} != {self.count} or {*run.metric("rl/computed_tokens")} != {
            self.count * self.tokens
        }:
            raise RunFailed(f"the run in {run.folder} did not compute {self.count} bins of {self.tokens} tokens")


@dataclass(frozen=True)
class EvenBatch:
    """The same prompts at every step, all of one length, for a model that never stops early."""

    prompts: int
    prompt_tokens: int
    new_tokens: int
    bin_tokens: int

    @property
    def requests(self) -> int:
        return self.prompts * GROUP

    def texts(self, size: "Size") -> list[str]:
        from megatron_rl.preflight.task import random_text

        return [
            random_text(row, size.vocabulary, self.prompt_tokens, self.prompt_tokens) for row in range(self.prompts)
        ]

    def write(self, folder: Path, size: "Size", steps: int) -> list[str]:
        """Returns the flags that train on them."""
        from megatron_rl.preflight.workload import write_task

        lengths = {"shortest": self.prompt_tokens, "longest": self.prompt_tokens}
        task = write_task(folder, size, **lengths, rows=self.prompts, rewards=[_SCATTER])
        flags = f"""
            --train-iters {steps} --grpo-prompts-per-step {self.prompts} --grpo-group-size {GROUP}
            --rl-max-new-tokens {self.new_tokens} --seq-length {self.bin_tokens}
            --inference-max-seq-length {self.prompt_tokens + self.new_tokens} --rl-reward-workers 1"""
        return [*flags.split(), "--langrl-env-config", str(task)]

    def check(self, lengths: list[float]) -> None:
        """`lengths` are each step's mean."""
        from megatron_rl.preflight.runs import RunFailed

        if {*lengths} != {self.new_tokens}:
            raise RunFailed(f"every response should have {self.new_tokens} tokens, but the steps' means are {lengths}")
