"""The gated delta rule: flash-linear-attention's kernels on a GPU, and plain PyTorch elsewhere.

For each head, state_t = a_t·state_{t-1} + k_t ⊗ u_t, where u_t = β_t·(v_t − a_t·state_{t-1}ᵀ k_t) corrects what the
state holds for k_t. The output is state_tᵀ q_t / √(key size). Queries and keys are first scaled to length 1.
"""

import functools
import importlib
from importlib.util import find_spec
from types import ModuleType

import torch
import torch.nn.functional as F
from megatron.core.jit import jit_fuser
from packaging.version import Version
from torch import Tensor

from megatron_rl.device import machine
from megatron_rl.packing.levels import Level

_CHUNK = 64
_NORM_EPSILON = 1e-6
_OLDEST_FLA = Version("0.6")
"""Where Triton miscompiles its backward pass, 0.4 gives wrong gradients without a word."""


@functools.cache
def fla_lack() -> str | None:
    try:
        _fla()
    except (ImportError, RuntimeError) as error:
        return f"flash-linear-attention cannot be imported ({error!s:.100}); run: pip install flash-linear-attention"
    if Version(version := importlib.import_module("fla").__version__) < _OLDEST_FLA:
        return f"flash-linear-attention is {version}; run: pip install 'flash-linear-attention>={_OLDEST_FLA}'"
    triton = Version(importlib.import_module("triton").__version__)
    is_miscompiled = machine.capability()[0] == 9 and Version("3.4") <= triton < Version("3.7.1")
    if is_miscompiled and find_spec("tilelang") is None:
        return (
            f"Triton {triton} miscompiles flash-linear-attention's backward pass on this GPU; run: pip install tilelang"
        )
    return None


def _fla() -> ModuleType:
    return importlib.import_module("fla.ops.gated_delta_rule")


@jit_fuser
def convolve_rows(rows: Tensor, weight: Tensor) -> Tensor:
    """SiLU of the causal convolution of [rows, channels] by [channels, 1, kernel size], for each row that has enough
    before it. A GPU compiles it into one kernel."""
    size = weight.shape[2]
    taps = [rows[tap : len(rows) + 1 - size + tap].float() * weight[:, 0, tap].float() for tap in range(size)]
    return F.silu(sum(taps[1:], taps[0])).to(rows.dtype)


def scan_level(
    inputs: list[Tensor], level: Level, states: Tensor | None, keeps: bool, by_fla: bool
) -> tuple[Tensor, Tensor]:
    """`inputs` are those of `scan`, with the level's segments end to end as a batch of one. Each segment starts from
    its own of the `states`. Unless it `keeps` them, the last states may be left out. Not yet run on a GPU."""
    if by_fla:
        query, key, value, log_decay, beta = inputs
        # Only its later releases take fewer heads of keys than of values.
        query, key = (each.repeat_interleave(value.shape[2] // each.shape[2], dim=2) for each in (query, key))
        return _fla().chunk_gated_delta_rule(
            *(query, key, value),
            g=log_decay,
            beta=beta,
            initial_state=states,
            output_final_state=keeps,
            use_qk_l2norm_in_kernel=True,
            cu_seqlens=level.starts,
            cu_seqlens_cpu=level.starts_on_host,
        )
    lengths = level.starts_on_host.diff().tolist()
    segments = zip(*(each.split(lengths, dim=1) for each in inputs), strict=True)
    firsts = [None] * len(lengths) if states is None else states.split(1)
    outputs, lasts = zip(*(scan(*own, state=first) for own, first in zip(segments, firsts, strict=True)), strict=True)
    return torch.cat(outputs, dim=1), torch.cat(lasts)


def scan(*inputs: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
    """In float32, a chunk of tokens at a time. Returns the outputs, shaped like the values, and the last state.

    The inputs are queries and keys [batch, tokens, key heads, key size], values [batch, tokens, heads, value size],
    and log a and β, both [batch, tokens, heads]. The state is [batch, heads, key size, value size], or None for zeros.
    """
    query, key, value, log_decay, beta = (each.float().transpose(1, 2) for each in inputs)
    query, key = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + _NORM_EPSILON) for x in (query, key))
    query, key = (x.repeat_interleave(value.shape[1] // x.shape[1], dim=1) for x in (query * key.shape[3] ** -0.5, key))
    if state is None:
        state = value.new_zeros(*value.shape[:2], key.shape[3], value.shape[3])
    outputs = []
    chunks = (each.split(_CHUNK, dim=2) for each in (query, key, value, log_decay, beta.unsqueeze(-1)))
    for q, k, v, g, b in zip(*chunks, strict=True):
        since_start, between = g.cumsum(-1).exp().unsqueeze(-1), decays_between(g)
        written = b * (v - since_start * (k @ state))
        if k.shape[2] > 1:  # each token also corrects what the chunk's earlier ones wrote
            overlaps = b * (k @ k.mT) * between
            written = torch.linalg.solve_triangular(overlaps, written, upper=False, unitriangular=True)
        outputs.append(since_start * (q @ state) + (q @ k.mT * between) @ written)
        state = since_start[:, :, -1:] * state + (k * between[:, :, -1, :, None]).mT @ written
    return torch.cat(outputs, dim=2).transpose(1, 2), state


def decays_between(log_decay: Tensor) -> Tensor:
    """[…, t, s] is the decay over the steps in (s, t], and 0 for s > t. A difference of running sums would lose the
    small steps' digits."""
    return log_decay.unsqueeze(-1).expand(*log_decay.shape, log_decay.shape[-1]).tril(-1).cumsum(-2).exp().tril()
