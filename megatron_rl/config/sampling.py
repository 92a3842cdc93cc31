"""From the flags to how responses are sampled, and how far ahead of training."""

import math

from megatron_rl.config.flags import Flags
from megatron_rl.generation.protocol import Sampling
from megatron_rl.rollouts.buffer import Lag


def sampling_of(flags: Flags) -> Sampling:
    return Sampling(flags.rl_default_temperature, max(flags.rl_default_top_k, 0), flags.rl_default_top_p)


def logprob_temperature(flags: Flags) -> float:
    """That of the trainer's log-probs, which a generator's must match."""
    is_raw = flags.inference_dynamic_batching_logprobs_mode == "raw_logprobs"
    return 1.0 if is_raw else sampling_of(flags).logprob_temperature


def lag_of(flags: Flags, requests: int, slots: int) -> Lag:
    """A rollout batch has `requests`, and all generators together run `slots` at once."""
    batches = flags.rl_generation_lag
    if flags.rl_max_inflight_requests is not None:
        batches = flags.rl_max_inflight_requests / requests - 1
    elif batches is None:  # enough to fill every slot twice, so that one is rarely empty
        batches = max(1, math.ceil(2 * slots / requests) - 1) if flags.rl_partial_rollouts else 0
    lag = Lag(
        batches, flags.rl_submission_granularity, flags.rl_consumption_granularity, flags.rl_vllm_push_interval - 1
    )
    if lag.submission == "B" and batches != lag.ahead:
        flags.warn(
            f"whole batches are submitted, so a lag of {batches:g} acts as {lag.ahead}; "
            "pass --rl-partial-rollouts with --rl-submission-granularity G or R"
        )
    if not lag.ahead and lag.consumption == "G":
        flags.no_effect(["rl_consumption_granularity"], "without a lag above 0")
    asked = {**flags.values, **flags.typed}  # a correction that had to be switched off has its own warning
    corrects = asked["rl_inference_logprobs_is_correction"] or asked["rl_ratio_against"] == "generator"
    if (lag.ahead or lag.push_delay) and not (corrects or flags.rl_rollout_only):
        flags.warn(
            "rollouts will come from older weights, and the loss does not correct for that; pass "
            "--rl-inference-logprobs-is-correction or --rl-ratio-against generator"
        )
    return lag
