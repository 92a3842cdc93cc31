"""From the sampling flags to how responses are drawn and scored."""

import argparse

from megatron_rl.generation.protocol import Sampling


def sampling_of(args: argparse.Namespace) -> Sampling:
    return Sampling(args.rl_default_temperature, max(args.rl_default_top_k, 0), args.rl_default_top_p)


def logprob_temperature(args: argparse.Namespace) -> float:
    """That of the trainer's log-probs, which a generator's must match."""
    is_raw = args.inference_dynamic_batching_logprobs_mode == "raw_logprobs"
    return 1.0 if is_raw else sampling_of(args).logprob_temperature
