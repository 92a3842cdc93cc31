"""Checking that a generator's log-probs are those of the policy."""

import math
from typing import Any

from megatron_rl.device.machine import current_device
from megatron_rl.models.head import LogProbHead
from megatron_rl.packing.bins import build_bin
from megatron_rl.rollout import Rollout
from megatron_rl.runtime.passes import compute_outputs
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.training.settings import Settings

_TOLERANCE = {4: 1e-3, 2: 0.5, 1: 2.0}  # by bytes in a weight


def tolerance(policy: list[Any]) -> float:
    config = policy[0].config
    return _TOLERANCE[1 if config.fp8 and config.fp8_recipe != "delayed" else config.params_dtype.itemsize]


def dtype_name(policy: list[Any]) -> str:
    return str(policy[0].config.params_dtype).removeprefix("torch.")


def largest_gap(rollout: Rollout, policy: list[Any], head: LogProbHead, settings: Settings, ranks: Ranks) -> float:
    """Between a rollout's log-probs and the policy's. Every rank calls this, with the same rollout.

    It is infinite, and so fails every bound, if a log-prob is NaN or there is none to compare.
    """
    if not rollout.loss_tokens:
        return math.inf
    bin = build_bin([[rollout]], ranks.sharding, None if rollout.routes is None else settings.route_shape).to(
        current_device()
    )
    outputs = compute_outputs(policy, [bin] * settings.packer.bins_multiple, head.without_entropy())
    gaps = [float((logprobs - bin.generator_logprobs).abs().nan_to_num(math.inf).max()) for logprobs in outputs]
    return max((gap for own in ranks.gather(gaps) for gap in own), default=math.inf)  # only last stages have any
