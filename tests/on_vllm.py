"""The quickstart through a real vLLM server, which is killed on the way. `make test-vllm` runs this file."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import httpx
import pytest
import torch
import transformers

from megatron_rl.generation.vllm.scoring import RemoteScorer
from megatron_rl.rollout import Rollout
from tests.launcher import free_port, read_lines
from tests.tiny import SMOLLM
from tests.vllm_stand_in import logprobs_of

QUICKSTART = Path(__file__).parents[1] / "examples" / "quickstart"
VARIABLES = {
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_KVCACHE_SPACE": "2",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}
STEPS, KILLED_IN = 12, 6


class Vllm:
    def __init__(self, model, log):
        self.model, self.log, self.port = model, log, free_port()
        self.url, self.http = f"http://127.0.0.1:{self.port}", httpx.Client(trust_env=False)

    def start(self, *more):
        words = [os.environ["VLLM_PYTHON"], "-m", "vllm.entrypoints.openai.api_server", "--model", self.model]
        flags = f"--host 127.0.0.1 --port {self.port} --dtype float32 --enforce-eager --max-model-len 1024"
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                [*words, *flags.split(), "--logprobs-mode", "processed_logprobs", *more],
                env=os.environ | VARIABLES,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def ask(self, path):
        assert self.process.poll() is None, self.log.read_text()[-3000:]
        with contextlib.suppress(httpx.TransportError):
            return self.http.get(self.url + path).text
        return ""

    def tokens_sampled(self):
        lines = self.ask("/metrics").splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith("vllm:generation_tokens_total"))


def wait_until(holds, seconds=900):
    deadline = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.2)


@pytest.fixture(scope="module")
def server(smollm, tmp_path_factory):
    transformers.AutoTokenizer.from_pretrained(SMOLLM)  # into the same folder
    transformers.utils.cached_file(SMOLLM, "config.json")
    server = Vllm(smollm, tmp_path_factory.mktemp("vllm") / "vllm.log")
    server.start()
    try:
        wait_until(lambda: server.ask("/v1/models"))
        yield server
    finally:
        server.kill()


def test_the_reference_is_scored_as_by_transformers(server, smollm):
    rollout = Rollout([1, 4093, 198], [1780, 314, 216, 39, 2], loss_mask=[1, 0, 1, 1, 1])
    with contextlib.closing(RemoteScorer([server.url], None, 60, lambda: None)) as scorer:
        first, again = scorer.logprobs([rollout]) + scorer.logprobs([rollout])
    model = transformers.AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)
    expected = logprobs_of(model, rollout.prompt_tokens + rollout.response_tokens)[[2, 4, 5, 6], [1780, 216, 39, 2]]
    for scores in (first, again):
        torch.testing.assert_close(torch.from_numpy(scores), expected, atol=1e-3, rtol=0)


def test_the_quickstart_learns_and_loses_nothing_to_a_restart(server, out):
    subprocess.run([sys.executable, QUICKSTART / "make_sums.py"], check=True)
    flags = ["--rl-output-dir", out, "--rl-generator", "vllm", "--rl-vllm-url", server.url]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    run = subprocess.Popen([QUICKSTART / "train.sh", *flags], env=os.environ | {"PATH": path})

    def while_running(holds):
        wait_until(lambda: run.poll() is not None or holds())
        assert run.poll() is None

    try:
        while_running(lambda: f":{KILLED_IN - 1}:" in server.ask("/weight_info"))
        before = server.tokens_sampled()
        while_running(lambda: server.tokens_sampled() > before + 100)
        server.kill()
        server.start()
        assert run.wait(1800) == 0
    finally:
        run.kill()

    metrics = read_lines(out / "metrics.jsonl")
    steps, scores = metrics[1:], [line["eval/sums/pass@1"] for line in metrics if "eval/sums/pass@1" in line]
    gaps = [line["rl/logprob_mismatch_max"] for line in steps if "rl/logprob_mismatch_max" in line]
    retries = [line["vllm/retries"] for line in steps]
    print(f"\nheld-out scores {scores}; largest log-prob gap {max(gaps):.1e} in {len(gaps)} steps; retries {retries}")
    assert scores[-1] > scores[0] + 0.4
    # A step in which no group has an advantage computes no log-probs.
    assert len(gaps) == sum(line["rl/computed_tokens"] > 0 for line in steps) and max(gaps) < 1e-3
    assert retries[KILLED_IN - 1] > 0 and "rl/logprob_mismatch_max" in steps[KILLED_IN - 1]
    rows = Counter()
    for step in range(1, STEPS + 1):
        rollouts = read_lines(out / "rollouts" / f"iter_{step:07d}.jsonl")
        assert {version for rollout in rollouts for _, version in rollout["policy_versions"]} == {step - 1}
        assert all(rollout["reward"] is not None for rollout in rollouts)
        rows.update(rollout["row"] for rollout in rollouts)
    assert list(rows.values()) == [8] * (8 * STEPS)
