"""The step line, on a clock that the test moves."""

import io
from types import SimpleNamespace

import pytest

from megatron_rl.runtime import console


@pytest.fixture
def lines(monkeypatch):
    """Each step is (seconds, of those generating), and `between` more seconds pass before it."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(console, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def lines(steps, iterations, period=1, start=0, between=0, metrics=None):
        shown = console.Console(out := io.StringIO(), out, speaks=True)
        for iteration, (seconds, generating) in enumerate(steps, start + 1):
            clock.now += between + seconds
            times = {"time/step": seconds} | ({} if generating is None else {"time/generate": generating})
            shown.step(iteration, iterations, (metrics or {}) | times, period)
        return out.getvalue().splitlines()

    return lines


def left(lines):
    return [line.rpartition("  ")[2].removesuffix(" left") if line.endswith(" left") else None for line in lines]


def test_the_time_left_is_exact_from_the_first_step_when_only_every_third_generates(lines):
    steps = ([(22, 20), (2, 0), (2, 0)] * 3)[:8]
    assert left(lines(steps, 8, period=3)) == [*(f"{sum(s for s, _ in steps[n:])} s" for n in range(1, 8)), None]


def test_a_run_that_continues_inside_a_rollout_batch_waits_for_a_step_that_generates(lines):
    assert left(lines([(9, 0), (2, 0), (22, 20), (2, 0)], 109, 3, start=101)) == [None, None, "30 s", "28 s"]


def test_it_forgets_the_warm_up_and_old_steps_and_counts_the_time_between_steps(lines):
    assert left(lines([(600, 1), (10, 1)], 1002)) == ["166 h 50 min", "2 h 47 min"]
    assert left(lines([(1, 1)] * 50 + [(6, 1)] * 20, 170))[-1] == "10 min"
    assert left(lines([(2, 1)] * 3, 13, between=3))[-1] == "50 s"


def test_other_methods_losses_and_a_run_that_never_generates(lines):
    metrics = {"sft/loss": 1.5, "distill/kl": 0.25, "value_model/loss": 0.125}
    assert lines([(2, None)] * 2, 2, metrics=metrics) == [
        "step 1/2  sft loss 1.5000  kl 0.2500  value loss 0.1250  2.0 s  2 s left",
        "step 2/2  sft loss 1.5000  kl 0.2500  value loss 0.1250  2.0 s",
    ]
    assert lines([(2, 0.0)], 1) == ["step 1/1  2.0 s (0.0 generating)"]
