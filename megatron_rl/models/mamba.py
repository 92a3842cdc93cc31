"""A hybrid's layers. Its Mamba mixers take a bin, and keep Megatron's parameters, sharding and checkpoints."""

import dataclasses
import functools

import torch
import torch.nn.functional as F
from megatron.core.extensions import transformer_engine as te
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.inference.contexts.dynamic_context import DynamicInferenceContext
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_layer_specs
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.ssm.mamba_layer import MambaLayer, MambaLayerSubmodules
from megatron.core.ssm.mamba_mixer import MambaMixer, MambaMixerSubmodules
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.identity_op import IdentityFuncOp, IdentityOp
from megatron.core.transformer.spec_utils import ModuleSpec
from torch import Tensor

from megatron_rl.device import machine
from megatron_rl.device.delta_rule import decays_between
from megatron_rl.models.attention import BinParams
from megatron_rl.models.experts import has_experts
from megatron_rl.models.recurrent import State, advance_requests, convolve
from megatron_rl.models.spec import Norm, adapt_layer

_CHUNK = 64


class BinHybridStack(HybridStack):
    """Mamba, and the two halves of a transformer layer. Chosen this late, since a dry run may lack their libraries."""

    def __init__(self, config: TransformerConfig, **kwargs: object) -> None:
        uses_te = config.transformer_impl == "transformer_engine"
        layers = HybridStackSubmodules(mamba_layer=_mamba_layer(uses_te), final_norm=te.TENorm if uses_te else Norm)
        specs = get_gpt_decoder_layer_specs(config, uses_te, qk_l2_norm=config.qk_l2_norm)
        for is_sparse, whole in dict(zip(has_experts(config), specs, strict=True)).items():
            adapt_layer(whole.submodules, config)
            layers.attention_layer = _without(whole, "pre_mlp_layernorm", "mlp", "mlp_bda")
            second_half = _without(whole, "input_layernorm", "self_attention", "self_attn_bda")
            setattr(layers, "moe_layer" if is_sparse and config.num_moe_experts else "mlp_layer", second_half)
        super().__init__(config, layers, **kwargs)


def _without(layer: ModuleSpec, norm: str, module: str, residual: str) -> ModuleSpec:
    parts = dataclasses.replace(layer.submodules, **{norm: IdentityOp, module: IdentityOp, residual: IdentityFuncOp})
    return dataclasses.replace(layer, submodules=parts)


def _mamba_layer(uses_te: bool) -> ModuleSpec:
    layer = MambaLayerSubmodules(mamba_bda=get_bias_dropout_add)
    if uses_te:
        linears = MambaMixerSubmodules(te.TELayerNormColumnParallelLinear, te.TERowParallelLinear)
    else:
        linears = MambaMixerSubmodules(ColumnParallelLinear, RowParallelLinear)
        # Checkpoints use Transformer Engine's names, and it keeps the norm inside the first linear layer.
        layer.norm, layer.sharded_state_dict_keys_map = Norm, {"norm.": "mixer.in_proj.layer_norm_"}
    layer.mixer = ModuleSpec(FusedMixer if machine.has_gpu() else TorchMixer, submodules=linears)
    return ModuleSpec(MambaLayer, submodules=layer)


class FusedMixer(MambaMixer):
    """On mamba-ssm's kernels in training, and Megatron's own in generation. Not yet run on a GPU."""

    def _ssm_training(self, projected: Tensor, packed_seq_params: BinParams, **kwargs: object) -> Tensor:
        spans = packed_seq_params.bin.layout.spans
        assert spans.key_rows is None, "the kernel starts each sequence from no state, so none can share a prompt"
        sequences = PackedSeqParams(qkv_format="thd", cu_seqlens_q=spans.query_starts, cu_seqlens_kv=spans.query_starts)
        return super()._ssm_training(projected, sequences, **kwargs)


