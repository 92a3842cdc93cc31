"""What goes into Megatron's training step: `forward_step`, `loss_func`, the batch size and the learning rate."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from megatron.core.num_microbatches_calculator import reconfigure_num_microbatches_calculator
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.transformer import MegatronModule
from megatron.core.utils import StragglerDetector
from megatron.training import get_timers
from megatron.training.callbacks import CallbackContext
from megatron.training.global_vars import get_run_config
from megatron.training.losses import build_loss_func
from torch import Tensor

from megatron_rl.algorithms import Algorithm, TokenLoss, Tokens
from megatron_rl.device.patches.optimizer import follow_flags
from megatron_rl.errors import UserError
from megatron_rl.models.divergence import DivergenceHead
from megatron_rl.models.head import LogProbHead
from megatron_rl.packing.bins import Bin
from megatron_rl.rollouts.data_cursor import Schedule
from megatron_rl.runtime.heartbeat import HEARTBEAT
from megatron_rl.runtime.passes import responses_of, whole
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.training.batches import Batch

type Loss = tuple[Tensor, Tensor, dict[str, Tensor]]

straggler_timer = StragglerDetector()  # Megatron's one instance


@dataclass(frozen=True)
class MicroBatch:
    bin: Bin
    batch: Batch
    head: LogProbHead
    algorithm: Algorithm
    ranks: Ranks
    samples: int
    """The step's nominal size, whatever the filters left: Megatron's schedules count it."""
    sums: dict[str, tuple[Tensor, int]] = field(default_factory=dict)
    """`loss_func` leaves each metric's sum and count here. The count of a scalar is 0."""
    unchecked: list[Tensor] = field(default_factory=list)
    first_batch: Batch | None = None
    """The step's first mini-batch, by whose tokens Megatron divides. None if that is `batch`."""


def forward_step(data_iterator: Iterator[MicroBatch], model: MegatronModule) -> tuple[Tensor, Callable[[Tensor], Loss]]:
    """Megatron's hook: one bin through one pipeline stage."""
    HEARTBEAT.beat()
    timer = get_timers()("batch-generator", log_level=2)
    timer.start()
    with straggler_timer(bdata=True):
        micro = next(data_iterator)
    timer.stop()
    with straggler_timer:
        output = micro.head(model, micro.bin)
    return output, functools.partial(loss_func, micro)


def loss_func(micro: MicroBatch, output: Tensor) -> Loss:
    """Megatron's hook: (summed loss, share of the denominator, the report of both).

    Megatron divides the gradient by the sum of the shares. One micro-batch brings the whole step's count,
    so the result depends neither on the packing nor on the number of ranks.
    """
    bin, totals, values = micro.bin, micro.batch.totals, whole(output, micro.bin)
    logprobs = values[0] if values.ndim == 2 else values
    entropy = values[1] if micro.head.with_entropy else None
    teacher_kl = values[2] if isinstance(micro.head, DivergenceHead) else None
    if bin.old_logprobs is None:  # the weights have not moved since the rollouts were sampled
        bin.old_logprobs = logprobs.detach().clone()
    result = counted = TokenLoss(logprobs)  # a filler bin has no tokens, but must still run backward
    if len(bin.lengths):
        others = bin.old_logprobs, bin.generator_logprobs, bin.reference_logprobs, bin.advantages
        optional = entropy, bin.teacher_logprobs, teacher_kl
        result, counted = _losses(micro, Tokens(logprobs, *others, responses_of(bin), totals, *optional))
    for name, value in counted.metrics.items():
        micro.sums[name] = value.detach().float().sum(), value.numel() if value.ndim else 0
    loss = result.loss.float().sum()
    reported = loss.detach().clone() if counted is result else counted.loss.detach().float().sum()
    first = micro.first_batch or micro.batch
    if first.totals.tokens != totals.tokens:  # another term of the loss, which is a mean over its own tokens
        loss, reported = (each * (first.totals.tokens / totals.tokens) for each in (loss, reported))
    micro.unchecked.append(reported)
    if get_run_config().rerun_state_machine.rerun_mode != "disabled":  # a rerun can be asked for only from here
        check_losses([micro])

    is_first_shard = micro.ranks.sharding.shard == 0  # all context-parallel shards compute the same loss
    counts = micro.ranks.replica == 0 and bin is first.bins[0]
    share = logprobs.new_full((), max(first.totals.tokens, 1) if counts and is_first_shard else 0, dtype=torch.int)
    report = {
        "lm loss": torch.stack([reported if is_first_shard else torch.zeros_like(loss), share]),
        "_samples_seen": logprobs.new_full((), micro.samples if counts else 0, dtype=torch.long),
    }
    return loss, share, report


def _losses(micro: MicroBatch, tokens: Tokens) -> tuple[TokenLoss, TokenLoss]:
    """(What gives the gradient, what is reported). A rollout that lies in several bins must be reported only once."""
    algorithm, bin = micro.algorithm, micro.bin
    result = algorithm.loss(tokens)
    if result.loss.shape != tokens.logprobs.shape:
        raise UserError(f"the algorithm's loss has the shape {list(result.loss.shape)}; give one number a token")
    if bin.split is None:
        return result, result
    if algorithm.is_token_wise:  # the other pieces' log-probs were not even computed
        own = TokenLoss(bin.computed(result.loss), {name: bin.computed(each) for name, each in result.metrics.items()})
        return own, own
    if not len(bin.split.first_responses):
        return result, TokenLoss(result.loss[:0])
    return result, algorithm.loss(tokens.select(bin.split.first_responses, bin.split.first_tokens))


def check_losses(micro_batches: list[MicroBatch]) -> None:
    """Megatron's checks for NaN, infinity and spikes. Each waits for the device, so they follow the last bin."""
    check = build_loss_func(get_run_config())
    for micro in micro_batches:
        while micro.unchecked:
            loss = micro.unchecked.pop()
            check(torch.ones_like(loss), loss)


def set_batch_size(global_batch_size: int, micro_batch_size: int, ranks: Ranks) -> None:
    reconfigure_num_microbatches_calculator(
        ranks.rank,
        global_batch_size=global_batch_size,
        micro_batch_size=micro_batch_size,
        data_parallel_size=ranks.replicas,
    )


def resume_schedule(context: CallbackContext, schedule: Schedule) -> None:
    """After a checkpoint is loaded, set the scheduler's clock, and with it the learning rate and weight decay."""
    config, state = get_run_config(), context.train_state
    if schedule.is_in_samples:
        config.train.train_iters, samples = schedule.iterations, state.consumed_train_samples
    else:  # as if every earlier step had had this batch size
        samples = state.iteration * schedule.batch_size
    if context.optimizer is not None:
        follow_flags(context.optimizer, config.scheduler.use_checkpoint_opt_param_scheduler)
        context.scheduler.num_steps = samples
        context.scheduler.step(0)


def warm_up_ahead(scheduler: OptimizerParamScheduler, batch_size: int) -> None:
    """During the warm-up, give this step the next one's rate."""
    if (ahead := min(batch_size, scheduler.lr_warmup_steps - scheduler.num_steps)) > 0:
        scheduler.step(ahead)  # sets the rate
        scheduler.num_steps -= ahead
