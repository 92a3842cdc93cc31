"""The real SmolVLM-256M, against transformers."""

import shutil

import pytest
import torch
import transformers

from tests import oracle, tiny, tiny_vlm
from tests.launcher import train, write_lines
from tests.test_images import seeing_oracle  # noqa: F401
from tests.tiny_vlm import picture


def test_smolvlm_256m_matches_transformers(out, tmp_path):
    try:
        transformers.utils.cached_file(tiny_vlm.SMOLVLM, "model.safetensors")
    except OSError:
        pytest.skip(f"cannot download {tiny_vlm.SMOLVLM}")
    env = tiny.make_coin_environment(tmp_path)
    picture(0, (300, 200)).save(tmp_path / "a.jpg")
    for name in ("train", "eval"):
        write_lines(tmp_path / f"{name}.jsonl", [{"prompt": "Describe the image.", "images": "a.jpg"}])
    flags = (
        "--grpo-prompts-per-step 1 --grpo-group-size 2 --grpo-iterations 1 --rl-max-new-tokens 8 --seq-length 128 "
        "--train-iters 1 --lr 1e-6 --optimizer sgd --grpo-kl-beta 0 --grpo-entropy-term-weight 0.1 --eval-iters 0 "
        "--rl-image-size 512 --rl-export-hf-interval 0 --rl-reward-workers 1 --no-save-optim"
    )
    run = train(out, "--hf-model", tiny_vlm.SMOLVLM, "--langrl-env-config", env, flags)
    shutil.rmtree(out / "checkpoints")
    model, processor = tiny_vlm.load(tiny_vlm.SMOLVLM).requires_grad_(False), tiny_vlm.processor(tiny_vlm.SMOLVLM)
    rollout = next(tiny_vlm.with_inputs(run.rollouts(1), processor, size={"longest_edge": 512}))
    sampler = float((oracle.logprobs(model, rollout) - torch.tensor(rollout["logprobs"])).abs().max())
    trainer = run.steps[0]["rl/logprob_mismatch_max"]
    print(f"sampler against transformers {sampler:.1e}, trainer against sampler {trainer:.1e}")
    assert sampler + trainer < 1e-3
