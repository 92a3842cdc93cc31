"""How far rounding alone moves the preflight's figures: transformers in bf16, and with emulated FP8, against fp32.

FP8 is emulated as the hybrid format with one scale a tensor: each layer's weights and inputs are rounded to E4M3, and
its output's gradient to E5M2. Matmuls are taken in fp32 and rounded, as tensor cores do, which is also quick on a CPU.
"""

import argparse
import dataclasses
import tempfile
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
import transformers

from megatron_rl.jsonl import read_jsonl
from megatron_rl.preflight import reference, workload


def rounded(tensor, dtype):
    scale = torch.finfo(dtype).max / tensor.abs().max().float().clamp(min=1e-30) if dtype.itemsize == 1 else 1
    return (tensor.float() * scale).to(dtype).float() / scale


class Matmul(torch.autograd.Function):
    @staticmethod
    def forward(context, inputs, weight, forward_type, backward_type):
        context.save_for_backward(inputs, weight)
        context.types = forward_type, backward_type
        return (rounded(inputs, forward_type) @ rounded(weight, forward_type).T).bfloat16()

    @staticmethod
    def backward(context, gradient):
        inputs, weight = (rounded(each, context.types[0]) for each in context.saved_tensors)
        gradient = rounded(gradient, context.types[1])
        return (gradient @ weight).bfloat16(), gradient.flatten(0, -2).T @ inputs.flatten(0, -2), None, None


def measure(folder, size, rollouts, precision):
    def linear(inputs, weight, bias=None):
        is_fp8 = precision == "fp8" and len(weight) not in (size.vocabulary, size.experts)  # the head, and routers
        types = (torch.float8_e4m3fn, torch.float8_e5m2) if is_fp8 else (torch.bfloat16,) * 2
        return Matmul.apply(inputs, weight, *types)

    model = reference.load(folder)
    for parameter in model.parameters() if precision != "fp32" else ():
        parameter.data = parameter.data.bfloat16()
    with mock.patch("torch.nn.functional.linear", F.linear if precision == "fp32" else linear):
        with torch.no_grad():
            logprobs = torch.cat([reference.logprobs(model, rollout) for rollout in rollouts])
        return {name: each.float() for name, each in reference.gradient(model, rollouts).items()}, logprobs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=workload.SIZES, default="narrow")
    parser.add_argument("--groups", type=int, default=4)
    parser.add_argument("--experts", type=int, default=0)
    parser.add_argument("--longest", type=int, default=48)
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    size = dataclasses.replace(workload.SIZES[args.size], layers=28, longest=args.longest, experts=args.experts)
    with tempfile.TemporaryDirectory() as folder:
        model = workload.write_model(Path(folder, "model"), size)
        files = workload.write_rollouts(Path(folder, "rollouts"), size, workload.uneven_lengths(size, args.groups), 1)
        rollouts = [rollout for _, rollout in read_jsonl(next(files.iterdir()))]
        exact, exact_logprobs = measure(model, size, rollouts, "fp32")
        for precision in ("bf16", "fp8"):
            gradient, logprobs = measure(model, size, rollouts, precision)
            (name, error), gaps = reference.worst_tensor(gradient, exact), (logprobs - exact_logprobs).abs()
            print(
                f"{precision}: worst gradient error {error:.3f}, in {name}; "
                f"norm {reference.norm(gradient) / reference.norm(exact) - 1:+.4f}; "
                f"log-prob gap over {len(gaps)} tokens: mean {gaps.mean():.3f}, max {gaps.max():.3f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
