"""Mamba-2's convolution and recurrence in plain PyTorch and float32. Both continue from a state, and return one."""

import torch
import torch.nn.functional as F
from torch import Tensor

_CHUNK = 64


def convolve(inputs: Tensor, window: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """`inputs` is [batch, length, channels], and `window` [batch, channels, kernel size]: the inputs before them."""
    joined = torch.cat([window, inputs.transpose(1, 2)], dim=2)
    (_, length, _), size = inputs.shape, window.shape[2]
    taps = (joined[:, :, tap + 1 : tap + 1 + length] * weight[:, :, tap] for tap in range(size))
    return F.silu(sum(taps, bias.unsqueeze(1))).transpose(1, 2), joined[:, :, -size:]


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
        # [t, s] sums the steps in (s, t]. A difference of running sums would lose the small ones' digits.
        length = log_decay.shape[-1]
        between = log_decay.unsqueeze(-1).expand(*log_decay.shape, length).tril(-1).cumsum(-2).exp().tril()
        weights = torch.einsum("btgn,bsgn->bgts", queries, keys).unsqueeze(2) * between
        inherited = torch.einsum("btgn,bghpn->bghtp", queries, state) * since_start.unsqueeze(-1)
        written = written.permute(0, 2, 3, 1, 4)
        outputs.append((weights @ written + inherited).permute(0, 3, 1, 2, 4))
        lasting = written * between[..., -1, :, None]
        state = state * since_start[..., -1, None, None] + torch.einsum("bghsp,bsgn->bghpn", lasting, keys)
    return torch.cat(outputs, dim=1), state
