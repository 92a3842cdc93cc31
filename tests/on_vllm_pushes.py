"""Adapters, a kept cache and the order of a push, on real vLLM servers. `make test-vllm` runs this file."""

import contextlib
import re
import time

import torch
import transformers

from tests import tiny
from tests.launcher import train
from tests.on_vllm import Vllm, wait_until
from tests.test_vllm import SMALL, versions
from tests.test_vllm_generator import Client

SIZES = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 32, "max_position_embeddings": 1024}
FLAGS = f"{SMALL} --lr 0.01 --grpo-kl-beta 0 --eval-iters 0 --rl-reward-workers 1 --rl-generator vllm --rl-vllm-url"


@contextlib.contextmanager
def serving(model, *flags):
    server = Vllm(model, model.parent / "vllm.log")
    server.start(*flags)
    try:
        wait_until(lambda: server.ask("/v1/models"))
        yield server
    finally:
        server.kill()


def test_a_server_with_other_weights_takes_adapters_and_then_merged_weights(tmp_path, env, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")
    model = tiny.make_model(tmp_path / "model", **SIZES)
    with serving(tiny.make_model(tmp_path / "other", seed=1, **SIZES), "--enable-lora") as server:
        flags = "--hf-model", model, "--langrl-env-config", env, FLAGS, server.url, "--train-iters 4"
        alone = train(tmp_path / "alone", *flags, "--rl-lora-rank 4 --tensor-model-parallel-size 2", ranks=2)
        log = server.log.read_text()
        assert (log.count("POST /collective_rpc"), log.count("POST /v1/load_lora_adapter")) == (1, 4)
        merged = train(tmp_path / "merged", *flags, "--rl-lora-rank 32")
    assert "merged weights" not in alone.err and "takes no adapters of rank 32" in merged.err
    for run in (alone, merged):
        print(f"\nlargest log-prob gap {max(line['rl/logprob_mismatch_max'] for line in run.steps):.1e}")
        for step, line in enumerate(run.steps, 1):
            assert line["rl/logprob_mismatch_max"] < 1e-3 < line["grad_norm"] and versions(run, step) == {step - 1}


def test_vllm_holds_back_no_more_than_one_layers_experts(tmp_path, env, monkeypatch):
    """Its debug log has a line for each tensor that a module holds back, and one when the module is whole.

    vLLM's CPU build computes wrongly with any experts that it has reloaded, so the run ends at its first check.
    """
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "DEBUG")
    model = tiny.make_model(tmp_path / "model", "qwen3_moe", **SIZES, **tiny.EXPERTS | {"moe_intermediate_size": 32})
    with serving(model) as server:
        flags = "--hf-model", model, "--langrl-env-config", env, FLAGS, server.url, "--train-iters 1"
        train(tmp_path / "run", *flags, "--expert-model-parallel-size 2", ranks=2, check=False)
    held = most = whole = 0
    for event in re.findall(r"layerwise.*(?:Experts|MoE)\w*: (Processed|\d+ / \d+)", server.log.read_text()):
        held, whole = (0, whole + 1) if event == "Processed" else (held + 1, whole)
        most = max(most, held)
    assert (most, whole) == (3 * tiny.EXPERTS["num_experts"], 4)  # three matrices an expert, and four layers


def test_requests_that_are_kept_across_pushes_have_each_tokens_version(tmp_path):
    """The versions differ only in the last norm, so old keys and values are right, and transformers is an oracle."""
    model = tiny.make_model(tmp_path / "model", **SIZES, tie_word_embeddings=False)
    models = [transformers.AutoModelForCausalLM.from_pretrained(model).requires_grad_(False) for _ in range(3)]
    for each in models:
        each.model.norm.weight += 0.3 * torch.randn_like(each.model.norm.weight)
    with serving(model, "--enable-scale-out") as server:
        client = Client([server], model, models, tmp_path / "weights", keeps_cache=True, timeout=120)
        with contextlib.closing(client.generator):
            client.enter(0).submit(4, 600)
            while client.generator.tokens_sampled < 20:
                time.sleep(0.005)
            done = client.enter(1).enter(2).finish()
    assert all([version for _, version in each.later_versions] == [1, 2] for each in done)
    assert server.log.read_text().count("POST /inference/v1/generate") == 4
