"""The tiled log-prob head against a full softmax."""

import pytest
import torch

from megatron_rl.device import backend
from megatron_rl.models import logprobs as head
from tests.test_attention import LargestTensor


@pytest.mark.parametrize("temperature", [1.0, 0.6])
@pytest.mark.parametrize("rows", [0, 1, 37])
def test_values_and_gradients_leave_out_padded_rows(monkeypatch, cpu_kernels, temperature, rows):
    monkeypatch.setattr(head, "_MIN_TILE_COLUMNS", 7)
    monkeypatch.setattr(backend.cpu, "TILE_LOGITS", 1)
    torch.manual_seed(0)
    inputs = hidden, weight = torch.randn(rows, 16, requires_grad=True), (torch.randn(128, 16) / 4).requires_grad_()
    targets, probe = torch.randint(100, (rows,)), torch.randn(rows)
    actual = head.target_logprobs(hidden, weight, targets, 100, temperature)
    expected = (hidden @ weight[:100].T / temperature).log_softmax(-1)[torch.arange(rows), targets]
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(result @ probe, inputs) for result in (actual, expected)))


@pytest.mark.parametrize("temperature", [1.0, 0.6])
@pytest.mark.parametrize("rows", [0, 37])
def test_true_entropy_and_its_gradient(monkeypatch, cpu_kernels, temperature, rows):
    monkeypatch.setattr(head, "_MIN_TILE_COLUMNS", 7)
    monkeypatch.setattr(backend.cpu, "TILE_LOGITS", 1)
    torch.manual_seed(0)
    inputs = hidden, weight = torch.randn(rows, 16, requires_grad=True), (torch.randn(128, 16) / 2).requires_grad_()
    targets, probe = torch.randint(100, (rows,)), torch.randn(2, rows)
    actual = head.target_logprobs(hidden, weight, targets, 100, temperature, with_entropy=True)
    table = (hidden.double() @ weight[:100].double().T / temperature).log_softmax(-1)
    expected = torch.stack([table[torch.arange(rows), targets], -(table.exp() * table).sum(dim=1)]).float()
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad((result * probe).sum(), inputs) for result in (actual, expected)))


def test_wide_tiles_of_large_logits_add_their_gradient_to_megatrons_buffer(cpu_kernels, threads):
    torch.manual_seed(0)
    hidden, weight = torch.randn(9, 16, requires_grad=True), (2 * torch.randn(3003, 16)).requires_grad_()
    targets, probe, weight.main_grad = torch.randint(3001, (9,)), torch.randn(2, 9), torch.ones_like(weight)
    actual = head.target_logprobs(hidden, weight, targets, 3001, 0.7, with_entropy=True)
    table = (hidden.double() @ weight[:3001].double().T / 0.7).log_softmax(-1)
    expected = torch.stack([table[torch.arange(9), targets], -(table.exp() * table).sum(dim=1)]).float()
    torch.testing.assert_close(actual, expected)
    of_hidden, of_weight = torch.autograd.grad((expected * probe).sum(), (hidden, weight))
    (actual * probe).sum().backward()
    total = weight.main_grad.add_(weight.grad)  # as Megatron's hook does
    torch.testing.assert_close((hidden.grad, total), (of_hidden, of_weight + 1), rtol=1e-5, atol=5e-5)
    assert weight.grad.is_sparse


@pytest.fixture
def float32_sums(monkeypatch):
    """A GPU's matmuls of bfloat16 into float32. A CPU gets kernels for them, under PyTorch's own schemas."""
    if torch.cuda.is_available():
        yield "cuda"
        return

    def add(total, left, right, out_dtype, *, out):
        assert out is total and total.dtype == out_dtype == torch.float32 and left.dtype == right.dtype
        return out.addmm_(left.float(), right.float())

    monkeypatch.setattr(backend, "of", lambda tensor: backend.gpu)
    for name in ("logit_statistics", "logit_gradient"):
        monkeypatch.setattr(backend.gpu, name, getattr(backend.cpu, name))
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("mm.dtype", lambda left, right, out_dtype: left.to(out_dtype) @ right.to(out_dtype), "CPU")
        library.impl("addmm.dtype_out", add, "CPU")
        yield "cpu"


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("buffer_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_bfloat16_adds_its_gradient_to_megatrons_buffer(monkeypatch, float32_sums, buffer_dtype, is_tied):
    monkeypatch.setattr(backend.gpu, "TILE_LOGITS", 1)
    torch.manual_seed(0)
    with torch.device(float32_sums):
        inputs = hidden, weight = [torch.randn(rows, 16).bfloat16().requires_grad_() for rows in (9, 3072)]
        ids, targets, probe = torch.randint(3001, (9,)), torch.randint(3001, (9,)), torch.randn(9)
    exact = [each.detach().double().requires_grad_() for each in inputs]
    weight.main_grad, arrivals = torch.zeros_like(weight, dtype=buffer_dtype), []

    def as_megatron(weight):
        arrivals.append(weight.grad.is_sparse)
        weight.main_grad.add_(weight.grad.data)
        weight.grad = None

    weight.register_post_accumulate_grad_hook(as_megatron)
    for _ in range(2):
        rows, exact_rows = (weight[ids] * hidden, exact[1][ids] * exact[0]) if is_tied else (hidden, exact[0])
        (head.target_logprobs(rows, weight, targets, 3001, 0.7) @ probe).backward()
        exact_rows = exact_rows + (rows - exact_rows).detach()  # the same rounding
        table = (exact_rows @ exact[1][:3001].T / 0.7).log_softmax(-1)
        (table.gather(1, targets[:, None])[:, 0] @ probe.double()).backward()
    # The hook must run once a pass, since it starts the reduction. Only the embedding makes a whole gradient.
    assert arrivals == [not is_tied] * 2
    for actual, expected in zip((hidden.grad, weight.main_grad), exact, strict=True):
        assert (actual - expected.grad).norm() <= 2**-7 * expected.grad.norm()
    assert not weight.main_grad[3001:].any()


def test_a_frozen_weight_leaves_its_buffer_alone():
    hidden, weight = torch.randn(9, 16, requires_grad=True), torch.randn(100, 16)
    weight.main_grad = torch.zeros_like(weight)
    head.target_logprobs(hidden, weight, torch.randint(100, (9,)), 100, 1.0).sum().backward()
    assert hidden.grad.any() and not weight.main_grad.any()


def test_no_tensor_is_tokens_by_vocabulary():
    hidden, weight = torch.randn(2000, 8, requires_grad=True), torch.randn(30000, 8, requires_grad=True)
    with LargestTensor() as largest:
        head.target_logprobs(hidden, weight, torch.randint(30000, (2000,)), 30000, 1.0, None, True).sum().backward()
    assert largest.elements <= 2000 * 30000 / 25
