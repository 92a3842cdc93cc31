"""`forward_step` and `loss_func`, and the same forward pass without a loss."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.utils import StragglerDetector
from megatron.training import get_timers
from megatron.training.global_vars import get_run_config
from megatron.training.losses import build_loss_func
from torch import Tensor

from megatron_rl.algorithms.protocol import Algorithm, Tokens
from megatron_rl.models.head import LogProbHead
from megatron_rl.packing.bins import Bin
from megatron_rl.training.batches import Batch

straggler_timer = StragglerDetector()  # Megatron's one instance


@dataclass(frozen=True)
class MicroBatch:
    bin: Bin
    batch: Batch
    head: LogProbHead
    algorithm: Algorithm
    counts_tokens: bool
    """True for one micro-batch of the step, over all data- and context-parallel ranks."""
    counts_samples: bool
    """True for one over all data-parallel ranks."""
    sums: dict[str, Tensor]
    """`loss_func` leaves each metric's sum here."""


def forward_step(data_iterator: Iterator[MicroBatch], model: Any) -> tuple[Tensor, Callable[..., Any]]:
    """Megatron's hook: one bin through one pipeline stage."""
    timer = get_timers()("batch-generator", log_level=2)
    timer.start()
    with straggler_timer(bdata=True):
        micro = next(data_iterator)
    timer.stop()
    with straggler_timer:
        output = micro.head(model, micro.bin)
    return output, functools.partial(loss_func, micro)


def loss_func(micro: MicroBatch, logprobs: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """Megatron's hook: (summed loss, share of the denominator, metrics as (sum, count) pairs).

    Megatron divides the gradient by the sum of the shares. One micro-batch brings the whole step's count,
    so the result depends neither on the packing nor on the number of ranks.
    """
    bin, batch = micro.bin, micro.batch
    if bin.old_logprobs is None:  # the weights have not moved since the collection
        bin.old_logprobs = logprobs.detach().clone()
    result = micro.algorithm.loss(
        Tokens(logprobs, bin.old_logprobs, bin.generator_logprobs, bin.reference_logprobs, bin.advantages)
    )
    # Megatron's own sum, for its NaN, infinity and spiky-loss checks.
    loss, _, _ = build_loss_func(get_run_config())(torch.ones_like(result.loss), result.loss)

    def share(count: int) -> Tensor:
        return logprobs.new_full((), max(count, 1) * micro.counts_tokens, dtype=torch.int)

    micro.sums.update({name: values.detach().float().sum() for name, values in result.metrics.items()})
    report = {name: torch.stack([total, share(batch.computed_loss_tokens)]) for name, total in micro.sums.items()}
    report["lm loss"] = torch.stack([loss.detach(), share(batch.loss_tokens)])
    report["_samples_seen"] = logprobs.new_full((), batch.rollouts * micro.counts_samples, dtype=torch.long)
    return loss, share(batch.loss_tokens), report


@torch.no_grad()
def compute_logprobs(model: list[Any], bins: list[Bin], head: LogProbHead) -> list[Tensor]:
    """Each bin's log-probs on the last pipeline stage, and an empty list on the others."""

    def step(data_iterator: Iterator[Bin], chunk: Any) -> tuple[Tensor, Callable[..., Tensor]]:
        return head(chunk, next(data_iterator)), lambda logprobs, non_loss_data: logprobs

    was_training = model[0].training
    for chunk in model:
        chunk.eval()
    logprobs = get_forward_backward_func()(
        forward_step_func=step,
        data_iterator=[iter(bins) for _ in model],
        model=model,
        num_microbatches=len(bins),
        seq_length=head.max_length,
        micro_batch_size=1,
        forward_only=True,
        collect_non_loss_data=True,
    )
    for chunk in model:
        chunk.train(was_training)
    return logprobs
