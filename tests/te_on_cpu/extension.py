"""`transformer_engine_torch` in plain PyTorch, as far as this project reaches it. Any other function raises.

FP8 has one scale a tensor (the tensorwise and delayed recipes). As on an H100, a matmul reads the transposed copy
of an operand where it needs one, and refuses sizes that cuBLAS would.
"""

import enum
import sys

import torch

_DTYPES = {
    "kByte": torch.uint8,
    "kInt32": torch.int32,
    "kFloat32": torch.float32,
    "kFloat16": torch.float16,
    "kBFloat16": torch.bfloat16,
    "kFloat8E4M3": torch.float8_e4m3fn,
    "kFloat8E5M2": torch.float8_e5m2,
    **dict.fromkeys(["kFloat8E8M0", "kFloat4E2M1", "kFloat8UE5M3"]),
}
DType = enum.IntEnum("DType", list(_DTYPES), start=0)
FP8FwdTensors = enum.IntEnum(
    "FP8FwdTensors", [f"GEMM{n}_{part}" for n in "123" for part in ("INPUT", "WEIGHT", "OUTPUT")], start=0
)
FP8BwdTensors = enum.IntEnum(
    "FP8BwdTensors", [f"GRAD_{part}{n}" for n in "123" for part in ("OUTPUT", "INPUT")], start=0
)
NVTE_Fused_Attn_Backend = enum.IntEnum(
    "NVTE_Fused_Attn_Backend", {"NVTE_No_Backend": -1, "NVTE_F16_arbitrary_seqlen": 1, "NVTE_FP8": 2}
)


class _Member(str):
    def __int__(self):
        return hash(self)


