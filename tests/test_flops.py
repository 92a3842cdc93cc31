"""A run's FLOPs and MFU, against a count on paper from its rollouts."""

import pytest

from tests import tiny
from tests.launcher import train
from tests.test_layouts import EP2, PP2, TP2

HIDDEN, QUERIES, KEYS, LAYERS, PEAK = 32, 32, 16, 4, 0.001
ATTENTION = 2 * HIDDEN * (QUERIES + KEYS)
# For each token and layer: SwiGLU's three matrices; or the router, and those of two experts.
WEIGHTS = {"llama": ATTENTION + 3 * HIDDEN * 48, "qwen3_moe": ATTENTION + 4 * HIDDEN + 2 * 3 * HIDDEN * 24}


LAYOUTS = [("llama", "", 1), ("llama", PP2, 2), ("qwen3_moe", f"{TP2} {EP2}", 4)]


@pytest.mark.parametrize(("kind", "layout", "ranks"), LAYOUTS)
def test_flops(out, tmp_path, kind, layout, ranks):
    prompt, lengths = 9, [3, 5, 8, 2]
    rollouts = [
        {"group": 0, "prompt_tokens": [5] * prompt, "response_tokens": [7] * length, "reward": length}
        for length in lengths
    ]
    model = tiny.make_model(tmp_path / "model", kind, head_dim=8, **tiny.EXPERTS)
    flags = f"--train-iters 1 --lr 1e-3 --grpo-kl-beta 0 --rl-peak-tflops {PEAK} --no-rl-prefix-sharing {layout}"
    recorded = tiny.record(tmp_path / "recorded", rollouts)
    (line,) = train(out, "--hf-model", model, "--rl-replay-rollouts", recorded, flags, ranks=ranks).steps
    read = [prompt + length - 1 for length in lengths]
    flops = 6 * LAYERS * WEIGHTS[kind] * sum(read) + 6 * tiny.VOCAB * HIDDEN * sum(lengths)
    flops += 12 * LAYERS * QUERIES * sum(count * count / 2 for count in read)
    assert line["throughput/tflops_per_gpu"] * 1e12 * line["time/train"] * ranks == pytest.approx(flops, rel=1e-6)
    assert line["throughput/mfu"] == pytest.approx(line["throughput/tflops_per_gpu"] / PEAK)
