"""What the GPU's back end hands to Transformer Engine, Triton and Megatron's flash-attn calls, on their stand-ins."""

import functools
import sys
from types import SimpleNamespace

import pytest
import torch

from megatron_rl.device.gpu import backend, kernel_choice
from megatron_rl.device.gpu.attention import GpuAttention, TEAttention
from tests import gpu_on_cpu, kernel_runs, te_on_cpu
from tests.dense_attention import assert_matches_on_trees
from tests.test_attention_variants import GROUPS, HEADS, check_cache, check_latents, spec_of

pytestmark = kernel_runs.needs_triton


@pytest.fixture(scope="module")
def run():
    """The stand-ins change a whole process."""
    with kernel_runs.own_process(**te_on_cpu.variables()) as run:
        run(become_a_gpu_machine)
        yield run


def become_a_gpu_machine():
    sys.path.append(str(te_on_cpu.PACKAGE))  # a spawned process takes its parent's path
    from megatron_rl.device.install import install

    install()
    gpu_on_cpu.kernels()


def chosen(spec):
    config = SimpleNamespace(
        transformer_impl="transformer_engine",
        attention_backend=SimpleNamespace(name="auto"),
        num_attention_heads=HEADS,
        num_query_groups=GROUPS,
    )
    return backend.attention(spec, config, 1)


def check_training(variant, shards):
    attention = chosen(spec_of(*variant))
    assert type(attention) is (GpuAttention if attention.spec.has_sink else TEAttention)
    assert_matches_on_trees(attention, shards, shards, torch.float16, 2**-7)


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("variant", [(1, False, 16), (5, False, 8), (None, False, 8), (5, True, 16)], ids=str)
def test_transformer_engine_takes_windows_and_two_widths_and_leaves_sinks_to_pytorch(run, variant, shards):
    run(check_training, variant, shards)


def check_triton(most_queries):
    check_cache(chosen(spec_of(5, True)), 0, most_queries)
    check_latents(chosen(spec_of(head_dim=20)), most_queries, 5)
    check_latents(chosen(spec_of(head_dim=576, value_head_dim=512)), most_queries, 2)


@pytest.mark.parametrize("most_queries", [1, 14])
def test_tritons_operators_get_windows_sinks_and_latents(run, most_queries):
    run(check_triton, most_queries)


def check_flash_attn(window, has_sink):
    from megatron.core.transformer.attention import Attention

    from megatron_rl.device.gpu.kernels import paged_attention as in_triton

    config = SimpleNamespace(
        window_size=window and (window - 1, 0), window_attn_skip_freq=None, attn_logit_softcapping=None
    )
    layer = SimpleNamespace(
        config=config,
        training=False,
        layer_number=1,
        batch_invariant_mode=False,
        get_softmax_scale=lambda query: spec_of().scale,
        _resolve_flash_version=lambda: (False, False),
        **{name: getattr(Attention, name) for name in vars(Attention) if name.startswith("_apply_sink")},
    )
    in_megatron, operator = functools.partial(Attention.flash_decode_and_prefill, layer), in_triton.paged_attention
    gpu_on_cpu.flash_attn()  # which takes that operator away
    kernel_choice._installed_flash_versions.cache_clear()
    try:
        for most_queries in (1, 14):
            check_cache(chosen(spec_of(window, has_sink)), 0, most_queries, 256, in_megatron)
    finally:
        in_triton.paged_attention = operator


@pytest.mark.parametrize(("window", "has_sink"), [(5, True), (5, False), (None, True)])
def test_megatrons_flash_attn_gets_the_sinks_and_applies_its_own_window(run, window, has_sink):
    run(check_flash_attn, window, has_sink)
