"""Stand-ins for the kernels of Megatron's inference-optimised layers: those over NVLink's switch, and the experts'.

The layers, their dispatchers and their shared buffers are Megatron's own, on `tests/te_on_cpu`. Each stand-in is one
operator, so that a recorded graph replays it with new values, as it would the kernel.
"""

import itertools
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.nn.functional as F

from megatron_rl.device.patching import wrap
from tests import gpu_on_cpu

_WORK, _KEYS = {}, itertools.count()


@torch.library.custom_op("tests::kernel", mutates_args=("written",))
def _kernel(written: list[torch.Tensor], read: list[torch.Tensor], key: int, name: str) -> None:
    if not gpu_on_cpu.Graph.capturing:
        _WORK[key](*written, *read)


def _launch(name, work, written, read):
    _WORK[key := next(_KEYS)] = work
    _kernel(written, read, key, name)


def _pieces(own, handle):
    pieces = [None] * handle.group.size()
    dist.all_gather_object(pieces, own.float().numpy(), group=handle.group)
    return [torch.from_numpy(piece).to(own.dtype) for piece in pieces]


def _own_sum(whole, handle):
    return sum(piece.float() for piece in _pieces(whole, handle)).chunk(handle.group.size())[handle.group.rank()]


def _all_gather(output, own, handle, barrier_before=False):
    _launch("all-gather", lambda output, own: output.copy_(torch.cat(_pieces(own, handle))), [output], [own])


def _reduce_scatter(output, whole, handle):
    _launch("reduce-scatter", lambda output, whole: output.copy_(_own_sum(whole, handle)), [output], [whole])


def _reduce_add_norm_gather(output, whole, handle, residual, weight, eps):
    assert output is residual and whole.dtype == torch.bfloat16

    def work(residual, whole, weight):
        residual.copy_(residual + _own_sum(whole, handle))
        whole.copy_(torch.cat(_pieces(F.rms_norm(residual, weight.shape, weight, eps), handle)))

    _launch("reduce-scatter and all-gather", work, [residual, whole], [weight])


def _count_tokens(local_tokens, local_buf, symm_mem_hdl, step_metadata):
    def work(metadata):
        counts = torch.cat(_pieces(torch.tensor([local_tokens]), symm_mem_hdl))
        metadata.copy_(torch.stack([counts.sum(), counts[: symm_mem_hdl.group.rank()].sum(), counts.max()]))

    _launch("all-gather", work, [step_metadata], [])


def _all_gather_unequal(*arguments, **sizes):
    outputs, inputs, handle = arguments[:3], arguments[3:6], arguments[6]
    assert all(each[0].nbytes % 8 == 0 for each in inputs)

    def work(*tensors):
        for output, own in zip(tensors[:3], tensors[3:], strict=True):
            joined = torch.cat(_pieces(own, handle))
            output[: len(joined)] = joined

    _launch("all-gather", work, list(outputs), list(inputs))


def _reduce_scatter_unequal(output, whole, handle, rank_token_offset, ep_max_tokens, **unused):
    def work(output, whole, offset, most):
        total = sum(_pieces(whole[: int(most) * handle.group.size()], handle))
        output.copy_(total[int(offset) : int(offset) + len(output)])

    _launch("reduce-scatter", work, [output], [whole, rank_token_offset, ep_max_tokens])


def _mask_padding(routes, real_tokens, rank):
    def work(routes, real_tokens):
        routes[max(0, int(real_tokens) - rank * len(routes)) :] = -1

    _launch("mask", work, [routes], [real_tokens])


def _experts(hidden, probs, first, second, *, local_expert_start, valid_tokens, routing_map, out, **unused):
    assert hidden.dtype == first.dtype == torch.bfloat16 and probs.dtype == torch.float32

    def work(out, hidden, probs, first, second, valid_tokens, routes):
        out[: int(valid_tokens)] = 0
        for number, (up, down) in enumerate(zip(first, second, strict=True), local_expert_start):
            rows, places = (routes[: int(valid_tokens)] == number).nonzero().T
            gate, value = (hidden[rows] @ up.T).chunk(2, dim=1)
            out[rows] += (F.silu(gate) * value @ down.T).float() * probs[rows, places, None]

    out = hidden.new_empty(hidden.shape, dtype=torch.float32) if out is None else out
    _launch("experts", work, [out], [hidden, probs, first, second, valid_tokens, routing_map])
    return out


def _permuting_in_torch(build):
    def building(dispatcher, *args, config, **kwargs):
        config.moe_permute_fusion = False
        build(dispatcher, *args, config=config, **kwargs)

    return building


def h100(has_switch=True, memory_gb=85, permutes_in_triton=False):
    """The defaults choose as on H100s, and generation runs in recorded graphs.

    In Triton's interpreter, Transformer Engine's kernels are very slow to permute tokens for the experts.
    """
    from megatron.core.inference import symmetric_memory
    from megatron.core.tensor_parallel import inference_layers
    from megatron.core.transformer.moe import experts, token_dispatcher_inference

    from megatron_rl.device import machine

    def allocate(buffer, size_in_mb, process_group):
        buffer.size_mb, buffer.init_failure_reason = size_in_mb, None
        buffer.symm_buffer = torch.empty(size_in_mb * 2**20, dtype=torch.uint8, device="cuda")
        buffer.symm_mem_hdl = SimpleNamespace(group=process_group, multicast_ptr=int(has_switch))

    gpu_on_cpu.graphs()
    if not permutes_in_triton:
        wrap("megatron.core.transformer.moe.token_dispatcher:MoEAlltoAllTokenDispatcher.__init__", _permuting_in_torch)
    machine.capability, machine.gpu_memory_bytes = lambda: (9, 0), lambda: int(memory_gb * 1e9)
    symmetric_memory.SymmetricMemoryBuffer.__init__ = allocate
    experts.vllm_fused_moe = _experts
    inference_layers.are_tensors_nvls_eligible = lambda *tensors: all(each.nbytes % 16 == 0 for each in tensors)
    if has_switch:  # if not, Megatron's own kernels stay, and fail on a CPU as they would there
        inference_layers.multimem_all_gather = _all_gather
        inference_layers.multimem_reduce_scatter = _reduce_scatter
        inference_layers.fused_multimem_rs_add_norm_ag = _reduce_add_norm_gather
        token_dispatcher_inference.fused_metadata_update = _count_tokens
        token_dispatcher_inference.multimem_all_gatherv_3tensor = _all_gather_unequal
        token_dispatcher_inference.multimem_reduce_scatter_v = _reduce_scatter_unequal
        token_dispatcher_inference.mask_routing_padding = _mask_padding
