"""A second copy of the policy in a layout that suits generation, refitted by Megatron's resharding."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.inference.shards import build_inference_pg_collection
from megatron.core.resharding.refit import swap_model_weights
from megatron.core.utils import unwrap_model

from megatron_rl.device.machine import current_device
from megatron_rl.models.spec import layer_spec
from megatron_rl.models.weights import whole_model_name


@dataclass(frozen=True)
class InferenceLayout:
    model_config: Any
    refit_method: str
    refit_batch_bytes: int | None
    verifies: bool
    pipeline_before_data: bool
    """`--use-tp-pp-dp-mapping`"""


class _Refittable(torch.nn.ModuleList):
    """Model chunks, with each module that owns weights labelled by its place in the whole model.

    Left to itself, Megatron's refit reads only the first virtual stage, and matches local experts by
    their number on a rank, which silently swaps experts when the expert-parallel size changes.
    """

    def __init__(self, chunks: list[Any]) -> None:
        super().__init__(getattr(chunk, "adapters", chunk) for chunk in chunks)  # beside those, nothing changes
        self._chunks = chunks

    def refit_modules(self) -> Iterator[tuple[str, Any, Any]]:
        for chunk, changing in zip(self._chunks, self, strict=True):
            covered: set[Any] = set()  # a Mamba mixer has weights of its own, and modules with more
            for name, module in changing.named_modules():
                if module not in covered and next(module.parameters(recurse=False), None) is not None:
                    covered.update(module.modules())
                    pattern, numbers = whole_model_name(chunk, name)
                    yield pattern.format(*numbers), module, chunk.pg_collection


class InferenceModel:
    def __init__(self, layout: InferenceLayout, policy: list[Any]) -> None:
        self.layout = layout
        self._source = _Refittable(unwrap_model(policy))
        config = layout.model_config
        groups = build_inference_pg_collection(
            dist.get_world_size(),
            tp_size=config.tensor_model_parallel_size,
            pp_size=config.pipeline_model_parallel_size,
            cp_size=1,
            ep_size=config.expert_model_parallel_size,
            expt_tp_size=config.expert_tensor_parallel_size,
            use_tp_pp_dp_mapping=layout.pipeline_before_data,
        )
        config.transformer_layer_spec = functools.partial(layer_spec, pp_rank=groups.pp.rank())
        builder = config.get_builder_cls()(config)
        (self.model,) = builder.build_distributed_models(groups, wrap_with_ddp=False, device=current_device())
        self.model.requires_grad_(False).eval()
        self._target = _Refittable([unwrap_model(self.model)])
        for parameter in self._target.parameters():
            parameter.fill_(torch.nan)  # a weight that the refit misses must not pass for a trained one

    def refit(self) -> None:
        swap_model_weights(
            self._source, self._target, self.layout.refit_method, execution_batch_bytes=self.layout.refit_batch_bytes
        )
