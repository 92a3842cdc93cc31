"""The kernel that fuses a decoding layer's small steps, against those steps in PyTorch and Megatron."""

import contextlib
import re

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode

from benchmarks.kernel_traffic import kernel_traffic
from megatron_rl.device.attention import AttentionSpec
from megatron_rl.device.gpu.attention import GpuAttention
from tests import kernel_runs, qk_norm_on_cpu
from tests.kernel_runs import (
    DEVICE,
    GPU,
    HALF,
    SHARED_MEMORY,
    TOLERANCE,
    assert_close,
    compiling_for,
    needs_gpu,
    on_gpu,
    resources,
)

pytestmark = kernel_runs.needs_triton
run = pytest.fixture(kernel_runs.running, scope="module", name="run")
compiler = pytest.fixture(kernel_runs.compiling, scope="module", name="compiler")

EPS = 1e-2  # large enough to show
BLOCK, DUMMY = 4, 1


def rms_norm(x, weight):
    return x if weight is None else F.rms_norm(x.double(), x.shape[-1:], weight.double(), EPS).to(x.dtype)


def qkv_step(rows, groups, group_heads, head_dim, rotary_dim, has_norm, interleaved, dtype, device=DEVICE):
    """The arguments as the engine has them: one layer's view of the cache, spare indices, and a padding row."""
    torch.manual_seed(0)
    mixed = torch.randn(rows, 2, groups, group_heads + 2, head_dim).to(device, dtype)[:, 0]
    weights = torch.randn(2, head_dim).to(device, dtype) if has_norm else (None, None)
    # Angles reach the model's length. A pair's two differ here, so that a mix-up between them shows.
    angles = (torch.rand(50, rotary_dim) * 40000).to(device)
    places = torch.randperm((rows + 2) * BLOCK)[: rows + 2]
    blocks, slots = places // BLOCK + 2, (places % BLOCK).int()
    blocks[rows - 1] = DUMMY
    caches = torch.full((2, rows + 4, 2, BLOCK, groups, head_dim), 7, dtype=dtype, device=device)[:, :, 1]
    positions = torch.randint(50, (rows + 2,)).to(device)
    return [mixed, *weights, EPS, angles, positions, *caches, blocks.to(device), slots.to(device), interleaved, DUMMY]


def check_qkv_result(step, query):
    from megatron.core.models.common.embeddings.rope_utils import _apply_rotary_pos_emb_bshd

    on_host = (each.cpu() if torch.is_tensor(each) else each for each in step)
    mixed, query_weight, key_weight, _, angles, positions, keys, values, blocks, slots, interleaved, _ = on_host
    rows = len(mixed)

    def rotated(x):
        return _apply_rotary_pos_emb_bshd(
            x.double()[:, None], angles.double()[positions[:rows], None, None], interleaved
        )

    assert query.is_contiguous()
    assert_close(query, rotated(rms_norm(mixed[:, :, :-2].flatten(1, 2), query_weight))[:, 0], mixed.dtype)
    expected = torch.full((2, *keys.shape), 7.0, dtype=torch.float64)
    expected[0, blocks[:rows], slots[:rows]] = rotated(rms_norm(mixed[:, :, -2], key_weight))[:, 0]
    expected[1, blocks[:rows], slots[:rows]] = mixed[:, :, -1].double()
    expected[:, DUMMY] = 7
    assert_close(keys, expected[0], mixed.dtype)
    assert torch.equal(values.double(), expected[1])


def check_qkv(*case):
    from megatron_rl.device.gpu.kernels.qkv import norm_rope_append

    step = qkv_step(*case)
    check_qkv_result(step, norm_rope_append(*step))


@pytest.mark.parametrize(("has_norm", "interleaved"), [(True, False), (True, True), (False, False)])
@pytest.mark.parametrize(
    ("shape", "dtype"),  # rows, groups, heads of a group, head_dim, rotary head_dim
    [
        ((5, 2, 3, 8, 8), torch.float32),
        ((3, 3, 7, 80, 20), torch.float32),
        ((2, 1, 1, 96, 96), HALF),
        *on_gpu((4099, 8, 4, 128, 128), HALF),
    ],
    ids=str,
)
def test_norm_rope_append(run, shape, has_norm, interleaved, dtype):
    run(check_qkv, *shape, has_norm, interleaved, dtype)


def check_no_rows():
    from megatron_rl.device.gpu.kernels.qkv import norm_rope_append

    assert norm_rope_append(*qkv_step(0, 2, 3, 16, 16, True, False, HALF)).shape == (0, 6, 16)


def test_a_step_may_have_no_rows(run):
    run(check_no_rows)


def check_rounding_before_rope():
    from megatron_rl.device.gpu.kernels.qkv import norm_rope_append
    from megatron_rl.device.gpu.kernels.rope import apply_rope

    step = mixed, weight, _, _, angles, positions, *_ = qkv_step(4, 2, 4, 64, 64, True, False, HALF)
    unfused = apply_rope(rms_norm(mixed[:, :, :-2].flatten(1, 2), weight), angles[positions[:4]], False)
    # Without the rounding between the two, about a third would differ.
    assert (norm_rope_append(*step) != unfused).float().mean() < 0.01


def test_queries_round_as_in_training(run):
    run(check_rounding_before_rope)


