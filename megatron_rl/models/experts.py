"""Megatron's mixture-of-experts layer, taught bins of unequal length and the routes that generation chose."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import mark_keep_in_fp32
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.moe.router_replay import RouterReplayAction
from torch import Tensor

from megatron_rl.models.attention import BinParams


class BinMoELayer(MoELayer):
    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        if self.router.expert_bias is not None:
            mark_keep_in_fp32(self.router.expert_bias)  # Megatron would round it to bf16, and then widen it again
        if self.config.add_bias_linear:
            # A local expert adds its last bias in place to a view that autograd protects, and would raise.
            for expert in getattr(self.experts, "local_experts", ()):
                expert.linear_fc2.register_forward_hook(lambda _, inputs, result: (result[0].clone(), result[1]))
                # Megatron would sum its gradient over attention's tensor ranks, which hold copies or other experts.
                expert.linear_fc2.bias.sequence_parallel = False

    def forward(
        self, hidden_states: Tensor, packed_seq_params: BinParams | None = None, **kwargs: object
    ) -> tuple[Tensor, Tensor | None]:
        rows = len(hidden_states)
        padding = self._padding(hidden_states)
        if self.router.router_replay is not None and packed_seq_params is not None:
            # The routes travel with the bin, so pipelining and recomputation cannot mix them up.
            assert packed_seq_params.bin.routes is not None
            earlier_expert_layers = sum(has_experts(self.config)[: self.layer_number - 1])
            routes = packed_seq_params.bin.routes[:, earlier_expert_layers]
            if self.config.sequence_parallel:
                routes = routes.chunk(self.attn_tp_group.size())[self.attn_tp_group.rank()]
            self.router.router_replay.set_router_replay_action(RouterReplayAction.REPLAY_FORWARD)
            kwargs["replay_topk_idx"] = torch.cat([routes, routes[:1].expand(padding, -1)]).long()
        if not padding:
            return super().forward(hidden_states, **kwargs)
        output, bias = super().forward(F.pad(hidden_states, (0, 0, 0, 0, 0, padding)), **kwargs)
        return output[:rows], bias

    def _padding(self, hidden_states: Tensor) -> int:
        """The all-gather dispatcher needs equally many rows from every rank that shares the experts."""
        group = self.token_dispatcher.tp_ep_group
        if self.config.moe_token_dispatcher_type != "allgather" or group.size() == 1:
            return 0
        longest = hidden_states.new_full((), len(hidden_states), dtype=torch.long)
        dist.all_reduce(longest, dist.ReduceOp.MAX, group=group)
        return int(longest) - len(hidden_states)


def has_experts(config: TransformerConfig) -> list[bool]:
    """For each layer of the whole model."""
    pattern = config.moe_layer_freq
    if isinstance(pattern, int):
        return [layer % pattern == 0 for layer in range(config.num_layers)]
    return list(map(bool, pattern))
