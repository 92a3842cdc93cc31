"""The gated delta rule, a token at a time, and stand-ins for the GPU's kernels that are made of it."""

import sys
import types

import torch
import torch.nn.functional as F


def recurrence(query, key, value, log_decay, beta, memory):
    """Of one sequence: queries and keys are [tokens, key heads, size], and the memory [heads, key size, value size]."""
    query, key = (
        (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt()).repeat_interleave(len(memory) // x.shape[1], dim=1)
        for x in (query, key)
    )
    outputs = []
    for q, k, v, g, b in zip(query, key, value, log_decay, beta, strict=True):
        memory = memory * g.exp()[:, None, None]
        memory = memory + k[:, :, None] * (b[:, None] * (v - torch.einsum("hkv,hk->hv", memory, k)))[:, None]
        outputs.append(torch.einsum("hkv,hk->hv", memory, q) / q.shape[1] ** 0.5)
    return torch.stack(outputs), memory


def step(projected, output, weights, windows, memories, slots, starts, offset, repeats, kept):
    """What `delta_step` documents."""
    (conv_weight, log_rate, bias), (_, heads, key_size, value_size) = (w.double() for w in weights), memories.shape
    channels, base = windows.shape[1], 0 if offset is None else int(offset[0])
    places = kept[0][: int(kept[1])].tolist() if kept else []
    bounds = range(len(slots) + 1) if starts is None else starts.tolist()
    for request, slot in enumerate(slots.tolist()):
        if slot < 0:
            continue
        window, memory = windows[slot].double(), memories[slot].double()
        for token in range(bounds[request], bounds[request + 1]):
            if token in places:
                kept[2][places.index(token)], kept[3][places.index(token)] = window, memory
            row = projected[base + token].double()
            window = torch.cat([window[:, 1:], row[:channels, None]], dim=1)
            mixed = F.silu((window * conv_weight[:, 0]).sum(1)).to(projected.dtype).double()
            query, key = mixed[: -heads * value_size].view(2, 1, -1, key_size)
            gates = torch.stack([-log_rate.exp() * F.softplus(row[-heads:] + bias), row[-2 * heads : -heads].sigmoid()])
            if repeats is not None and repeats[token]:
                gates.zero_()
            value = mixed[-heads * value_size :].view(1, heads, -1)
            result, memory = recurrence(query, key, value, *gates[:, None], memory)
            output[base + token] = result.flatten()
        windows[slot], memories[slot] = window, memory


def _chunk_rule(q, k, v, *, g, beta, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens, **host):
    """What flash-linear-attention documents. with_fla.py holds the real one against the same rule."""
    assert use_qk_l2norm_in_kernel and len(q) == 1 and q.shape[2] == v.shape[2] and cu_seqlens.dtype == torch.long
    sequences = list(zip(*(x[0].split(cu_seqlens.diff().tolist()) for x in (q, k, v, g, beta)), strict=True))
    zeros = q.new_zeros(len(sequences), v.shape[2], k.shape[3], v.shape[3])
    firsts = zeros if initial_state is None else initial_state
    outputs, lasts = zip(*(recurrence(*own, first) for own, first in zip(sequences, firsts, strict=True)), strict=True)
    return torch.cat(outputs)[None], torch.stack(lasts) if output_final_state else None


def with_fla():
    """Training takes flash-linear-attention's branch, in float32 too."""
    from megatron_rl.device import delta_rule
    from megatron_rl.models import delta_net

    sys.modules["fla.ops.gated_delta_rule"] = types.SimpleNamespace(chunk_gated_delta_rule=_chunk_rule)
    delta_rule.fla_lack = lambda: None
    delta_net.trains_by_fla = lambda *args: True
