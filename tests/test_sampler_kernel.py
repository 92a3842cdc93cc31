"""The sampler's kernels against the torch sampler and transformers' filters, and the bytes that they move."""

import contextlib
import itertools

import pytest
import torch
from torch._subclasses import FakeTensorMode

from benchmarks.kernel_traffic import kernel_traffic
from tests import kernel_runs
from tests.kernel_runs import DEVICE, GPU, HALF, SHARED_MEMORY, compiling_for, needs_gpu, on_gpu, resources

pytestmark = kernel_runs.needs_triton
run = pytest.fixture(kernel_runs.running, scope="module", name="run")
compiler = pytest.fixture(kernel_runs.compiling, scope="module", name="compiler")

VOCAB = 151936
LAST_DRAW = 1 - 2**-53


def noise(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(3)).to(dtype)


def uniform(count):
    return torch.rand(count, dtype=torch.float64, generator=torch.Generator().manual_seed(4)).tolist()


def arguments(logits, settings, device=DEVICE):
    """`settings` has (temperature, top-k, top-p, draw) for each row. The padded columns would spoil any result."""
    padded = torch.full((len(settings), logits.shape[-1] // 128 * 128 + 128), torch.nan, dtype=logits.dtype)
    padded[:, : logits.shape[-1]] = logits
    types = torch.float32, torch.int32, torch.float32, torch.float64
    columns = zip(zip(*settings, strict=True), types, strict=True)
    return padded.to(device)[:, : logits.shape[-1]], *(torch.tensor(c, dtype=t, device=device) for c, t in columns)


def sample(logits, settings, raw=False):
    from megatron_rl.device.gpu.kernels.sampler import sample

    given = arguments(logits, settings)
    tokens, logprobs = sample(*given, raw, any(k or p for _, k, p, _ in settings))
    torch.testing.assert_close(given[0].cpu(), logits.expand_as(given[0]), rtol=0, atol=0, equal_nan=True)
    assert (tokens.dtype, logprobs.dtype) == (torch.long, torch.float32)
    return tokens.cpu(), logprobs.cpu()


def kept_weights(logits, temperature, top_k, top_p):
    """In float64, by a sort."""
    weights = (logits.double() / temperature).softmax(0)
    ranked = weights.sort(descending=True).values[: top_k or None]
    running = ranked.cumsum(0)
    lightest = ranked[torch.searchsorted(running, running[-1] * top_p)] if 0 < top_p < 1 else ranked[-1]
    return torch.where(weights >= lightest, weights, 0)


def check_rows(logits, settings, raw=False):
    """Each token is kept, and the distribution function passes the draw at it, give or take float32's rounding."""
    tokens, logprobs = sample(logits, settings, raw)
    rows = logits.expand(len(settings), -1)
    for row, (temperature, top_k, top_p, draw), token, logprob in zip(rows, settings, tokens, logprobs, strict=True):
        expected = (row.double() / (1 if raw else temperature or 1)).log_softmax(0)[token]
        torch.testing.assert_close(logprob.double(), expected, atol=2e-6, rtol=1e-6)
        if not temperature:
            assert token == row.argmax()
            continue
        weights = kept_weights(row, temperature, top_k, top_p)
        assert weights[token] > 0
        # Where top-p cuts among near equals, the same rounding may keep one token more or fewer.
        slack = 1e-6 + (0 < top_p < 1 and (weights > 0).sum() > 1000) * weights[weights > 0].min() / weights.sum()
        assert (
            weights[:token].sum() / weights.sum() - slack <= draw <= weights[: token + 1].sum() / weights.sum() + slack
        )
    return tokens


def check_against_torch(rows, vocab, dtype, raw):
    from megatron_rl.generation.megatron.sampler import sample as in_torch

    kinds = [(1, 0, 0), (0, 3, 0.5), (0.6, 1, 0), (1.3, 0, 0.9), (0.7, 20, 0.8), (1, vocab + 5, 1), (1, 300, 0.99)]
    settings = [(*kinds[row % len(kinds)], draw) for row, draw in enumerate(uniform(rows))]
    logits = 2 * noise(rows, vocab, dtype=dtype)
    tokens = check_rows(logits, settings, raw)
    # Among hundreds of draws, a few fall within rounding of the boundary between two tokens.
    assert (tokens != in_torch(*arguments(logits, settings, "cpu"))[0]).sum() <= rows // 100


@pytest.mark.parametrize(
    ("rows", "vocab", "dtype", "raw"),
    [
        (7, 37, torch.float32, True),
        (7, 9001, torch.bfloat16, False),
        *on_gpu(490, 151669, torch.float32, False),
        *on_gpu(70, 262144, torch.bfloat16, True),
    ],
    ids=str,
)
def test_a_draw_gives_the_torch_samplers_token(run, rows, vocab, dtype, raw):
    run(check_against_torch, rows, vocab, dtype, raw)


def check_frequencies(temperature, top_k, top_p):
    import transformers

    logits = 1.5 * noise(12)
    scores = logits[None] / temperature
    if top_k:
        scores = transformers.TopKLogitsWarper(top_k)(None, scores)
    if top_p:
        scores = transformers.TopPLogitsWarper(top_p)(None, scores)
    expected = scores.softmax(-1)[0].double()
    # One draw from each of n equal strata. An interval then holds its share of them, give or take under one at each
    # end, which n² independent draws would not show as surely.
    count = 40000 if GPU else 32
    draws = [(stratum + draw) / count for stratum, draw in enumerate(uniform(count))]
    counts = sample(logits, [(temperature, top_k, top_p, draw) for draw in draws])[0].bincount(minlength=12)
    assert not counts[expected == 0].any()
    assert (counts.cumsum(0) - count * expected.cumsum(0)).abs().max() < 1


@pytest.mark.parametrize(("temperature", "top_k", "top_p"), [(0.6, 0, 0), (1, 4, 0), (1, 0, 0.9), (1.5, 6, 0.7)])
def test_frequencies_match_transformers_filters(run, temperature, top_k, top_p):
    run(check_frequencies, temperature, top_k, top_p)


def check_extremes():
    logits = torch.full((4500,), -torch.inf)
    logits[[0, 130, 200, 300, 4200, 4400, 4499]] = torch.tensor([-200.0, -25, 2, 3, 3, 2, -200])
    expected = {
        (0, 0, 0, LAST_DRAW): 300,  # the first of two maxima
        (1, 0, 0, 0): 130,  # a probability of 3e-13 is reached, and one that float32 takes for 0 is not
        (1, 0, 0, LAST_DRAW): 4400,
        (1, 1, 0, LAST_DRAW): 4200,  # ties are kept
        (1, 3, 0, 0): 200,
        (1, 3, 0, LAST_DRAW): 4400,
        (1, 3, 0.8, 0): 300,  # the two maxima are 0.84 of three tokens, and 0.73 of the four that are kept
        (1, 0, 1e-30, 0): 300,
        (1, 100, 0, 0): 130,  # k exceeds the tokens that are possible
        (1, 100, 0, LAST_DRAW): 4400,
    }
    assert check_rows(logits, list(expected)).tolist() == list(expected.values())


def test_extreme_draws_ties_and_impossible_tokens(run):
    run(check_extremes)


def check_broken_rows():
    logits = noise(4, 300)
    logits[0, 200], logits[1, 299], logits[2], logits[3] = torch.nan, torch.inf, torch.nan, -torch.inf
    kinds = [(0, 0, 0, 0.5), (1, 0, 0, 0.5), (0.7, 5, 0.9, 0.5)]
    for raw in (False, True):
        tokens, logprobs = sample(logits.repeat_interleave(3, dim=0), kinds * 4, raw)
        assert ((tokens >= 0) & (tokens < 300)).all() and not logprobs.isfinite().any()


def test_a_row_with_no_distribution_shows_in_its_logprob(run):
    run(check_broken_rows)


def traffic_of(logits, setting):
    """In units of the logits' bytes. Only the interpreter can count, so a GPU just checks the token."""
    with contextlib.nullcontext() if GPU else kernel_traffic() as traffic:
        check_rows(logits, [(*setting, *uniform(1))])
    return traffic and (traffic.moved / logits.nbytes, traffic.launches)


@pytest.mark.parametrize(
    ("spread", "dtype", "setting", "most"),
    [
        (0.6, torch.float32, (1, 0, 0), 1.04),
        (4, torch.float32, (0.6, 20, 0.95), 1.15),
        (4, torch.float32, (0.6, 0, 0.9), 1.15),
        (0.6, torch.float32, (1, 0, 0.9), 2.3),
        (0.6, torch.bfloat16, (1, 50000, 0.5), 2.7),  # two full lists, beside logits of half the size: the worst case
        (0, torch.float32, (1, 1000, 0.5), 2.2),  # every token ties
    ],
    ids=str,
)
def test_bytes_moved(run, spread, dtype, setting, most):
    if counted := run(traffic_of, (spread * noise(VOCAB)).to(dtype), setting):
        assert 1 < counted[0] <= most
        assert counted[1] == (5 if any(setting[1:]) else 2)


@pytest.mark.parametrize("shift", [3, -3])
def test_a_misleading_sample_costs_passes_and_changes_no_token(run, shift):
    """Half of this vocabulary is sampled, in every other run of 8, and those logits are unlike the others."""
    logits = (noise(16384) * 2).round() / 8 + shift * (torch.arange(16384) // 8 % 2) / 4
    if counted := run(traffic_of, logits, (1, 6000, 0.6)):
        assert counted[0] > 5


def check_sets(logits, settings, raw):
    """The sets are those of a sort in float64, and the tokens those that are drawn without them."""
    from megatron_rl.device.gpu.kernels.kept_sets import first_ids
    from megatron_rl.device.gpu.kernels.sampler import sample_with_sets

    tokens, logprobs, within, *marks = sample_with_sets(*arguments(logits, settings), raw)
    sizes = marks[0].tolist()
    ids = first_ids(*marks, sum(sizes)).cpu()
    assert torch.equal(first_ids(*marks, 5).cpu(), ids[:5])
    rows = zip(logits.expand(len(settings), -1), settings, ids.split(sizes), strict=True)
    for number, (row, (temperature, top_k, top_p, draw), own) in enumerate(rows):
        if not (temperature and (0 < top_k < len(row) or 0 < top_p < 1)):
            assert not len(own) and within[number] == logprobs[number]
            continue
        weights, token = kept_weights(row, temperature, top_k, top_p), int(tokens[number])
        assert own.tolist() == (weights > weights.max() * 2**-45).nonzero()[:, 0].tolist() and token in own
        assert weights[:token].sum() - 1e-6 <= draw * weights.sum() <= weights[: token + 1].sum() + 1e-6
        scaled = row.double() / (1 if raw else temperature)
        expected = scaled[token] - torch.stack([scaled[own].logsumexp(0), scaled.logsumexp(0)])
        actual = torch.stack([within[number], logprobs[number]]).cpu().double()
        torch.testing.assert_close(actual, expected, atol=2e-6, rtol=1e-6)


@pytest.mark.parametrize(
    ("vocab", "dtype", "raw"), [(9001, torch.bfloat16, False), (37, torch.float32, True), *on_gpu(VOCAB, HALF, False)]
)
def test_the_kept_sets_and_the_logprobs_within_them(run, vocab, dtype, raw):
    kinds = [(0, 3, 0.5), (0.6, 1, 0), (1.3, 0, 0.9), (1, vocab + 5, 1), (0.7, 20, 0.8), (0.02, 30, 0)]
    settings = [(*kind, draw) for kind, draw in zip(kinds, uniform(len(kinds)), strict=True)]
    run(check_sets, 2 * noise(len(kinds), vocab, dtype=dtype), settings, raw)


def compile_sets():
    from megatron_rl.device.gpu.kernels import kept_sets

    with compiling_for(90) as built:
        for rows, room in ((1, 1), (3, 2**16), (16, 99)):
            logits, temperature, *_ = arguments(torch.zeros(151669), [(1, 0, 0, 0)] * rows, "cpu")
            floats, tokens = torch.zeros(rows), torch.zeros(rows, dtype=torch.long)
            kept_sets.first_ids(*kept_sets.mark(logits, temperature, floats, floats, tokens, floats, False)[1:], room)
    return [(kernel.name, resources(kernel)["STACK"]) for kernel in built.values()]


def test_the_sets_kernels_compile_once_for_any_number_of_rows_and_ids(compiler):
    assert compiler(compile_sets) == [("_mark", 0), ("_total", 0), ("_list", 0)]


@needs_gpu
def test_a_captured_sampler_follows_new_settings():
    from megatron_rl.device.gpu.kernels.sampler import sample as in_triton

    logits, later = noise(3, VOCAB), [(1, 0, 0.9, 0.3), (0, 0, 0, 0.1), (0.7, 20, 0.9, 0.8)]
    captured = arguments(logits, [(1, 0, 0, 0.5)] * 3)
    in_triton(*captured, False, True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        tokens, _ = in_triton(*captured, False, True)
    for old, new in zip(captured, arguments(logits, later), strict=True):
        old.copy_(new)
    graph.replay()
    assert torch.equal(tokens.cpu(), check_rows(logits, later))


def compile_sampler(architecture, dtype, raw):
    from megatron_rl.device.gpu.kernels.sampler import sample

    with compiling_for(architecture) as built:
        for truncates, rows in itertools.product((True, False), (1, 3, 16)):
            sample(*arguments(torch.zeros(151669, dtype=dtype), [(1, 0, 0, 0)] * rows, "cpu"), raw, truncates)
    return [(kernel.name, kernel.shared, resources(kernel)) for kernel in built.values()]


@pytest.mark.parametrize(
    ("architecture", "dtype", "raw"),
    [(90, torch.float32, False), (80, torch.bfloat16, False), (89, torch.float32, True)],
)
def test_the_sampler_compiles_once_for_any_number_of_rows(compiler, architecture, dtype, raw):
    built = compiler(compile_sampler, architecture, dtype, raw)
    assert [name for name, *_ in built] == ["_summarise", "_bracket", "_collect", "_draw", "_finish", "_finish"]
    for name, shared, used in built:
        assert shared <= SHARED_MEMORY[architecture] and used["STACK"] == 0, (name, used)


def use_fake_tensors():
    from megatron_rl.device.gpu.kernels.sampler import sample

    with FakeTensorMode(), torch.device("cuda"):
        settings = (torch.empty(5, dtype=dtype) for dtype in (torch.float32, torch.int32, torch.float32, torch.float64))
        results = sample(torch.empty(5, 1000, dtype=torch.bfloat16), *settings, False, True)
    return [(tuple(result.shape), result.dtype, result.device.type) for result in results]


def test_the_sampler_takes_fake_cuda_tensors(compiler):
    assert compiler(use_fake_tensors) == [((5,), torch.long, "cuda"), ((5,), torch.float32, "cuda")]
