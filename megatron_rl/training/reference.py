"""The frozen reference: beside the policy, in host memory between uses, on vLLM servers, or the policy unadapted."""

import contextlib
import functools
from dataclasses import dataclass

import numpy as np
import torch
from megatron.core.transformer import MegatronModule
from torch import Tensor

from megatron_rl.device.machine import current_device
from megatron_rl.errors import UserError
from megatron_rl.generation.vllm.scoring import RemoteScorer
from megatron_rl.models.head import LogProbHead
from megatron_rl.models.lora import adapters_off
from megatron_rl.rollout import Rollout
from megatron_rl.rollouts.policy import Policy
from megatron_rl.runtime.heartbeat import HEARTBEAT
from megatron_rl.runtime.passes import compute_outputs
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.training.batches import Batch, Reference
from megatron_rl.training.model_source import ModelSource


@dataclass(frozen=True)
class LocalSource:
    model: ModelSource
    offloads: bool

    def build(self, policy: Policy, cleanup: contextlib.ExitStack) -> Reference:
        return LocalReference(self.model.build(policy.chunks), self.offloads, current_device()).logprobs


@dataclass(frozen=True)
class RemoteSource:
    urls: tuple[str, ...]
    name: str | None
    """None for the starting policy, under any name."""
    max_length: int
    timeout: float
    is_the_policy: bool
    """Whether it should equal the policy now, as the starting policy does before the first step."""

    def build(self, policy: Policy, cleanup: contextlib.ExitStack) -> Reference:
        ranks, head = policy.ranks, policy.head.plain()
        scorer = RemoteScorer(self.urls, self.name, self.timeout, HEARTBEAT.beat)
        cleanup.callback(scorer.close)
        tokens = [token % head.vocab_size for token in range(7, 7 + self.max_length)]
        for server in scorer.servers:
            # At full length, so that a server with too little room says so now.
            mine = scorer.logprobs([Rollout(tokens[:1], tokens[1:])], server) if ranks.rank == 0 else []
            logprobs = ranks.gather([own[:16].tolist() for own in mine])[0][0]
            probe = Rollout(tokens[:1], tokens[1:17], logprobs=logprobs)
            if self.is_the_policy and (gap := policy.largest_gap(probe, head)) > policy.tolerance:
                raise UserError(
                    f"log-probs on {server.url} are {gap:.3g} off the starting policy's; start it on that model with "
                    f"--dtype {policy.dtype_name}, or name the model that it serves in --rl-reference-model"
                )
        return functools.partial(_remote_logprobs, scorer, ranks)


class WithoutAdapters:
    def build(self, policy: Policy, cleanup: contextlib.ExitStack) -> Reference:
        def logprobs(batches: list[Batch], head: LogProbHead) -> list[list[Tensor]]:
            with adapters_off(policy.chunks):
                return [compute_outputs(policy.chunks, batch.bins, head) for batch in batches]

        return logprobs


type ReferenceSource = LocalSource | RemoteSource | WithoutAdapters


class LocalReference:
    """Offloading has not yet run on a GPU. The weights never change, so nothing is copied back."""

    def __init__(self, model: list[MegatronModule], offloads: bool, device: torch.device) -> None:
        self._model, self._device = model, device
        parameters = [parameter for chunk in model for parameter in chunk.parameters()] if offloads else []
        self._on_host = [(each, each.data.cpu().pin_memory() if each.is_cuda else each.data) for each in parameters]
        self._leave_device()

    def logprobs(self, batches: list[Batch], head: LogProbHead) -> list[list[Tensor]]:
        for parameter, host in self._on_host:
            parameter.data = host.to(self._device, non_blocking=True, copy=True)
        outputs = [compute_outputs(self._model, batch.bins, head) for batch in batches]
        self._leave_device()
        return outputs

    def _leave_device(self) -> None:
        for parameter, host in self._on_host:
            parameter.data = host


def _remote_logprobs(scorer: RemoteScorer, ranks: Ranks, batches: list[Batch], head: LogProbHead) -> list[list[Tensor]]:
    """Each replica's first rank asks for its rollouts, and tells the others."""
    assert head.temperature == 1
    rollouts = [rollout for batch in batches for bin in batch.rollouts for rollout in bin]
    distinct = {id(rollout): rollout for rollout in rollouts}  # one in several pieces is scored once
    asked = {ranks.replica: scorer.logprobs([*distinct.values()])} if ranks.leads_replica else {}
    scores = dict(zip(distinct, ranks.exchange(asked), strict=True))

    def of_bin(own: list[Rollout]) -> Tensor:
        parts = [np.empty(0, np.float32), *(scores[id(rollout)] for rollout in own)]
        return torch.from_numpy(np.concatenate(parts)).to(current_device())

    return [list(map(of_bin, batch.rollouts)) for batch in batches]
