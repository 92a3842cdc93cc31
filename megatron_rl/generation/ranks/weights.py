"""The policy's weights on their way from the training ranks to the generator ranks, by Megatron's resharding."""

import functools
from collections.abc import Callable

import torch
from megatron.core.resharding.copy_services.base import CopyService
from megatron.core.resharding.refit import get_or_create_service, swap_model_weights
from torch.distributed import ProcessGroup

from megatron_rl.device.machine import current_device, has_gpu
from megatron_rl.generation.megatron.inference_model import InferenceLayout, Refittable
from megatron_rl.generation.ranks.changes import ChangesService


class WeightLink:
    """Every rank of both sides has one. Slices go from rank to rank, and no rank gathers the model."""

    def __init__(
        self, layout: InferenceLayout, join: Callable[[str], ProcessGroup], trainers: int, sends_changes: bool
    ) -> None:
        """`join` makes a group of all ranks with a given backend, in which the generator ranks follow `trainers`."""
        self._layout, self._join, self._trainers, self._sends_changes = layout, join, trainers, sends_changes

    def send(self, policy: Refittable) -> dict[str, float]:
        self._swap(policy, None)
        share = self._service.changed_share if isinstance(self._service, ChangesService) else None
        return {} if share is None else {"throughput/changed_weights_share": share}

    def receive(self, model: Refittable) -> None:
        self._swap(None, model)

    def _swap(self, source: Refittable | None, target: Refittable | None) -> None:
        swap_model_weights(
            source,
            target,
            self._service,
            group=self._service.group,
            dst_rank_offset=self._trainers,
            execution_batch_bytes=self._layout.refit_batch_bytes,
        )

    @functools.cached_property
    def _service(self) -> CopyService:
        """Made at the first push, when both sides are ready to meet."""
        method = self._layout.refit_method
        is_on_gpus = has_gpu() and method != "gloo"
        group = self._join("nccl" if is_on_gpus else "gloo")
        service = get_or_create_service(method, group, self._layout.refit_batch_bytes)
        device = current_device() if is_on_gpus else torch.device("cpu")
        return ChangesService(service, device) if self._sends_changes else service
