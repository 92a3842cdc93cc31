"""A second copy of the policy in a layout that suits generation, refitted by Megatron's resharding."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from megatron.core.inference.shards import build_inference_pg_collection
from megatron.core.inference.utils import InferenceMode
from megatron.core.models.gpt import GPTModel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.resharding.refit import swap_model_weights
from megatron.core.transformer import MegatronModule, TransformerConfig
from megatron.core.transformer.moe.experts import InferenceGroupedMLP
from megatron.core.utils import unwrap_model
from megatron.training.models.gpt import GPTModelConfig

from megatron_rl.device.gpu import multicast
from megatron_rl.device.machine import current_device
from megatron_rl.models.spec import layer_spec
from megatron_rl.models.weights import whole_model_name


@dataclass(frozen=True)
class InferenceLayout:
    model_config: GPTModelConfig
    refit_method: str
    refit_batch_bytes: int | None
    verifies: bool
    pipeline_before_data: bool
    """`--use-tp-pp-dp-mapping`"""


class Refittable(torch.nn.ModuleList):
    """Model chunks, with each module that owns weights labelled by its place in the whole model.

    Left to itself, Megatron's refit reads only the first virtual stage, and matches local experts by
    their number on a rank, which silently swaps experts when the expert-parallel size changes.
    """

    def __init__(self, chunks: list[GPTModel]) -> None:
        super().__init__(getattr(chunk, "adapters", chunk) for chunk in chunks)  # beside those, nothing changes
        self._chunks = chunks

    def refit_modules(self) -> Iterator[tuple[str, torch.nn.Module, ProcessGroupCollection]]:
        for chunk, changing in zip(self._chunks, self, strict=True):
            covered: set[torch.nn.Module] = set()  # a Mamba mixer has weights of its own, and modules with more
            for name, module in changing.named_modules():
                if module not in covered and next(module.parameters(recurse=False), None) is not None:
                    covered.update(module.modules())
                    pattern, numbers = whole_model_name(chunk, name)
                    yield pattern.format(*numbers), module, getattr(module, "refit_groups", chunk.pg_collection)


def _choose_collectives(config: TransformerConfig, groups: ProcessGroupCollection) -> bool:
    """Megatron's own kernels over NVLink's switch, where that joins the ranks. Returns whether it joins them all."""
    for_tensors = multicast.reaches(groups.tp)
    config.inference_disable_triton_nvls_kernels = not for_tensors
    # One kernel reduces, adds the residual, norms and gathers. Off that path the layer would lose its residual.
    config.inference_fuse_tp_communication = for_tensors and config.bf16 and not config.num_moe_experts
    has_all = for_tensors or groups.tp.size() == 1
    if config.num_moe_experts and groups.tp_ep.size() > 1:
        # Its gather takes rows of whole 8-byte words, and a token has a float32 for each of its experts.
        for_experts = config.moe_router_topk % 2 == 0 and multicast.reaches(groups.tp_ep)
        config.inference_moe_token_dispatcher_type = "nvls" if for_experts else "nccl"
        has_all &= for_experts
    return has_all


def _settle_weights(model: GPTModel) -> None:
    """Megatron stacks the experts' weights at their first use, which is too late for a store that offloads them. And
    its fused layers hold on to the next norm's weight, which may have moved to the device since."""
    with InferenceMode.active():
        for module in model.modules():
            if isinstance(module, InferenceGroupedMLP):
                module.build_inference_weights()
    if model.config.inference_fuse_tp_communication:
        model.decoder._setup_fused_tp_communication()


class InferenceModel:
    def __init__(self, layout: InferenceLayout, policy: list[MegatronModule]) -> None:
        """`policy` is empty on a rank that only generates."""
        self.layout = layout
        self._source = Refittable(unwrap_model(policy))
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
        is_optimised = config.transformer_impl == "inference_optimized"
        self.lacks_multicast = is_optimised and not _choose_collectives(config.transformer, groups)
        """Whether inference-optimised layers have to fall back on NCCL."""
        builder = config.get_builder_cls()(config)
        (self.model,) = builder.build_distributed_models(groups, wrap_with_ddp=False, device=current_device())
        self.model.requires_grad_(False).eval()
        if is_optimised:
            _settle_weights(unwrap_model(self.model))
        self.target = Refittable([unwrap_model(self.model)])
        for parameter in self.target.parameters():
            parameter.fill_(torch.nan)  # a weight that the refit misses must not pass for a trained one

    def refit(self) -> None:
        swap_model_weights(
            self._source, self.target, self.layout.refit_method, execution_batch_bytes=self.layout.refit_batch_bytes
        )
