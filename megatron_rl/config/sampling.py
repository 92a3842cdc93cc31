"""From the sampling flags to how responses are drawn and scored."""

import argparse
import math

from megatron_rl.config.parsing import Flags
from megatron_rl.generation.protocol import Sampling
from megatron_rl.training.settings import Lag


def sampling_of(args: argparse.Namespace) -> Sampling:
    return Sampling(args.rl_default_temperature, max(args.rl_default_top_k, 0), args.rl_default_top_p)


def logprob_temperature(args: argparse.Namespace) -> float:
    """That of the trainer's log-probs, which a generator's must match."""
    is_raw = args.inference_dynamic_batching_logprobs_mode == "raw_logprobs"
    return 1.0 if is_raw else sampling_of(args).logprob_temperature


def resolve_lag(flags: Flags, requests: int, slots: int) -> Lag:
    """A collection has `requests`, and all generators together run `slots` at once. Megatron has checked the flags."""
    args = flags.args
    batches = args.rl_generation_lag
    if args.rl_max_inflight_requests is not None:
        batches = args.rl_max_inflight_requests / requests - 1
    elif batches is None:  # enough to fill every slot twice, so that one is rarely empty
        batches = max(1, math.ceil(2 * slots / requests) - 1) if args.rl_partial_rollouts else 0
    lag = Lag(batches, args.rl_submission_granularity, args.rl_consumption_granularity, args.rl_vllm_push_interval - 1)
    if lag.submission == "B" and batches != lag.ahead:
        flags.warnings.append(
            f"whole batches are submitted, so a lag of {batches:g} acts as {lag.ahead}; "
            "pass --rl-partial-rollouts with --rl-submission-granularity G or R"
        )
    if not lag.ahead:
        flags.no_effect(["rl_consumption_granularity"] * (lag.consumption == "G"), "without a lag above 0")
    asked = vars(args) | flags.typed  # a correction that had to be switched off has its own warning
    corrects = asked["rl_inference_logprobs_is_correction"] or asked["rl_ratio_against"] == "generator"
    if (lag.ahead or lag.push_delay) and not (corrects or args.rl_rollout_only):
        flags.warnings.append(
            "rollouts will come from older weights, and the loss does not correct for that; pass "
            "--rl-inference-logprobs-is-correction or --rl-ratio-against generator"
        )
    return lag
