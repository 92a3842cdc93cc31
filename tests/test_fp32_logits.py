"""`--rl-fp32-logits`: a 16-bit model's logits are not rounded, in the engine or in the trainer."""

import functools
import json

import pytest
import torch

from megatron_rl.device import backend
from megatron_rl.device.patching import intercept
from tests.launcher import train

SMALL = (
    "--grpo-prompts-per-step 2 --grpo-group-size 2 --rl-max-new-tokens 4 --lr 0.01 --train-iters 1 --eval-iters 0 "
    "--grpo-kl-beta 0 --rl-reward-workers 1"
)


def test_the_cpus_matmul_then_equals_that_of_float64(monkeypatch):
    monkeypatch.setattr(backend.cpu, "widens_operands", True)
    monkeypatch.setattr(backend.cpu, "_WIDENED_COLUMNS", 7)
    hidden, weight = torch.randn(5, 16).bfloat16(), torch.randn(30, 16).bfloat16()
    torch.testing.assert_close(backend.cpu.matmul(hidden, weight.T), (hidden.double() @ weight.double().T).float())


def note_whether_logits_are_rounded(path):
    def noted(side, original, logits, *args, **kwargs):
        with path.open("a") as file:
            print(json.dumps([side, torch.equal(logits, logits.bfloat16().float())]), file=file)
        return original(logits, *args, **kwargs)

    intercept("megatron_rl.generation.megatron.controller:choose_tokens", functools.partial(noted, "engine"))
    intercept("megatron_rl.device.cpu.backend:logit_statistics", functools.partial(noted, "trainer"))


@pytest.mark.parametrize(("flag", "is_rounded"), [("--rl-fp32-logits", False), ("", True)])
def test_engine_and_trainer_round_alike(out, tmp_path, model, env, flag, is_rounded):
    watch = functools.partial(note_whether_logits_are_rounded, notes := tmp_path / "notes")
    run = train(out, "--hf-model", model, "--langrl-env-config", env, SMALL, "--bf16", flag, before=watch)
    seen = {tuple(json.loads(line)) for line in notes.read_text().splitlines()}
    assert seen == {("engine", is_rounded), ("trainer", is_rounded)} and "fp32-logits" not in run.err


def test_it_is_silent_in_a_float32_run(out, model, env):
    run = train(out, "--hf-model", model, "--langrl-env-config", env, SMALL, "--rl-fp32-logits --rl-dry-run 1")
    assert "fp32-logits" not in run.out + run.err


def test_a_vllm_server_that_rounds_is_named(out, model, env, serve):
    rounds, does_not = servers = [serve(dtype=torch.bfloat16) for _ in range(2)]
    does_not.hf_overrides = {"head_dtype": "float32"}
    urls = "--rl-generator vllm --rl-vllm-url", *(server.url for server in servers)
    run = train(out, "--hf-model", model, "--langrl-env-config", env, SMALL, "--bf16 --rl-fp32-logits", *urls)
    (line,) = (line for line in run.err.splitlines() if "fp32-logits" in line)
    assert f"{rounds.url}," in line and "head_dtype" in line
