"""Training and decoding steps on fake CUDA tensors, in a process without the CPU adapter. Prints what it checked.

A fake tensor has a device, a shape and no values. So this finds CPU tensors among CUDA ones, reads of values on the
host, and blocking copies. It shows nothing about results or speed.
"""

import contextlib
import functools
import graphlib
import warnings
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.inference.contexts import dynamic_context
from megatron.core.models.gpt import GPTModel
from megatron.core.tensor_parallel import random
from megatron.core.transformer import TransformerConfig, attention
from megatron.training.config.inference_config import InferenceSetupConfig
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron_rl.algorithms import GRPO, OREAL, PRIME
from megatron_rl.algorithms.tokens import Totals
from megatron_rl.device import machine
from megatron_rl.device.attention import AttentionSpec
from megatron_rl.device.cpu import as_cuda
from megatron_rl.device.gpu.attention import GpuAttention
from megatron_rl.device.patches import generation
from megatron_rl.generation.megatron.generator import EngineGenerator, EngineSettings
from megatron_rl.generation.protocol import Request, Sampling
from megatron_rl.models.head import LogProbHead
from megatron_rl.models.spec import layer_spec
from megatron_rl.packing.bins import Sharding, build_bin
from megatron_rl.rollout import Rollout, SamplingMask
from megatron_rl.training import step
from tests import qk_norm_on_cpu

CUDA = torch.device("cuda", 0)
FAKE = FakeTensorMode(allow_non_fake_inputs=True)


def _is_cuda(device):
    return type(device) is int or (isinstance(device, str | torch.device) and torch.device(device).type == "cuda")


class OnlyCudaIsFake(TorchFunctionMode):
    """The engine keeps its books in real CPU tensors."""

    def __torch_function__(self, function, kinds, args=(), kwargs=None):
        kwargs = {name: value for name, value in (kwargs or {}).items() if name != "pin_memory"}
        if function is torch.Tensor.copy_ and args[1].is_cuda and not args[0].is_cuda and kwargs.get("non_blocking"):
            return args[0]  # into pinned memory, which the host reads after an event
        if function is torch.Tensor.pin_memory:
            return args[0]
        if function in (torch.tensor, torch.as_tensor) and _is_cuda(kwargs.get("device")):
            assert not NoWaiting.is_on, "this is a blocking copy"
            real = args[0] if torch.is_tensor(args[0]) else function(*args, **kwargs | {"device": "cpu"})
            function, args, kwargs = torch.empty, (real.shape,), {"dtype": real.dtype} | kwargs
        is_moved = function is torch.Tensor.cuda or (function is torch.Tensor.to and any(map(_is_cuda, args[1:2])))
        if is_moved and not args[0].is_cuda:
            assert kwargs.get("non_blocking") or not NoWaiting.is_on, "this is a blocking copy"
            function, args, kwargs = torch.empty, (args[0].shape,), {"dtype": args[0].dtype, "device": CUDA}
        with FAKE if _is_cuda(kwargs.get("device")) else contextlib.nullcontext():
            return function(*args, **kwargs)


class NoWaiting(TorchDispatchMode):
    """Refuses what fake tensors let pass: blocking copies, and CPU tensors as indices."""

    is_on = False

    def __torch_dispatch__(self, operator, kinds, args=(), kwargs=None):
        kwargs = kwargs or {}
        with FAKE if _is_cuda(kwargs.get("device")) else contextlib.nullcontext():  # as when C++ makes a tensor
            result = operator(*args, **kwargs)
        devices = {each.device.type for each in tree_leaves((args, result)) if torch.is_tensor(each) and each.ndim}
        is_upload = (
            "copy" in str(operator)
            and result.is_cuda
            and any(each is True for each in (*args[2:], kwargs.get("non_blocking")))
        )
        assert not {"cpu", "cuda"} <= devices or is_upload, f"{operator} waits for the device"
        return result


@contextlib.contextmanager
def no_waiting():
    with mock.patch.object(NoWaiting, "is_on", True), NoWaiting():
        yield


