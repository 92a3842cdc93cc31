"""The tiled log-prob head against a full softmax."""

import pytest
import torch

from megatron_rl.models import logprobs as head
from tests.test_attention import LargestTensor


@pytest.mark.parametrize("temperature", [1.0, 0.6])
@pytest.mark.parametrize("rows", [0, 1, 37])
def test_values_and_gradients_leave_out_padded_rows(monkeypatch, cpu_kernels, temperature, rows):
    monkeypatch.setattr(head, "_MIN_TILE_COLUMNS", 7)
    monkeypatch.setitem(head._TILE_LOGITS, "cpu", 1)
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
    monkeypatch.setitem(head._TILE_LOGITS, "cpu", 1)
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


def test_no_tensor_is_tokens_by_vocabulary():
    hidden, weight = torch.randn(2000, 8, requires_grad=True), torch.randn(30000, 8, requires_grad=True)
    with LargestTensor() as largest:
        head.target_logprobs(hidden, weight, torch.randint(30000, (2000,)), 30000, 1.0, None, True).sum().backward()
    assert largest.elements <= 2000 * 30000 / 25
