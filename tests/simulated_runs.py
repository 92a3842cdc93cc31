"""The metrics of long runs, drawn as a run draws them: prompts of unequal difficulty, and groups of right or wrong."""

import math
import random
from statistics import fmean

from megatron_rl.diagnosis.run import Diagnosis


def simulated(seed, steps, prompts=32, group_size=8, skill=None, scale=1.0, offset=0.0):
    """`skill` gives the log-odds of a right answer by step. By default it rises and levels off. It wanders."""
    rng, wander, peak = random.Random(seed), [0.0] * 3, 0.0
    skill = skill or (lambda step: -1.5 + 2.2 * (1 - math.exp(-4 * step / steps)))
    noise = 1 / math.sqrt(prompts)

    def chance(step):
        return 1 / (1 + math.exp(-skill(step) - wander[0] - rng.gauss(0, 1.2)))

    for step in range(1, steps + 1):
        wander, done = [0.9 * each + rng.gauss(0, 0.03) for each in wander], 1 - math.exp(-4 * step / steps)
        rights = [rng.binomialvariate(group_size, chance(step)) for _ in range(prompts)]
        right, constant = fmean(rights) / group_size, fmean(each in (0, group_size) for each in rights)
        held = 30 + 0.5 * math.log(step) + rng.uniform(0, 0.3)
        peak, calls = max(peak, held + 20 + rng.uniform(0, 5)), 2 * prompts
        line = {
            "iteration": step,
            "rl/reward_mean": offset + scale * right,
            "rl/reward_std": scale * math.sqrt(right * (1 - right)),
            "rl/correct_share": right,
            "rl/constant_group_share": constant,
            "rl/length_mean": 500 * (1 + 3 * done) * rng.lognormvariate(wander[1], 0.5 * noise),
            "rl/cut_off_share": rng.binomialvariate(prompts, 0.02 + 0.1 * done) / prompts,
            "rl/entropy": (1 - 0.8 * done) * rng.lognormvariate(wander[2], 0.4 * noise),
            "rl/logprob_mismatch_mean": 0.012 * rng.lognormvariate(0, 0.4 * noise),
            "rl/tool_calls_mean": 1.0,
            "rl/tool_errors_mean": rng.binomialvariate(calls, 0.1) / calls,
            "grad_norm": math.sqrt(1 - constant) * rng.lognormvariate(0, 0.3),
            "memory/host_gb": held,
            "memory/peak_gb": peak,
        }
        if step % 20 == 0:
            score = fmean(rng.random() < chance(step) for _ in range(128))
            radius = 1.96 * math.sqrt(score * (1 - score) / 128)
            line |= {f"eval/a/pass@1{end}": score + by for end, by in (("", 0), ("_low", -radius), ("_high", radius))}
        yield line


def diagnosed(lines):
    diagnosis = Diagnosis()
    for line in lines:
        diagnosis.add(line["iteration"], {name: value for name, value in line.items() if name != "iteration"})
    return diagnosis
