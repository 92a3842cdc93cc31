"""Generator ranks beside synchronous training on the same two cores, and how many bf16 weights a step changes.

python -m benchmarks.generator_ranks [tools] [no-tools] [changes]
"""

import argparse
import asyncio
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from megatron_rl.envs import Agent, Episode
from megatron_rl.rollout import Prompt

ROOT = Path(__file__).parents[1]
TURNS, NEW_TOKENS = 3, 8
LAG = 4
"""So that the rollout batches in flight last as long as the longest episode."""
TOOL_MU, TOOL_SIGMA, LONGEST_TOOL_SECONDS = 0.0, 1.0, 30.0
"""A call takes a log-normal time with a median of 1 s, and one in a hundred takes over 10 s."""
FLAGS = """
    --hf-model HuggingFaceTB/SmolLM2-135M-Instruct --grpo-prompts-per-step 4 --grpo-group-size 4 --grpo-iterations 1
    --grpo-kl-beta 0 --seq-length 1024 --inference-max-seq-length 256 --lr 1e-6 --rl-inference-logprobs-is-correction
    --rl-export-hf-interval 0 --no-save-optim"""
AHEAD = f"--rl-partial-rollouts --rl-generation-lag {LAG}"
MODES = {
    "synchronous, one rank of two threads": (1, ""),
    f"the same with lag {LAG}": (1, AHEAD),
    f"a generator rank, lag {LAG}": (2, f"{AHEAD} --rl-generator-ranks 1"),
}

type Steps = list[dict[str, float]]


class WithoutTools(Agent):
    def train_prompt(self, position: int, seed: int) -> Prompt:
        return self.prompt(f"Tell a long story about {position} goats.", row=position)

    async def episode(self, episode: Episode) -> float:
        turn = await episode.generate(max_new_tokens=NEW_TOKENS)
        for _ in range(TURNS - 1):
            await self.tool(f"{episode.prompt.row} {turn.text}")
            episode.reply("Go on.")
            turn = await episode.generate(max_new_tokens=NEW_TOKENS)
        return sum(map(ord, turn.text)) % 7

    async def tool(self, query: str) -> None:
        """Returns at once."""


class WithTools(WithoutTools):
    async def tool(self, query: str) -> None:
        """It waits, as for another machine, and takes no core."""
        await asyncio.sleep(min(random.Random(query).lognormvariate(TOOL_MU, TOOL_SIGMA), LONGEST_TOOL_SECONDS))


def train(agent: type[Agent], ranks: int, flags: str) -> Steps:
    """With two threads in all."""
    with tempfile.TemporaryDirectory() as folder:
        (env := Path(folder, "env.yaml")).write_text(f"- agent_type: {Path(__file__).resolve()}:{agent.__name__}")
        words = [*f"{FLAGS} {flags}".split(), "--langrl-env-config", str(env), "--rl-output-dir", folder]
        command = [str(ROOT / "launch" / "local.sh"), sys.executable, "-m", "megatron_rl", "train", *words]
        variables = os.environ | {"RANKS": str(ranks), "OMP_NUM_THREADS": str(2 // ranks)}
        subprocess.run(command, env=variables, check=True, stdout=subprocess.DEVNULL)
        return list(map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines()))


def compare(agent: type[Agent], steps: int) -> None:
    """The first steps fill the lag and the last ones drain it, so neither are counted."""
    print(f"{agent.__name__:40}step     speed  trainer idle  generator idle")
    baseline = None
    for name, (ranks, flags) in MODES.items():
        steady = train(agent, ranks, f"{flags} --train-iters {steps + 2 * LAG}")[LAG:-LAG]
        seconds = [line["time/step"] for line in steady]
        mean = statistics.fmean(seconds)
        baseline = baseline or mean
        idle = [
            f"{statistics.fmean([line[key] for line in steady], seconds):<14.0%}"
            for key in ("throughput/trainer_idle_share", "throughput/generator_idle_share")
            if key in steady[0]
        ]
        print(f"{name:40}{mean:4.1f} s   {baseline / mean:.2f}×  {''.join(idle)}", flush=True)


def changes(steps: int) -> None:
    for rate in ("1e-6", "1e-5"):
        flags = f"--rl-generator-ranks 1 --bf16 --lr {rate} --lr-decay-style constant --train-iters {steps + 1}"
        flags += " --grpo-prompts-per-step 2"
        shares = [line["throughput/changed_weights_share"] for line in train(WithoutTools, 2, flags)[1:]]
        print(f"learning rate {rate}: each step changed {', '.join(f'{share:.1%}' for share in shares)}", flush=True)


def main() -> None:
    parts = {
        "tools": lambda steps: compare(WithTools, steps),
        "no-tools": lambda steps: compare(WithoutTools, steps),
        "changes": changes,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=parts, help="default: all")
    parser.add_argument("--steps", type=int, default=8, help="those that are counted")
    args = parser.parse_args()
    for name in args.parts or parts:
        parts[name](args.steps)


if __name__ == "__main__":
    main()