@torch.no_grad()
def backward(outputs, grads):
    """Autograd's engine asks the driver for streams, so this calls the graph's nodes itself."""
    later, unseen, arrived = {}, [each.grad_fn for each in outputs], {}
    for node in unseen:
        later.setdefault(node, set())
        for earlier in filter(None, (earlier for earlier, _ in node.next_functions)):
            unseen += [earlier] * (earlier not in later)
            later.setdefault(earlier, set()).add(node)

    def send(node, place, grad):
        if node is not None and grad is not None:
            expected = node._input_metadata[place]
            grad = grad.sum_to_size(expected.shape).to(expected.dtype)
            arrived[node, place] = arrived[node, place] + grad if (node, place) in arrived else grad

    for output, grad in zip(outputs, grads, strict=True):
        send(output.grad_fn, output.output_nr, grad)
    for node in graphlib.TopologicalSorter(later).static_order():
        given = [arrived.get((node, place)) for place in range(len(node._input_metadata))]
        if hasattr(node, "variable"):
            node.variable.grad = given[0]
            continue
        is_python = hasattr(node, "_forward_cls")
        results = node.apply(*given) if is_python else node(*given)
        results = results if isinstance(results, tuple) else (results,)
        if is_python:  # it answers for every argument, and has an edge for each tensor
            results = [grad for grad, needed in zip(results, node.needs_input_grad, strict=False) if needed]
        edges = [edge for edge in node.next_functions if edge[0] is not None or not is_python]
        for edge, grad in zip(edges, results, strict=True):
            send(*edge, grad)


def become_a_gpu_machine():
    torch.autograd.backward, torch.autograd._is_checkpoint_valid = backward, lambda: True
    as_cuda._answer_for_cuda()
    torch.Generator = as_cuda._HostGenerator
    torch.compiler.set_stance("force_eager")
    generation.keep_logits_unrounded()
    qk_norm_on_cpu.install()
    machine.has_gpu, machine.capability = lambda: True, lambda: (9, 0)
    random._get_cuda_rng_state, random._set_cuda_rng_state = lambda *args, **kwargs: None, lambda *args, **kwargs: None

    attention.is_fa_min_version, dynamic_context.triton_append_key_value_cache = lambda version: True, None
    dist.init_process_group("fake", rank=0, world_size=4, store=FakeStore())


def build_model(dtype=torch.bfloat16, **layout):

    config = TransformerConfig(
        num_layers=2,
        hidden_size=64,
        num_attention_heads=4,
        num_query_groups=2,
        normalization="RMSNorm",
        qk_layernorm=True,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        hidden_dropout=0,
        attention_dropout=0,
        params_dtype=dtype,
        perform_initialization=False,
        transformer_impl="local",
        **layout,
    )
    parallel_state.destroy_model_parallel()
    sizes = config.tensor_model_parallel_size, 1
    parallel_state.initialize_model_parallel(
        *sizes, context_parallel_size=config.context_parallel_size, create_gloo_process_groups=False
    )
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    spec = layer_spec(SimpleNamespace(transformer=config))
    model = GPTModel(config, spec, 128, 64, position_embedding_type="rope", share_embeddings_and_output_weights=True)
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            fake = torch.empty(parameter.shape, dtype=dtype, device=CUDA).requires_grad_()
            module._parameters[name] = fake
    return model


def train(model, algorithm, sharding, with_sets=False):

    tree = [Rollout([5] * 9, [count] * count, advantage=1.0, notes={"correct": 1.0}) for count in (4, 1, 11)]
    if with_sets:
        tree[0].sampling_mask = SamplingMask.of([[4], [4, 9], [], [3, 4, 99]])
    bin = build_bin([[each] for each in tree] if sharding.fixed else [tree], sharding).to(CUDA)
    model.zero_grad()
    bin.reference_logprobs = torch.zeros_like(bin.advantages)
    head = LogProbHead(max_length=64, vocab_size=100, temperature=0.7, with_entropy=algorithm.needs_entropy)
    batch, ranks = SimpleNamespace(bins=[bin], totals=Totals(3, 16, 4)), SimpleNamespace(replica=0, sharding=Sharding())
    micro = step.MicroBatch(bin, batch, head, algorithm, ranks, 3)
    config = SimpleNamespace(rerun_state_machine=SimpleNamespace(rerun_mode="disabled"))
    with mock.patch.multiple(step, get_timers=mock.MagicMock(), get_run_config=lambda: config), no_waiting():
        output, loss_func = step.forward_step(iter([micro]), model)
        loss, share, report = loss_func(output)
        backward([loss], [torch.ones_like(loss)])
    assert all(each.is_cuda for each in (loss, share, *report.values(), *(total for total, _ in micro.sums.values())))
    assert all(isinstance(each.grad, FakeTensor) and each.grad.is_cuda for each in model.parameters())


