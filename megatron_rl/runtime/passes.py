"""A model's passes over bins, outside Megatron's own step: without gradients, or for an auxiliary model's loss."""

import functools
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer.module import MegatronModule
from torch import Tensor

from megatron_rl.algorithms.auxiliary import FitLoss, ResponseLoss
from megatron_rl.algorithms.tokens import Responses
from megatron_rl.models.head import Head
from megatron_rl.packing.bins import Bin
from megatron_rl.runtime.heartbeat import HEARTBEAT

OLD_OUTPUT = "old_output"


def whole(values: Tensor, bin: Bin) -> Tensor:
    """[…, this shard's targets] → […, all], so that a loss sees whole responses, however they are cut up.

    Every shard, and every bin with a piece of a response, computes its whole loss. Each passes back the gradient of its
    own tokens alone.
    """
    if bin.own_targets is None:
        return values
    everyones = values.new_zeros(*values.shape[:-1], len(bin.owners)).index_copy(-1, bin.own_targets, values.detach())
    if len(bin.owners) and bin.key_order is not None:
        dist.all_reduce(everyones, group=parallel_state.get_context_parallel_group())
    if bin.split is not None and bin.split.outputs is not None:
        everyones = bin.split.outputs.index_copy(-1, bin.split.computed, bin.computed(everyones))
    return everyones.index_copy(-1, bin.own_targets, values)


def responses_of(bin: Bin) -> Responses:
    return Responses(bin.owners, bin.lengths, bin.notes, bin.token_notes)


@torch.no_grad()
def compute_outputs(model: list[MegatronModule], bins: list[Bin], head: Head) -> list[Tensor]:
    """The head's output for each whole bin on the last pipeline stage, and an empty list on the others."""
    was_training = model[0].training
    for chunk in model:
        chunk.eval()
    outputs: list[Tensor] = _schedule(
        model, bins, head, lambda bin, output, non_loss_data: whole(output, bin), trains=False
    )
    for chunk in model:
        chunk.train(was_training)
    return outputs


def backward_response_loss(
    model: list[MegatronModule], bins: list[Bin], responses: int, head: Head, loss: ResponseLoss
) -> tuple[list[Tensor], float]:
    """Accumulate the gradient of the mean loss of all ranks' `responses`. Gives the outputs and their summed loss."""

    def loss_func(bin: Bin, output: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        values = whole(output, bin)
        losses = loss(values, responses_of(bin)) if len(bin.lengths) else values
        reported = losses if bin.split is None else losses[bin.split.first_responses]
        report = {"values": values.detach(), "loss": reported.detach().sum()}
        return losses.sum(), _share(responses, bin is bins[0], output), report

    reports: list[dict[str, Tensor]] = _schedule(model, bins, head, loss_func, trains=True)
    return [report["values"] for report in reports], sum(float(report["loss"]) for report in reports)


def backward_token_loss(
    model: list[MegatronModule], bins: list[Bin], tokens: int, head: Head, loss: FitLoss
) -> dict[str, float]:
    """Accumulate the gradient of the mean loss of all ranks' `tokens`. Gives the sums of the loss and its metrics.

    A bin that lacks the token note `OLD_OUTPUT` keeps this pass's output as that.
    """

    def loss_func(bin: Bin, output: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        values, share = whole(output, bin), _share(tokens, bin is bins[0], output)
        old = bin.token_notes.setdefault(OLD_OUTPUT, values.detach())
        if not len(bin.lengths):  # a filler bin has no tokens, but must still run backward
            return values.sum(), share, {}
        result = loss(values, old, responses_of(bin))
        sums = {
            name: bin.computed(each).float().sum() for name, each in {"loss": result.loss, **result.metrics}.items()
        }
        # Megatron scales the loss in place.
        return sums["loss"].clone(), share, {name: each.detach() for name, each in sums.items()}

    reports: list[dict[str, Tensor]] = _schedule(model, bins, head, loss_func, trains=True)
    reports = [report for report in reports if report]
    names = list(reports[0]) if reports else []
    return {name: float(torch.stack([report[name] for report in reports]).sum()) for name in names}


def _share(count: int, is_first_bin: bool, like: Tensor) -> Tensor:
    """Of the loss's denominator. As for the policy, one micro-batch on one rank brings all of it."""
    is_first = is_first_bin and parallel_state.get_data_parallel_rank(with_context_parallel=True) == 0
    return like.new_full((), count if is_first else 0, dtype=torch.int)


def _schedule[T](
    model: list[MegatronModule],
    bins: list[Bin],
    head: Head,
    finish: Callable[..., T | tuple[Tensor, Tensor, T]],
    trains: bool,
) -> list[T]:
    def step(data_iterator: Iterator[Bin], chunk: MegatronModule) -> tuple[Tensor, Callable[..., object]]:
        HEARTBEAT.beat()
        bin = next(data_iterator)
        return head(chunk, bin), functools.partial(finish, bin)

    return get_forward_backward_func()(
        forward_step_func=step,
        data_iterator=[iter(bins) for _ in model],
        model=model,
        num_microbatches=len(bins),
        seq_length=head.max_length,
        micro_batch_size=1,
        forward_only=not trains,
        collect_non_loss_data=not trains,
    )