class _Missing(type):
    """A class or function that is only mentioned, or an enumeration whose members are their names."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _Member(name)

    def __call__(cls, *args, **kwargs):
        raise NotImplementedError(f"the stand-in for Transformer Engine's extension has no {cls.__name__}")


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return globals().setdefault(name, _Missing(name, (), {}))


layernorm_fwd, layernorm_bwd = map(__getattr__, ["layernorm_fwd", "layernorm_bwd"])  # looked for after `import *`


def get_cudnn_version():
    return 92100


def get_cublasLt_version():
    return 130000


def get_num_cublas_streams():
    return 1


def _torch_dtype(dtype):
    return _DTYPES[DType(int(dtype)).name]


# Casts


def _is_fp8(tensor):
    return hasattr(tensor, "_scale_inv")


def _values(tensor, by_columns=False):
    if not _is_fp8(tensor):
        return tensor.detach().float()
    assert not (by_columns and tensor._transpose_invalid), "the transposed copy is missing or out of date"
    data = tensor._transpose.movedim(0, -1) if by_columns else tensor._data
    return data.view(_torch_dtype(tensor._fp8_dtype)).float() * tensor._scale_inv


def _amax(values):
    return values.abs().max() if values.numel() else torch.tensor(0.0)


def create_empty_quantized_tensor(quantizer, shape, dtype, device, pin_memory):
    module = sys.modules["transformer_engine.pytorch.tensor.float8_tensor"]
    parts = {
        "data": torch.zeros(shape, dtype=torch.uint8) if quantizer.rowwise_usage else None,
        "data_transpose": torch.zeros(shape[-1], *shape[:-1], dtype=torch.uint8)
        if quantizer.columnwise_usage
        else None,
        "fp8_scale_inv": torch.ones(1),
        "fp8_dtype": quantizer.dtype,
        "quantizer": quantizer,
    }
    if quantizer.internal:
        return module.Float8TensorStorage(fake_dtype=dtype, **parts)
    return module.Float8Tensor(shape=shape, dtype=dtype, device=torch.device("cpu"), **parts)


@torch.no_grad()
def quantize(tensor, quantizer, output=None, noop=None):
    if quantizer is None:
        return tensor
    if output is None:
        output = create_empty_quantized_tensor(quantizer, list(tensor.shape), tensor.dtype, None, False)
    values, dtype = _values(tensor), _torch_dtype(quantizer.dtype)
    amax, most = _amax(values), torch.finfo(dtype).max
    if type(quantizer).__name__ == "Float8Quantizer":
        scale = quantizer.scale
        quantizer.amax.copy_(torch.maximum(quantizer.amax, amax))
    else:
        if quantizer.with_amax_reduction:
            torch.distributed.all_reduce(amax, torch.distributed.ReduceOp.MAX, quantizer.amax_reduction_group)
        scale = torch.where(amax > 0, most / amax, 1.0)
    data = (values * scale).clamp(-most, most).to(dtype).view(torch.uint8)
    inverse = 1 / scale
    if noop is not None:
        data, inverse = torch.where(noop == 1, output._data, data), torch.where(noop == 1, output._scale_inv, inverse)
    output._scale_inv.copy_(inverse)
    if output._data is not None:
        output._data.copy_(data.view_as(output._data))
    if not quantizer.columnwise_usage:
        output._transpose = None
    else:
        output._transpose = fp8_transpose(data, dtype, output._transpose)
    output._transpose_invalid = output._transpose is None
    return output


def split_quantize(tensor, split_sections, quantizer_list, disable_bulk_allocation=False):
    return [quantize(*pair) for pair in zip(tensor.split(split_sections), quantizer_list, strict=True)]


def bgrad_quantize(grad, quantizer):
    return grad.flatten(0, -2).sum(0), quantize(grad, quantizer)


def fp8_transpose(data, dtype, out=None):
    transposed = data.movedim(-1, 0)
    return transposed.contiguous() if out is None else out.copy_(transposed.reshape(out.shape))


def compute_amax(tensor, amax):
    amax.copy_(_amax(tensor))


def multi_tensor_compute_scale_and_scale_inv(chunk, flag, lists, most, powers_of_two, epsilon):
    for amax, scale, inverse in zip(*lists, strict=True):
        inverse.copy_(1 / scale.copy_(torch.where(amax > 0, most / amax, 1.0)))


def fused_amax_and_scale_update_after_reduction(reduced, histories, scales, algorithm, dtype, margin):
    for newest, history, scale in zip(reduced.split([len(each) for each in scales]), histories, scales, strict=True):
        history[0] = newest
        amax = history.amax(0) if algorithm == "max" else newest
        scale.copy_(torch.where(amax > 0, torch.finfo(_torch_dtype(dtype)).max / amax / 2**margin, scale))
        history.copy_(history.roll(-1, 0))[0] = 0


def fused_multi_row_padding(source, out, rows, padded_rows):
    for part, place in zip(source.split(rows), out.zero_().split(padded_rows), strict=True):
        place[: len(part)] = part


def fused_multi_row_unpadding(source, out, padded_rows, rows):
    for part, place in zip(source.split(padded_rows), out.split(rows), strict=True):
        place.copy_(part[: len(place)])


# Matmuls and norms


@torch.no_grad()
def generic_gemm(
    a, transa, b, transb, out, quantizer, dtype, bias, bias_dtype, gelu, gelu_in, grad, workspace, size, accumulate,
    split_accumulator, *, comm_overlap=None, comm_type=None, extra_output=None, bulk_overlap=False, alpha=1, beta=None,
):  # fmt: skip
    """cuBLAS counts by columns, so this is b·a in torch's terms."""
    assert not gelu and comm_overlap is None and alpha == 1 and _is_fp8(a) == _is_fp8(b)
    assert _is_fp8(a) or a.dtype == b.dtype
    left, right = _values(b, by_columns=transb), _values(a, by_columns=not transa).flatten(0, -2)
    left, right = left.flatten(0, -2).T if transb else left, right.T if transa else right
    if _is_fp8(a):
        assert not (right.shape[0] % 16 or right.shape[1] % 16), f"an FP8 matmul of {left.shape} and {right.shape}"
    result, bias_grad = left @ right, None
    if bias is not None and grad:
        bias_grad = left.sum(1).to(bias.dtype)
    elif bias is not None:
        result += bias
    if out is None:
        return quantize(result.to(b.dtype if dtype is None else _torch_dtype(dtype)), quantizer), bias_grad, None, None
    return out.copy_(result.view_as(out) + out if accumulate else result.view_as(out)), bias_grad, None, None


def te_general_grouped_gemm(
    a, transa, b, transb, out, dtype, rows, biases, bias_dtype, single_output, gelu_in, grad, workspaces, size,
    accumulate, split_accumulator, sm_count,
):  # fmt: skip
    for one_a, one_b, place, bias in zip(a, b, out[0].split(rows) if single_output else out, biases, strict=True):
        bias = bias if bias.numel() else None
        inputs = one_a, transa, one_b, transb, place, None, dtype, bias, None, 0, None, grad, 0, 0, accumulate, 0
        if (of_bias := generic_gemm(*inputs)[1]) is not None:
            bias.copy_(of_bias)
    return biases


@torch.no_grad()
def rmsnorm_fwd(x, weight, eps, out, quantizer, dtype, sm_margin, zero_centered):
    assert out is None
    weight = weight.float() + 1 if zero_centered else weight
    rsigma = (x.float().square().mean(-1) + eps).rsqrt()
    return quantize((x * rsigma[..., None] * weight).to(_torch_dtype(dtype)), quantizer), None, rsigma.flatten()


