"""Synchronous and partial rollouts on responses with long-tailed lengths: how full is the engine, and the step time.

SmolLM2-135M-Instruct is asked for stories, and each is cut at a length drawn from a log-normal distribution.
"""

import json
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from megatron_rl.envs import Agent

STEPS, LAG = 14, 4
FLAGS = f"""
    --hf-model HuggingFaceTB/SmolLM2-135M-Instruct --grpo-prompts-per-step 8 --grpo-group-size 4 --grpo-iterations 1
    --grpo-kl-beta 0 --inference-max-requests 16 --rl-max-new-tokens 96 --seq-length 1024 --train-iters {STEPS}
    --lr 1e-7 --rl-inference-logprobs-is-correction --rl-export-hf-interval 0 --no-save-optim"""
MODES = {"synchronous": "", f"lag {LAG}": f"--rl-partial-rollouts --rl-generation-lag {LAG}"}
_lengths = random.Random(0)


class Stories(Agent):
    def train_prompt(self, position, seed):
        return self.prompt(f"Tell a long story about {position} goats.", row=position)

    async def episode(self, episode):
        turn = await episode.generate(max_new_tokens=1 + int(_lengths.lognormvariate(2.3, 1.0)))
        return sum(map(ord, turn.text)) % 7


def utilisation(steps):
    busy = [line for line in steps if "throughput/engine_steps" in line]
    weights = [line["throughput/engine_steps"] for line in busy]
    return statistics.fmean([line["throughput/engine_utilisation"] for line in busy], weights)


def main():
    print("mode         slots full  without the end  step    generating  length: mean, longest  oldest token")
    for name, flags in MODES.items():
        with tempfile.TemporaryDirectory() as folder:
            (env := Path(folder, "env.yaml")).write_text(f"- agent_type: {Path(__file__).resolve()}:Stories")
            command = [sys.executable, "-m", "megatron_rl", "train", *f"{FLAGS} {flags}".split(), *sys.argv[1:]]
            places = ["--langrl-env-config", env, "--rl-output-dir", folder]
            subprocess.run([*command, *places], check=True, stdout=subprocess.DEVNULL)
            steps = list(map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines()))
        mean = {key: statistics.fmean(line[key] for line in steps) for key in ("time/step", "time/generate")}
        length = statistics.fmean(line["rl/length_mean"] for line in steps)
        longest, oldest = (max(line[key] for line in steps) for key in ("rl/length_max", "rl/staleness_max"))
        print(
            f"{name:13}{utilisation(steps):<12.1%}{utilisation(steps[:-LAG]):<17.1%}{mean['time/step']:4.1f} s  "
            f"{mean['time/generate']:4.1f} s      {length:.1f}, {longest:<17}{oldest} steps"
        )


if __name__ == "__main__":
    main()
