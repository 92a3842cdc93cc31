"""A layer's operators on a CPU, with and without the C++ kernels, against torch's and Megatron's in float64."""

import random

import pytest
import torch
import torch.nn.functional as F
from megatron.core.models.common.embeddings.rope_utils import _apply_rotary_pos_emb_bshd

from megatron_rl.device.cpu import matmul, operators


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_same_with_gradients(actual, expected, *inputs):
    results = []
    for function, dtype in ((actual, torch.float32), (expected, torch.float64)):
        leaves = [each.detach().to(dtype).requires_grad_() for each in inputs]
        output = function(*leaves)
        with torch.no_grad():
            assert torch.equal(function(*leaves), output)
        grad = torch.arange(output.numel()).sin().view(output.shape).to(dtype)
        results.append([each.double() for each in (output, *torch.autograd.grad(output, leaves, grad))])
    torch.testing.assert_close(*results, rtol=1e-5, atol=2e-5)


def among_nans(rng, height, columns):
    """Small whole numbers, whose sums are exact, in any layout. Gives the matrix and the memory around it."""
    step, is_transposed = rng.choice([1, 1, 1, 2]), rng.random() < 0.5
    down, across = (columns, height) if is_transposed else (height, columns)
    around = torch.full((down + 2, across * step + 3), torch.nan)
    matrix = around[1:-1, 1:-2:step].random_(-4, 5)
    return matrix.T if is_transposed else matrix, around


@pytest.mark.parametrize("seed", range(3))
def test_matmuls_of_any_shape_and_layout(cpu_kernels, threads, seed):
    rng, sizes = random.Random(seed), [1, 2, 5, 6, 7, 15, 16, 17, 33, 48, 96, 97, 211]
    shapes = [rng.choices(sizes, k=3) for _ in range(40)] + [(0, 3, 3), (3, 0, 3), (3, 3, 0)]
    for height, depth, columns in [*shapes, (101, 769, 203), (96, 1601, 130), (130, 9, 8001), (700, 800, 3)]:
        (left, _), (right, _) = among_nans(rng, height, depth), among_nans(rng, depth, columns)
        total, around = among_nans(rng, height, columns)
        expected, before = (left.double() @ right.double()).float(), total.clone()
        assert torch.equal(matmul.matmul(left, right), expected)
        matmul.add_matmul(total, left, right)
        assert torch.equal(total, before + expected) and (~around.isnan()).sum() == total.numel()


def test_a_matmul_refuses_shapes_that_do_not_fit(cpu_kernels):
    with pytest.raises(RuntimeError):
        matmul.matmul(torch.ones(2, 3), torch.ones(4, 5))
    with pytest.raises(RuntimeError):
        matmul.add_matmul(torch.ones(2, 4), torch.ones(2, 3), torch.ones(3, 5))


def test_a_matmul_that_autograd_records_has_its_gradient(cpu_kernels):
    left = torch.ones(2, 3, requires_grad=True)
    matmul.matmul(left, torch.ones(3, 5)).sum().backward()
    assert left.grad.tolist() == [[5] * 3] * 2


def test_a_bias_may_be_added_in_place_as_megatrons_experts_do(cpu_kernels):
    class Linear(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: matmul.matmul(x, torch.ones(3, 4)))

    output = Linear.apply(torch.ones(2, 1, 3, requires_grad=True))
    output += 1
    assert output.tolist() == [[[4] * 4]] * 2


def test_a_row_is_rounded_alike_in_any_batch_and_on_any_threads(native, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    inputs, weight = torch.randn(150, 1000), torch.randn(333, 1000)
    whole = matmul.matmul(inputs, weight.T)
    torch.testing.assert_close(whole.double(), inputs.double() @ weight.double().T, rtol=0, atol=2e-4)
    for count, threads in ((1, 1), (32, 2), (96, 5), (150, 3)):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        assert torch.equal(matmul.matmul(inputs[:count], weight.T), whole[:count])


@pytest.mark.parametrize("shape", [(7, 1, 32), (5, 1, 3, 8), (4, 3), (90, 1, 203)])
def test_the_norm(native, threads, shape):
    x, weight = torch.randn(shape) + 1, torch.randn(shape[-1])
    x[:1] *= 1e-3  # where eps counts
    assert_same_with_gradients(
        lambda x, weight: operators.rms_norm(x, weight, 1e-2),
        lambda x, weight: F.rms_norm(x, shape[-1:], weight, 1e-2),
        x,
        weight,
    )


@pytest.mark.parametrize("columns", [slice(8, 16), slice(None, None, 3)])
def test_the_norm_of_a_strided_input_with_a_frozen_weight(native, columns):
    weight = torch.randn(8)
    assert_same_with_gradients(
        lambda x: operators.rms_norm(x[..., columns], weight, 1e-5).sum(dim=0),  # whose gradient has a stride of 0
        lambda x: F.rms_norm(x[..., columns], (8,), weight.double(), 1e-5).sum(dim=0),
        torch.randn(5, 1, 3, 24),
    )


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("rotary_dim", [42, 32, 6])
def test_rope(cpu_kernels, threads, interleaved, rotary_dim):
    angles = torch.randn(150, rotary_dim) * torch.logspace(-3, 5.5, 150)[:, None]  # the last for a million positions
    assert_same_with_gradients(
        lambda x: operators.apply_rope(x[..., 5:], angles, interleaved),
        lambda x: _apply_rotary_pos_emb_bshd(x[:, None, :, 5:], angles.double()[:, None, None], interleaved)[:, 0],
        torch.randn(150, 3, 47),
    )


@pytest.mark.parametrize("shape", [(5, 6), (200, 1, 107)])
def test_swiglu(native, threads, shape):
    gate, linear, grad = 3 * torch.randn(3, *shape)
    gate.view(-1)[:6] = torch.tensor([-1e4, -90, -80, 80, 90, 1e4])
    both = torch.cat([gate, linear], dim=-1)
    exact = both.double().requires_grad_()
    expected = F.silu(exact[..., : shape[-1]]) * exact[..., shape[-1] :]
    expected.backward(grad.double())
    torch.testing.assert_close(operators.swiglu(both), expected.detach().float(), rtol=5e-7, atol=1e-30)
    torch.testing.assert_close(operators.swiglu_gradient(grad, both), exact.grad.float(), rtol=1e-5, atol=3e-5)


@pytest.mark.parametrize("column", [0, 10])
def test_no_kernel_hides_a_nan(native, column):
    x, targets = torch.randn(2, 11), torch.tensor([1, 1])
    x[0, column] = torch.nan
    results = (
        operators.rms_norm(x, torch.ones(11), 1e-5),
        operators.swiglu(torch.cat([x, torch.ones(2, 11)], dim=1)),
        operators.logit_statistics(x, targets, 1.0, with_entropy=True).T,
        matmul.matmul(x, torch.zeros(11, 3)),
    )
    for result in results:
        assert result.isnan().any(dim=1).tolist() == [True, False]
