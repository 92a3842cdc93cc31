"""The gated delta layer's kernel for generation, against the rule a token at a time."""

import pytest
import torch

from tests import delta_on_cpu, kernel_runs
from tests.kernel_runs import DEVICE, HALF, assert_close, compiling_for, on_gpu, resources

pytestmark = kernel_runs.needs_triton
run = pytest.fixture(kernel_runs.running, scope="module", name="run")
compiler = pytest.fixture(kernel_runs.compiling, scope="module", name="compiler")

QWEN = (16, 32, 128, 128, 4)


def calls(sizes, dtype, device):
    """Of one mixed step, and what they write. Both kinds of request have padding, and unused states are NaN."""
    torch.manual_seed(0)
    key_heads, heads, key_size, value_size, width = sizes
    channels = 2 * key_heads * key_size + heads * value_size

    def states(count, used):
        windows, memories = torch.randn(count, channels, width), torch.randn(count, heads, key_size, value_size)
        windows[used:], memories[used:] = torch.nan, torch.nan
        return windows.to(device, dtype), memories.to(device)

    def numbers(*values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    projected = torch.randn(28, channels + heads * value_size + 2 * heads).to(device, dtype)
    output = torch.zeros(28, heads * value_size, dtype=dtype, device=device)
    weights = [each.to(device, dtype) for each in (torch.randn(channels, 1, width), *-torch.rand(2, heads))]
    live, kept = states(7, used=6), states(5, used=0)
    repeats = (torch.arange(28) == 19).to(device)
    shared = projected, output, weights, *live
    prompts = numbers(0, 5, 3, 1, -1), numbers(0, 19, 20, 22, 25, 25), numbers(2, 25), repeats
    decoding = (*shared, numbers(4, 2, -1).long(), None, None, None, [])
    return [decoding, (*shared, *prompts, [numbers(2, 17, 23, 4), numbers(3), *kept])], [output, *live, *kept]


def by_the_kernel(sizes, dtype):
    from megatron_rl.device.gpu.kernels.delta_step import delta_step

    each_call, results = calls(sizes, dtype, DEVICE)
    for arguments in each_call:
        delta_step(*arguments)
    return [each.cpu() for each in results]


@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [((1, 2, 12, 40, 4), torch.float32), ((2, 2, 16, 8, 3), HALF), *on_gpu(QWEN, HALF), *on_gpu(QWEN, torch.float32)],
)
def test_a_step_of_prompts_and_decoding(run, sizes, dtype):
    each_call, expected = calls(sizes, dtype, "cpu")
    for arguments in each_call:
        delta_on_cpu.step(*arguments)
    for actual, wanted in zip(run(by_the_kernel, sizes, dtype), expected, strict=True):
        assert torch.equal(actual.isnan(), wanted.isnan())
        assert_close(actual.nan_to_num().to(dtype), wanted.nan_to_num(), dtype)
    assert expected[0][:27].any(dim=1).all() and not expected[4][:3].isnan().any()


def built_for_hopper():
    from megatron_rl.device.gpu.kernels.delta_step import delta_step

    with compiling_for(90) as built:
        for arguments in calls(QWEN, torch.bfloat16, "cpu")[0]:
            delta_step(*arguments)
    return [(kernel.name, resources(kernel)) for kernel in built.values()]


def test_it_builds_for_sm_90_without_spills(compiler):
    built = compiler(built_for_hopper)
    assert sorted(name for name, _ in built) == ["_convolve", "_convolve", "_scan", "_scan"]
    assert all(use["STACK"] == 0 for _, use in built), built