@pytest.mark.parametrize("shape", [(5, 2, 3, 8), *on_gpu(4099, 8, 2, 128)], ids=str)
def test_trainings_kernel_and_its_gradient_match_the_separate_steps(monkeypatch, shape):
    """It is Megatron's, and gets each row's own angles. Without a GPU this checks its stand-in."""
    from megatron.core.fusions import fused_qkv_qknorm_rope
    from megatron.core.models.common.embeddings.rope_utils import _apply_rotary_pos_emb_bshd

    if not GPU:
        monkeypatch.setattr(fused_qkv_qknorm_rope, "fused_qkv_qknorm_rope", qk_norm_on_cpu.fused)
    torch.manual_seed(0)
    rows, groups, group_heads, head_dim = shape
    inputs = [
        torch.randn(size).to(DEVICE, HALF).requires_grad_()
        for size in ((rows, 1, groups, (group_heads + 2) * head_dim), head_dim, head_dim)
    ]
    mixed, query_weight, key_weight = exact = [each.detach().double().requires_grad_() for each in inputs]
    angles = (torch.rand(rows, head_dim // 2) * 40000).repeat(1, 2).to(DEVICE)

    def turned(x, weight):
        return _apply_rotary_pos_emb_bshd(rms_norm(x, weight), angles.double()[:, None, None])

    heads = mixed.unflatten(3, (-1, head_dim))
    expected = (
        turned(heads[..., :-2, :].flatten(2, 3), query_weight),
        turned(heads[..., -2, :], key_weight),
        heads[..., -1, :],
    )
    attention = GpuAttention(AttentionSpec(scale=1, head_dim=head_dim, value_head_dim=head_dim))
    actual = attention.split_norm_rope(inputs[0], angles, *inputs[1:], eps=EPS)
    probes = [torch.randn_like(each) for each in actual]
    actual += torch.autograd.grad(actual, inputs, probes)
    expected += torch.autograd.grad(expected, exact, [each.double() for each in probes])
    for own, wanted in zip(actual, expected, strict=True):
        assert own.dtype == HALF and (own - wanted).norm() <= TOLERANCE[HALF] * wanted.norm()


def check_far_append():
    from megatron_rl.device.gpu.kernels.qkv import norm_rope_append

    step = qkv_step(3, 2, 2, 16, 16, True, False, HALF)
    first = 2**31 // (BLOCK * 2 * 16)
    cache = torch.empty(first + 14, BLOCK, 2, 16, dtype=HALF, device=DEVICE)  # a CPU backs only the pages it touches
    cache[first:] = 7
    query = norm_rope_append(*step[:6], cache[:-7], cache[7:], step[8] + first, step[9], False, first + DUMMY)
    step[6:8] = cache[first:].chunk(2)
    check_qkv_result(step, query)


def test_the_append_reaches_past_two_billion_elements(run):
    run(check_far_append)


def fused_steps(step):
    from megatron_rl.device.gpu.kernels.qkv import norm_rope_append

    return norm_rope_append(*step)


def check_traffic():
    from megatron_rl.device.gpu.kernels.rope import apply_rope

    x, angles = torch.ones(3, 5, 24, device=DEVICE), torch.ones(3, 24, device=DEVICE)
    with contextlib.nullcontext() if GPU else kernel_traffic() as traffic:
        apply_rope(x, angles, False)
    assert GPU or (traffic.loaded, traffic.stored, traffic.launches) == (x.nbytes + angles.nbytes, x.nbytes, 1)


def test_the_traffic_counter_gives_what_a_count_by_hand_does(run):
    run(check_traffic)


@needs_gpu
def test_captured_steps_follow_new_inputs():
    step = qkv_step(5, 8, 2, 128, 128, True, False, HALF)
    fused_steps(step)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = fused_steps(step)
    for changing in (step[0], step[5], step[8], step[9]):
        changing.copy_(changing.roll(1, 0))
    step[6].fill_(7), step[7].fill_(7)
    graph.replay()
    check_qkv_result(step, captured)
    assert torch.equal(captured, fused_steps(step))


def compile_steps(architecture, shape):
    with compiling_for(architecture) as built:
        for rows in (1, 3, 16):
            fused_steps(qkv_step(rows, *shape, torch.bfloat16, "cpu"))
    return [(kernel, resources(kernel)) for kernel in built.values()]


@pytest.mark.parametrize(
    ("architecture", "shape"),
    [(90, (8, 4, 128, 128, True, False)), (80, (3, 3, 64, 64, False, False)), (89, (2, 7, 80, 32, True, True))],
    ids=str,
)
def test_the_kernels_compile_once_for_steps_of_any_size(compiler, architecture, shape):
    built = compiler(compile_steps, architecture, shape)
    assert [kernel.name for kernel, _ in built] == ["_norm_rope_append"]
    for kernel, used in built:
        assert kernel.shared <= SHARED_MEMORY[architecture]
        # The hardware's sine is good only for small angles. The library's keeps a small table on the stack.
        assert not re.search(r"(sin|cos)\.approx", kernel.ptx)
        assert used["STACK"] <= 32, used


def use_fake_tensors():
    from megatron_rl.device.gpu.kernels.qkv import norm_rope_append

    with FakeTensorMode(), torch.device("cuda"):
        shapes = (5, 2, 6, 16), (9, BLOCK, 2, 16)
        mixed, cache = (torch.empty(shape, dtype=torch.bfloat16) for shape in shapes)
        index = torch.empty(8, dtype=torch.long)
        query = norm_rope_append(
            mixed, None, None, EPS, torch.empty(50, 16), index, cache, cache, index, index, False, 8
        )
    assert query.is_cuda and query.dtype == torch.bfloat16 and query.shape == (5, 8, 16)


def test_operators_take_fake_cuda_tensors(compiler):
    compiler(use_fake_tensors)
