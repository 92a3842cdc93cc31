"""Megatron's gated delta layer, with its parameters and checkpoints, taught to branch from a state.

In training each segment of a bin starts from its parent's state. In generation a group's responses start from their
prompt's, and a turn from the one that the prefix cache kept.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from megatron.core.inference.contexts.dynamic_context import DynamicInferenceContext
from megatron.core.ssm.gated_delta_net import common, gdn
from megatron.core.transformer import TransformerConfig
from megatron.core.utils import ensure_params_ready
from torch import Tensor, nn

from megatron_rl.device import backend, delta_rule, machine
from megatron_rl.models.attention import BinParams
from megatron_rl.models.recurrent import State, advance_requests, convolve
from megatron_rl.packing.levels import Levels


def trains_by_fla(dtype: torch.dtype, is_deterministic: bool) -> bool:
    return machine.has_gpu() and dtype.itemsize == 2 and not is_deterministic and delta_rule.fla_lack() is None


class HeadNorm(nn.Module):
    """Of each head's output. It multiplies by its weight, where the model's other norms multiply by 1 + weight.

    Megatron's own treats all alike. So the weight has another name, and no such checkpoint loads as if it were ours.
    """

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.scale, self.eps = nn.Parameter(torch.ones(hidden_size, dtype=config.params_dtype)), eps

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.scale.shape, self.scale, self.eps)


class DeltaNet(gdn.GatedDeltaNet):
    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        # Without these, a refit into another tensor-parallel size would mix up the parts.
        self.in_proj.weight.partition_sizes = list(self.in_proj_split_sections)
        self.conv1d.weight.partition_sizes = list(self.in_proj_split_sections[:3])
        self._by_fla = trains_by_fla(self.config.params_dtype, self.config.deterministic_mode)

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: None,
        inference_context: DynamicInferenceContext | None = None,
        packed_seq_params: BinParams | None = None,
        *unused: object,
        **unused_too: object,
    ) -> tuple[Tensor, Tensor | None]:
        if inference_context is not None:
            return self.ssm_dynamic_inference(hidden_states, inference_context)
        assert packed_seq_params is not None
        projected, _ = self.in_proj(hidden_states)
        ensure_params_ready([self.conv1d.weight])  # an overlapped gather would wait for its module to be called
        output = self._over_bin(projected, packed_seq_params.levels(self.conv_kernel_dim - 1, machine.upload))
        return self.out_proj(self._gated(output, projected))

    def _over_bin(self, projected: Tensor, levels: Levels) -> Tensor:
        """Under context parallelism each rank takes all of the bin for some heads, as in Megatron."""
        group, sizes = self.pg_collection.cp, self.in_proj_split_sections
        exchange = {"seq_dim": 0, "head_dim": -1, "cp_group": group}
        if group.size() == 1:
            mixed, _, gates = projected.split([sum(sizes[:3]), sizes[3], sum(sizes[4:])], dim=-1)
        else:
            query, key, value, _, beta, decay = (
                x.unflatten(-1, (group.size(), -1)) for x in projected.split(sizes, -1)
            )
            by_rank = torch.cat([query, key, value, beta, decay], dim=-1).flatten(-2)
            own = common.tensor_a2a_cp2hp(by_rank, **exchange, undo_attention_load_balancing=False)
            mixed, gates = own.split([sum(sizes[:3]) // group.size(), sum(sizes[4:]) // group.size()], dim=-1)
        weight = common.get_parameter_local_cp(self.conv1d.weight, 0, group, list(sizes[:3]))
        # An embedding's gradient sums a row's readers in float32, and in a fixed order.
        extended = F.embedding(levels.with_history, F.pad(mixed[:, 0], (0, 0, 0, 1)), padding_idx=len(mixed))
        mixed = delta_rule.convolve_rows(extended, weight).index_select(0, levels.own)
        inputs = self._rule_inputs(mixed[None], gates[:, 0].index_select(0, levels.rows)[None])

        outputs, states = [], None
        by_level = (each.split([int(level.starts_on_host[-1]) for level in levels.levels], dim=1) for each in inputs)
        for level, *own_inputs in zip(levels.levels, *by_level, strict=True):
            if states is not None:
                states = F.embedding(level.parents, states.flatten(1)).unflatten(1, states.shape[1:])
            keeps = level is not levels.levels[-1]
            output, states = delta_rule.scan_level(own_inputs, level, states, keeps, self._by_fla)
            outputs.append(output[0].flatten(1).to(projected.dtype))
        output = torch.cat(outputs).index_select(0, levels.places).unsqueeze(1)
        return common.tensor_a2a_hp2cp(output, **exchange, redo_attention_load_balancing=False)

    def ssm_dynamic_inference(
        self, hidden_states: Tensor, context: DynamicInferenceContext
    ) -> tuple[Tensor, Tensor | None]:
        projected, _ = self.in_proj(hidden_states)
        layer, kernel = self.layer_number - self.pp_layer_offset, backend.current().delta_step()
        if kernel is not None:
            return self.out_proj(self._gated(self._by_kernel(kernel, projected[:, 0], layer, context), projected))
        if context.batch_dimensions.prefill_req_count:
            prompts = projected[context.batch_dimensions.decode_req_count :][: context.max_tokens, 0]
            # With these gates, a token neither decays the state nor writes to it.
            prompts[:, self._gate_columns].masked_fill_(context.prompt_states.repeats[: len(prompts), None], -torch.inf)
        output = advance_requests(context, layer, projected, self.v_dim_local_tp, self._advance)
        return self.out_proj(self._gated(output, projected))

    def _by_kernel(
        self, kernel: Callable[..., None], projected: Tensor, layer: int, context: DynamicInferenceContext
    ) -> Tensor:
        """One call for the decoding requests, and one for the prompts. Their counts are the padded ones of a graph."""
        metadata, counts = context.mamba_metadata, context.padded_batch_dimensions
        output = projected.new_zeros(len(projected), self.v_dim_local_tp)
        inputs = projected, output, [self.conv1d.weight, self.A_log, self.dt_bias], *context.mamba_states_cache(layer)
        if counts.decode_req_count:
            kernel(*inputs, metadata.batch_indices_decode, None, None, None, [])
        if counts.prefill_req_count:
            offset, kept = metadata.device_decode_prefill if counts.decode_req_count else None, []
            if metadata.intermediate_ssm_out is not None:
                states = metadata.intermediate_conv_out, metadata.intermediate_ssm_out
                kept = [metadata.intermediate_abs_positions, metadata.intermediate_real_count]
                kept += [each[context.layer_map[layer - 1]] for each in states]
            repeats = context.prompt_states.repeats
            kernel(*inputs, metadata.batch_indices_prefill, metadata.cu_seqlens, offset, repeats, kept)
        return output

    def _advance(self, projected: Tensor, state: State) -> tuple[Tensor, State]:
        mixed, gates = projected[..., : self.conv_dim_local_tp].float(), projected[..., self._gate_columns]
        mixed, window = convolve(mixed, state.window, self.conv1d.weight.float())
        output, memory = delta_rule.scan(*self._rule_inputs(mixed, gates), state=state.memory)
        return output.flatten(2), State(window, memory)

    def _rule_inputs(self, mixed: Tensor, gates: Tensor) -> list[Tensor]:
        """Queries, keys, values, the decay's logarithm and β, for the heads that this rank scans."""
        group = self.pg_collection.cp
        query, key, value = mixed.split([size // group.size() for size in self.in_proj_split_sections[:3]], dim=-1)
        beta, step = gates.float().chunk(2, dim=-1)
        rate, bias = (common.get_parameter_local_cp(each, 0, group).float() for each in (self.A_log, self.dt_bias))
        query, key = (each.unflatten(-1, (-1, self.key_head_dim)) for each in (query, key))
        value = value.unflatten(-1, (-1, self.value_head_dim))
        return [query, key, value, -rate.exp() * F.softplus(step + bias), beta.sigmoid()]

    def _gated(self, output: Tensor, projected: Tensor) -> Tensor:
        gate = projected[..., self.conv_dim_local_tp : self.conv_dim_local_tp + self.v_dim_local_tp]
        gate = gate.unflatten(-1, (-1, self.value_head_dim))
        return self._apply_gated_norm(output.to(gate.dtype).view(gate.shape), gate).flatten(2)

    @property
    def _gate_columns(self) -> slice:
        """Of β and the decay, in the projection."""
        return slice(-2 * self.num_v_heads_local_tp, None)
