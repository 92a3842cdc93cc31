"""The model in training, as generators and reference servers need it: its weights, and log-probs to check theirs by."""

import math
from dataclasses import dataclass

from megatron.core.transformer import MegatronModule

from megatron_rl.device.machine import current_device
from megatron_rl.models.head import LogProbHead
from megatron_rl.packing.bins import build_bin
from megatron_rl.rollout import Rollout
from megatron_rl.runtime.passes import compute_outputs
from megatron_rl.runtime.ranks import Ranks

_TOLERANCE = {4: 1e-3, 2: 0.5, 1: 2.0}  # by bytes in a weight


@dataclass(frozen=True)
class Policy:
    chunks: list[MegatronModule]
    head: LogProbHead
    route_shape: tuple[int, int] | None
    bins_multiple: int
    ranks: Ranks

    @property
    def tolerance(self) -> float:
        """The largest gap between two models' log-probs that rounding explains."""
        config = self.chunks[0].config
        return _TOLERANCE[1 if config.fp8 and config.fp8_recipe != "delayed" else config.params_dtype.itemsize]

    @property
    def dtype_name(self) -> str:
        return str(self.chunks[0].config.params_dtype).removeprefix("torch.")

    def probe_prompt(self, max_length: int) -> list[int]:
        """A few tokens to sample after, which leave room for at least one."""
        return [token % self.head.vocab_size for token in range(7, 11)][: max_length - 1]

    def largest_gap(self, rollout: Rollout, head: LogProbHead) -> float:
        """Between a rollout's log-probs and the policy's. Every rank calls this, with the same rollout.

        It is infinite, and so fails every bound, if a log-prob is NaN or there is none to compare.
        """
        if not rollout.loss_tokens:
            return math.inf
        route_shape = None if rollout.routes is None else self.route_shape
        bin = build_bin([[rollout]], self.ranks.sharding, route_shape).to(current_device())
        outputs = compute_outputs(self.chunks, [bin] * self.bins_multiple, head.without_entropy())
        gaps = [float((logprobs - bin.generator_logprobs).abs().nan_to_num(math.inf).max()) for logprobs in outputs]
        return max(self.ranks.concatenate(gaps), default=math.inf)  # only last stages have any