def rmsnorm_bwd(grad, x, rsigma, weight, sm_margin, zero_centered):
    grad, unit = grad.float().view(-1, len(weight)), x.view(-1, len(weight)) * rsigma[:, None]
    scaled = grad * (weight.float() + 1 if zero_centered else weight)
    grad_x = rsigma[:, None] * (scaled - unit * (scaled * unit).mean(-1, keepdim=True))
    return grad_x.to(x.dtype).view_as(x), (grad * unit).sum(0).to(weight.dtype)


# Attention


def get_fused_attn_backend(params):
    if _torch_dtype(params.qkv_dtype).itemsize == 2 and params.head_dim_qk % 8 == params.head_dim_v % 8 == 0:
        return NVTE_Fused_Attn_Backend.NVTE_F16_arbitrary_seqlen, ""
    return NVTE_Fused_Attn_Backend.NVTE_No_Backend, "cuDNN takes 16-bit heads whose dimension is a multiple of 8"


def _attend(q, k, v, query_starts, key_starts, most_queries, most_keys, scale, layout, mask, window, bottom_right):
    assert (layout, mask, bottom_right) == ("NVTE_THD_THD_THD", "NVTE_PADDING_CAUSAL_BOTTOM_RIGHT_MASK", True)
    assert most_queries <= most_keys and (query_starts[-1], key_starts[-1]) == (len(q), len(k))
    assert query_starts.diff().max() <= most_queries and key_starts.diff().max() <= most_keys
    rows, columns = torch.arange(len(q)), torch.arange(len(k))
    span = torch.searchsorted(query_starts, rows, right=True)  # as tensors, so that a recorded graph follows them
    own = (key_starts[span] - query_starts[span] + rows)[:, None]
    visible = (columns >= key_starts[span - 1, None]) & (columns <= own)
    assert window[1] == 0
    if window[0] >= 0:
        visible = visible & (columns >= own - window[0])
    by_head = (each.float().transpose(0, 1) for each in (q, k, v))
    out = torch.nn.functional.scaled_dot_product_attention(*by_head, visible, scale=scale, enable_gqa=True)
    return out.transpose(0, 1).contiguous().to(q.dtype)


def fused_attn_fwd(
    most_queries, most_keys, is_training, scale, dropout, zero_fill, layout, out_format, scale_format, bias_type, mask,
    softmax, window, bottom_right, query_starts, key_starts, q, k, v, *unused,
):  # fmt: skip
    assert not dropout
    out = _attend(q, k, v, query_starts, key_starts, most_queries, most_keys, scale, layout, mask, window, bottom_right)
    return [out, torch.tensor(is_training), torch.empty(0)]


def fused_attn_bwd(
    most_queries, most_keys, scale, dropout, zero_fill, layout, out_format, grad_format, grads_layout, scale_format,
    grad_scale_format, bias_type, mask, softmax, window, bottom_right, deterministic, query_starts, key_starts, q, k, v,
    out, grad, dtype, kept, *unused,
):  # fmt: skip
    assert kept[0], "the forward pass was not told that a backward pass would follow"
    with torch.enable_grad():
        inputs = [each.detach().requires_grad_() for each in (q, k, v)]
        out = _attend(
            *inputs, query_starts, key_starts, most_queries, most_keys, scale, layout, mask, window, bottom_right
        )
    return [*torch.autograd.grad(out, inputs, grad.view_as(out)), None, None]


# Optimizers


def multi_tensor_scale(chunk, flag, lists, scale):
    for source, target in zip(*lists, strict=True):
        target.detach().copy_(source.detach() * scale)


multi_tensor_scale_tensor = multi_tensor_scale


def multi_tensor_l2norm(chunk, flag, lists, per_tensor=False):
    norms = torch.stack([tensor.float().norm() for tensor in lists[0]])
    return norms.norm().view(1), norms


@torch.no_grad()
def multi_tensor_adam(chunk, flag, lists, lr, beta1, beta2, eps, step, is_decoupled, corrects_bias, weight_decay):
    assert is_decoupled and corrects_bias
    for grad, weight, mean, square, *master in zip(*lists, strict=True):
        exact = master[0] if master else weight
        mean.lerp_(grad.float(), 1 - beta1)
        square.lerp_(grad.float().square(), 1 - beta2)
        exact -= lr * (mean / (1 - beta1**step) / ((square / (1 - beta2**step)).sqrt() + eps) + weight_decay * exact)
        weight.copy_(exact)


@torch.no_grad()
def multi_tensor_sgd(chunk, flag, lists, weight_decay, momentum, dampening, lr, nesterov, is_first, decays_late, scale):
    assert not (momentum or weight_decay)
    for grad, weight, _ in zip(*lists, strict=True):
        weight -= lr * scale * grad
