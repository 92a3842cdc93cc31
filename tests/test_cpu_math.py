"""The CPU's own forms of a layer's operators, against torch's and Megatron's in float64."""

import pytest
import torch
import torch.nn.functional as F
from megatron.core.models.common.embeddings.rope_utils import _apply_rotary_pos_emb_bshd

from megatron_rl.device import cpu_math


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_same_with_gradients(actual, expected, *inputs):
    results = []
    for function, dtype in ((actual, torch.float32), (expected, torch.float64)):
        leaves = [each.detach().to(dtype).requires_grad_() for each in inputs]
        output = function(*leaves)
        grad = torch.arange(output.numel()).sin().view(output.shape).to(dtype)
        results.append([each.double() for each in (output, *torch.autograd.grad(output, leaves, grad))])
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("shape", [(7, 1, 32), (5, 1, 3, 8), (0, 1, 8)])
def test_the_norm(shape):
    x, weight = torch.randn(shape) + 1, torch.randn(shape[-1])
    x[:1] *= 1e-3  # where eps counts
    assert_same_with_gradients(
        lambda x, weight: cpu_math.RMSNorm.apply(x, weight, 1e-2),
        lambda x, weight: F.rms_norm(x, shape[-1:], weight, 1e-2),
        x,
        weight,
    )


def test_the_norm_of_a_strided_input_with_a_frozen_weight():
    weight = torch.randn(8)
    assert_same_with_gradients(
        lambda x: cpu_math.RMSNorm.apply(x[..., 8:16], weight, 1e-5),
        lambda x: F.rms_norm(x[..., 8:16], (8,), weight.double(), 1e-5),
        torch.randn(5, 1, 3, 24),
    )


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("width", [16, 8])
def test_the_rotation(interleaved, width):
    angles = 10 * torch.randn(6, width)
    assert_same_with_gradients(
        lambda x: cpu_math.rotate(x, angles, interleaved),
        lambda x: _apply_rotary_pos_emb_bshd(x[:, None], angles.double()[:, None, None], interleaved)[:, 0],
        torch.randn(6, 3, 16),
    )


def test_swiglu():
    both, grad = (3 * torch.randn(5, 12)).requires_grad_(), torch.randn(5, 6)
    expected = F.silu(both[:, :6]) * both[:, 6:]
    expected.backward(grad)
    torch.testing.assert_close(cpu_math.swiglu(both.detach()), expected.detach())
    torch.testing.assert_close(cpu_math.swiglu_gradient(grad, both.detach()), both.grad)
