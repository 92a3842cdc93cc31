"""The real flash-linear-attention in Triton's interpreter, as a bin's levels call it. `make test-gpu-code` runs it.

The package is installed apart, since transformers would use it too, on a CPU where it cannot run.
"""

import sys
from pathlib import Path

import pytest
import torch

from tests import delta_on_cpu, kernel_runs

pytestmark = kernel_runs.needs_triton
run = pytest.fixture(kernel_runs.running, scope="module", name="run")
INSTALLED = Path(sys.prefix) / "fla"


class Index(int):
    """The interpreter counts a loop in Python's integers, where a compiled kernel has tensors."""

    def to(self, dtype):
        return self


def let_the_interpreter_take_its_kernels():
    from triton.runtime import autotuner, interpreter

    # Tuning would time each configuration on a device.
    autotuner.Autotuner.run = lambda self, *args, **kwargs: self.fn.run(*args, **kwargs, **self.configs[0].all_kwargs())
    launch = interpreter.InterpretedFunction.run

    def with_indices(kernel, *args, **kwargs):
        kernel.fn.__globals__["range"] = lambda *bounds: map(Index, range(*bounds))
        launch(kernel, *args, **kwargs)
        del kernel.fn.__globals__["range"]

    interpreter.InterpretedFunction.run = with_indices


def errors():
    from megatron_rl.device import delta_rule
    from megatron_rl.packing.levels import Level

    sys.path.append(str(INSTALLED))
    if not kernel_runs.GPU:
        let_the_interpreter_take_its_kernels()
    assert delta_rule.fla_lack() is None
    torch.manual_seed(0)
    starts, device = torch.tensor([0, 5, 75, 76]), kernel_runs.DEVICE
    halves = [torch.randn(1, 76, heads, 16).to(kernel_runs.HALF) for heads in (1, 1, 2)]
    inputs = [*halves, -torch.rand(1, 76, 2) / 5, torch.rand(1, 76, 2), torch.randn(3, 2, 16, 16)]
    *inputs, states = leaves = [each.to(device).requires_grad_() for each in inputs]
    actual = delta_rule.scan_level(inputs, Level(starts.to(device), starts, None), states, keeps=True, by_fla=True)
    sequences = zip(*(each[0].float().split(starts.diff().tolist()) for each in inputs), states, strict=True)
    outputs, lasts = zip(*(delta_on_cpu.recurrence(*own) for own in sequences), strict=True)
    expected, probes = (torch.cat(outputs)[None], torch.stack(lasts)), [torch.randn_like(each) for each in actual]
    pairs = zip(
        *((*results, *torch.autograd.grad(results, leaves, probes)) for results in (actual, expected)), strict=True
    )
    return [float(((ours - theirs).float().norm() / theirs.float().norm()).detach()) for ours, theirs in pairs]


def test_outputs_states_and_all_gradients_follow_the_rule(run):
    found = run(errors)
    print(f"worst relative error {max(found):.1e}")
    assert len(found) == 8 and max(found) < kernel_runs.TOLERANCE[kernel_runs.HALF]
