"""Mamba's recurrence, a token at a time, and a stand-in for mamba-ssm that is made of it."""

import types

import torch
import torch.nn.functional as F


def recurrence(x, dt, A, B, C, state):
    outputs = []
    for t in range(x.shape[1]):
        written = (dt[:, t, ..., None] * x[:, t])[..., None] * B[:, t, :, None, None]
        state = (dt[:, t] * A).exp()[..., None, None] * state + written
        outputs.append((state * C[:, t, :, None, None]).sum(-1))
    return torch.stack(outputs, dim=1), state


def _split_conv1d_scan(projected, weight, bias, dt_bias, A, D, headdim, ngroups, seq_idx, **unused):
    """What mamba-ssm documents for its fused kernel, for one row of packed sequences."""
    assert seq_idx.dtype == torch.int32 and seq_idx.shape == projected.shape[:2]
    inner, outputs = len(D) * headdim, []
    for own in projected.split(seq_idx.unique_consecutive(return_counts=True)[1].tolist(), dim=1):
        z, mixed, dt = own.split([inner, len(weight), len(D)], dim=-1)
        mixed = F.silu(F.conv1d(F.pad(mixed.mT, (3, 0)), weight[:, None], bias, groups=len(weight))).mT
        x = mixed[..., :inner].unflatten(-1, (ngroups, -1, headdim))
        B, C = mixed[..., inner:].unflatten(-1, (2, ngroups, -1)).unbind(2)
        y, _ = recurrence(x, F.softplus(dt + dt_bias).unflatten(-1, (ngroups, -1)), A.view(ngroups, -1), B, C, 0)
        outputs.append((y + x * D.view(ngroups, -1, 1)).flatten(2) * F.silu(z))
    return torch.cat(outputs, dim=1)


def as_on_a_gpu(has_kernels=True):
    """Takes the GPU's branches in training. It shows the layout that the kernel is given, and nothing of the kernel."""
    from megatron.core.ssm import mamba_mixer

    from megatron_rl.config import hybrid as flags
    from megatron_rl.models import mamba

    flags.machine = mamba.machine = types.SimpleNamespace(has_gpu=lambda: True, assumed=None)
    if has_kernels:
        mamba_mixer.mamba_split_conv1d_scan_combined, mamba_mixer.causal_conv1d_fn = _split_conv1d_scan, object()
        mamba_mixer._check_mamba_sequence_packing_support = lambda **unused: (True, None)
