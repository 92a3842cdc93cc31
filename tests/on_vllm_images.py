"""A tiny SmolVLM through a real vLLM server: `scripts/with_vllm.sh .venv/bin/pytest tests/on_vllm_images.py`."""

import contextlib
import json
from pathlib import Path

import pytest
import torch

from megatron_rl.envs.images import read_images
from megatron_rl.generation.vllm.scoring import RemoteScorer
from megatron_rl.rollout import Rollout
from megatron_rl.runtime.command import load_tokenizer
from tests import oracle, tiny_vlm
from tests.launcher import train
from tests.on_vllm import Vllm, wait_until
from tests.test_images import LIVE, assert_sampled_from, seeing_oracle  # noqa: F401

SETTINGS = {
    "plain": ("", {}),
    "unsplit": (
        "--rl-image-size 24 --no-rl-image-splitting",
        {"size": {"longest_edge": 24}, "do_image_splitting": False},
    ),
}


@pytest.fixture(scope="module", params=SETTINGS)
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    server = Vllm(tiny_vlm.make_model(folder / "model", head_dim=32, max_position_embeddings=1024), folder / "vllm.log")
    server.flags, server.options = SETTINGS[request.param]
    server.start("--enable-scale-out", "--mm-processor-kwargs", json.dumps(server.options))
    try:
        wait_until(lambda: server.ask("/v1/models"))
        yield server
    finally:
        server.kill()


def test_the_reference_sees_each_picture_and_a_sampled_placeholder_is_a_token(server):
    args = {"rl_image_size": 24, "rl_image_splitting": False} if server.options else None
    vision, model = (
        load_tokenizer(str(server.model), args=args).vision,
        tiny_vlm.load(server.model).requires_grad_(False),
    )
    for seed in (0, 1):
        pictures = [tiny_vlm.picture(seed), tiny_vlm.picture(2, (40, 12))]
        inputs = tiny_vlm.inputs(tiny_vlm.processor(server.model), ["a", None, "b", None], pictures, **server.options)
        rollout = Rollout(inputs["input_ids"][0].tolist(), [7, tiny_vlm.PLACEHOLDER, 9, 11])
        rollout.images = tuple(map(vision.place, read_images(pictures, Path())))
        with contextlib.closing(RemoteScorer([server.url], None, 60, lambda: None)) as scorer:
            (scores,) = scorer.logprobs([rollout])
        expected = oracle.logprobs(model, vars(rollout) | {"inputs": inputs}).float()
        torch.testing.assert_close(torch.from_numpy(scores), expected, atol=1e-3, rtol=0)


def test_the_server_samples_from_the_pushed_weights(server, out, tmp_path):
    flags = "--langrl-env-config", tiny_vlm.make_environment(tmp_path), "--rl-generator vllm --rl-vllm-url", server.url
    run = train(out, "--hf-model", server.model, LIVE, server.flags, *flags)
    gap = assert_sampled_from(out / "hf" / "iter_0000001", run.rollouts(2), 1e-3)
    mismatch = max(line["rl/logprob_mismatch_max"] for line in run.steps)
    print(f"the server differs from transformers by {gap:.1e}, and from the trainer by {mismatch:.1e}")
    assert mismatch < 1e-3 < run.steps[1]["rl/kl_term"]
