"""The sampler's frequencies against transformers' own filters."""

import pytest
import torch
import transformers

from megatron_rl.generation.megatron.sampler import sample, uniform

DRAWS = 40000


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1, 0, 0), (0.6, 0, 0), (1, 4, 0), (1, 0, 0.9), (1.5, 6, 0.7), (1, 99, 0.01)]
)
@pytest.mark.parametrize("varied", ["seed", "position"])
def test_frequencies(temperature, top_k, top_p, varied):
    logits = 1.5 * torch.randn(1, 12, generator=torch.Generator().manual_seed(3))
    scores = logits / temperature
    if top_k:
        scores = transformers.TopKLogitsWarper(top_k)(None, scores)
    if top_p:
        scores = transformers.TopPLogitsWarper(top_p)(None, scores)
    expected = scores.softmax(-1)[0]

    fixed, running = torch.full((DRAWS,), 5), torch.arange(DRAWS)
    draws = uniform(running, fixed) if varied == "seed" else uniform(fixed, running)
    settings = (torch.full((DRAWS,), value) for value in (float(temperature), top_k, float(top_p)))
    tokens, logprobs = sample(logits.expand(DRAWS, -1), *settings, draws)
    frequencies = tokens.bincount(minlength=12) / DRAWS
    assert ((frequencies - expected).abs() <= 4 * (expected * (1 - expected) / DRAWS).sqrt()).all()
    torch.testing.assert_close(logprobs[0], (logits[0] / temperature).log_softmax(-1))


def test_rows_keep_their_own_settings_and_extreme_draws_stay_inside_the_filter():
    logits = torch.tensor([[0.0, 3.0, 2.0, 1.0]]).expand(5, -1)
    temperature, top_k = torch.tensor([0.0, 1, 1, 1, 1]), torch.tensor([0, 2, 2, 0, 0])
    draws = torch.tensor([0.99, 0, 1 - 2**-53, 0, 1 - 2**-53], dtype=torch.float64)
    tokens, logprobs = sample(logits, temperature, top_k, torch.zeros(5), draws)
    assert tokens.tolist() == [1, 1, 2, 0, 3]
    torch.testing.assert_close(logprobs, logits.log_softmax(-1))


def test_draws_are_splitmix64():
    # The published first two outputs for the seed 0.
    expected = [(output >> 11) / 2**53 for output in (0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4)]
    assert uniform(torch.tensor([0, 0]), torch.tensor([1, 2])).tolist() == expected