class TorchMixer(MambaMixer):
    """In plain PyTorch and float32. It can also start each branch from the state at its fork."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, chunk_size=1, **kwargs)  # so the prefix cache may ask for the state after any token

    def _ssm_training(self, projected: Tensor, packed_seq_params: BinParams, **unused: object) -> Tensor:
        layout = packed_seq_params.bin.layout
        empty = State(*(torch.zeros(1, *shape) for shape in self.mamba_state_shapes_per_request()))
        rate = -self.A_log.float().exp()
        pieces = projected.flatten(0, 1).split(list(map(len, layout.segments)))
        outputs, after = [], list[State]()
        for piece, parent in zip(pieces, layout.parents, strict=True):
            output, state = self._advance(piece[None], empty if parent is None else after[parent], rate)
            outputs.append(output[0])
            after.append(state)
        return self._gate(torch.cat(outputs), projected)

    def ssm_dynamic_inference(
        self, hidden_states: Tensor, context: DynamicInferenceContext
    ) -> tuple[Tensor, Tensor | None]:
        advance = functools.partial(self._advance, rate=self._get_decode_A_neg_exp()[:, 0, 0])
        projected, _ = self.in_proj(hidden_states)
        layer = self.layer_number - self.pp_layer_offset
        output = advance_requests(context, layer, projected, self.d_inner_local_tp, advance)
        return self.out_proj(self._gate(output, projected))

    def _advance(self, projected: Tensor, state: State, rate: Tensor) -> tuple[Tensor, State]:
        """From [sequences, length, z x B C dt] to [sequences, length, inner size], before the gate."""
        inner, groups = self.d_inner_local_tp, self.ngroups_local_tp
        keys = groups * self.d_state
        _, mixed, dt = projected.float().split([inner, inner + 2 * keys, self.nheads_local_tp], dim=-1)
        mixed, window = convolve(mixed, state.window, self.conv1d_weight.float(), self.conv1d_bias.float())
        x, B, C = (part.unflatten(-1, (groups, -1)) for part in mixed.split([inner, keys, keys], dim=-1))
        x = x.unflatten(-1, (-1, self.headdim))
        dt = F.softplus(dt + self.dt_bias.float()).unflatten(-1, (groups, -1))
        y, memory = scan(x, dt, rate.view(groups, -1), B, C, state.memory.unflatten(1, (groups, -1)))
        return (y + x * self.D.float().view(groups, -1, 1)).flatten(2), State(window, memory.flatten(1, 2))

    def _gate(self, output: Tensor, projected: Tensor) -> Tensor:
        gate = projected[..., : self.d_inner_local_tp]
        return self.norm(output.view_as(gate), gate)


def scan(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """state_t = exp(dt_t A) state_{t-1} + dt_t x_t ⊗ B_t, and y_t = state_t C_t, a chunk of tokens at a time.

    The axes are b: batch, t and s: tokens, g: groups, h: a group's heads, p: the head dimension, n: the state's.
    x is [b t g h p], dt [b t g h], A [g h], B and C [b t g n], and the state [b g h p n].
    """
    outputs = []
    chunks = (each.split(_CHUNK, dim=1) for each in (x * dt.unsqueeze(-1), dt * A, B, C))
    for written, log_decay, keys, queries in zip(*chunks, strict=True):
        log_decay = log_decay.permute(0, 2, 3, 1)
        since_start = log_decay.cumsum(-1).exp()
        between = decays_between(log_decay)
        weights = torch.einsum("btgn,bsgn->bgts", queries, keys).unsqueeze(2) * between
        inherited = torch.einsum("btgn,bghpn->bghtp", queries, state) * since_start.unsqueeze(-1)
        written = written.permute(0, 2, 3, 1, 4)
        outputs.append((weights @ written + inherited).permute(0, 3, 1, 2, 4))
        lasting = written * between[..., -1, :, None]
        state = state * since_start[..., -1, None, None] + torch.einsum("bghsp,bsgn->bghpn", lasting, keys)
    return torch.cat(outputs, dim=1), state