def attend_with_a_window_and_sinks(dtype):
    """The window's spans reach the device in the middle of the pass."""
    bin = build_bin([[Rollout([5] * 9, [count] * count) for count in (4, 11)]], Sharding()).to(CUDA)
    rows = len(bin.tokens)
    shapes = (rows, 4, 16), (rows, 2, 16), (rows, 2, 8), (4,)
    inputs = [torch.empty(shape, dtype=dtype, device=CUDA).requires_grad_() for shape in shapes]
    attention = GpuAttention(AttentionSpec(scale=1, head_dim=16, value_head_dim=8, window=3, has_sink=True))
    with no_waiting():
        output = attention.over_bin(*inputs[:3], bin.layout, None, inputs[3])
        backward([output], [torch.ones_like(output)])
    assert output.shape == (rows, 4, 8) and all(each.grad.is_cuda for each in inputs)


def decode(model, keeps_mask=False):

    setup = InferenceSetupConfig(
        inference_max_seq_length=64,
        inference_dynamic_batching_max_requests=8,
        inference_dynamic_batching_max_tokens=64,
        inference_dynamic_batching_block_size=16,
        inference_dynamic_batching_buffer_size_gb=1e-3,
        inference_dynamic_batching_sampling_backend="torch",
        inference_dynamic_batching_async_sched_mode="legacy",
        coordinator_host="127.0.0.1",
    )
    generator = EngineGenerator(model, EngineSettings(setup, 100, SimpleNamespace(stop_tokens={2}, vision=None)))
    engine, controller, context = generator._engine, generator._engine.controller, generator._context
    with generator.serving(0), torch.inference_mode():
        for number, sampling in enumerate([Sampling(0), Sampling(0.7), Sampling(1, 5, 0.9, keeps_mask)]):
            generator.submit(Request(number, [5 + number] * 9, 4, sampling, number))
        generator._admit()
        engine.schedule_waiting_requests()
        for is_decoding in (False, True):
            assert context.is_decode_only() == is_decoding
            tokens, positions, _ = controller._dynamic_step_context_init()
            with no_waiting():
                controller._dynamic_step_forward_logits(tokens, positions)
                controller._dynamic_step_sample_logits()
            assert controller._sampled_tokens_cuda.is_cuda
            context.update_requests(torch.ones(3, dtype=torch.uint8), torch.tensor([7, 8, 9]))


def is_caught(mistake):
    try:
        with no_waiting():
            mistake(torch.zeros(3, device=CUDA))
    except (AssertionError, RuntimeError):
        return True
    return False


def main():
    warnings.simplefilter("ignore")
    become_a_gpu_machine()

    with OnlyCudaIsFake():
        mistakes = [
            *(lambda x: x[0].item(), lambda x: x.tolist(), lambda x: x.cpu(), lambda x: x[x > 0], lambda x: x[[0, 1]]),
            *(lambda x: x + torch.ones(3), lambda x: torch.ones(3).to(x.device), lambda x: bool(x.any())),
            lambda x: torch.tensor([1.0], device=x.device),
        ]
        assert all(map(is_caught, mistakes)) and not is_caught(lambda x: x + 1)
        print("mistakes")
        model = build_model()
        every_term = functools.partial(
            GRPO, kl_beta=0.1, entropy_weight=0.1, importance_sampling=True, importance_cap=2
        )
        gspo = every_term(policy_loss="gspo", aggregation="sequence", entropy="true", dual_clip=3)
        for algorithm in (every_term(), gspo, every_term(policy_loss="cispo"), OREAL(), PRIME()):
            train(model, algorithm, Sharding())
        rules = "geometric:reject:0.5:2", "veto"
        for loss in ("dppo", "sapo"):
            train(model, every_term(policy_loss=loss, corrections=rules, off_policy_threshold=0.1), Sharding())
        train(model, gspo, Sharding(fixed=(64, 4)))
        train(model, gspo, Sharding(), with_sets=True)
        print("algorithms")
        decode(model)
        decode(model, keeps_mask=True)
        print("decoding")
        train(build_model(torch.float32), gspo, Sharding())
        layout = {"tensor_model_parallel_size": 2, "sequence_parallel": True, "context_parallel_size": 2}
        train(build_model(**layout, recompute_granularity="selective"), gspo, Sharding(2, 0, 2))
        train(build_model(tensor_model_parallel_size=2), gspo, Sharding(), with_sets=True)
        print("layouts")
        for dtype in (torch.bfloat16, torch.float32):
            attend_with_a_window_and_sinks(dtype)
        print("windows")


if __name__ == "__main__":
    main()
