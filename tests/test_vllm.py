"""The whole command with stand-ins for vLLM, as its generator and as its reference."""

from collections import Counter

import pytest
import torch

from megatron_rl.device.patching import wrap
from megatron_rl.training import reference
from tests import oracle, tiny
from tests.launcher import train, untimed, wait_until
from tests.test_gradients import DESCENT, LR, assert_matches, scored
from tests.test_mistakes import assert_refused, refused
from tests.test_vllm_generator import refuse

SMALL = "--grpo-prompts-per-step 2 --grpo-group-size 3 --grpo-iterations 1 --rl-max-new-tokens 6 --seq-length 128"
NOWHERE = "http://127.0.0.1:1"  # only in commands that are refused before they call anything
GENERATES = f"--rl-generator vllm --rl-vllm-url {NOWHERE}"


@pytest.fixture
def through(out, model, env):
    def through(servers, *flags, **options):
        urls = "--rl-generator vllm --rl-vllm-timeout 30 --rl-vllm-url " + " ".join(each.url for each in servers)
        common = "--lr 0.01 --grpo-kl-beta 0 --rl-prompts-per-eval 2 --rl-reward-workers 1"
        return train(out, "--hf-model", model, "--langrl-env-config", env, SMALL, common, urls, *flags, **options)

    return through


def versions(run, step):
    return {version for rollout in run.rollouts(step) for _, version in rollout["policy_versions"]}


def test_a_sharded_trainer_and_its_servers_agree_at_every_step_and_after_a_restart(serve, through):
    servers = [serve(), serve()]
    servers[0].at("/collective_rpc", 3, servers[0].restart)
    flags = "--train-iters 3 --rl-default-temperature 0.7 --tensor-model-parallel-size 2 --eval-iters 0"
    run = through(servers, flags, ranks=4)
    assert "checked 2 of 2 vLLM servers" in run.out
    for step, line in enumerate(run.steps, 1):
        assert line["rl/logprob_mismatch_max"] < 1e-4 and line["grad_norm"] > 0
        assert len(run.rollouts(step)) == 6 and versions(run, step) == {step - 1}
    assert not (run.folder / "vllm_weights").exists()


def push_once_every_request_has_a_token():
    """Or a slow server's responses would be fresher than they need be."""
    waiting = set()

    def before(name, action):
        def wrapper(original):
            def method(generator, first, *rest, **named):
                action(first)
                return original(generator, first, *rest, **named)

            return method

        wrap(f"megatron_rl.generation.vllm.generator:VllmGenerator.{name}", wrapper)

    before("submit", lambda request: waiting.add(request.id))
    before("_append", lambda response: waiting.discard(response.request.id))
    before("_push", lambda version: wait_until(lambda: not waiting))


def test_a_lag_and_a_push_interval_stay_within_the_stated_bound(serve, through):
    flags = "--train-iters 4 --rl-partial-rollouts --rl-generation-lag 1 --rl-vllm-push-interval 2 --eval-iters 0"
    flags += " --rl-inference-logprobs-is-correction"
    run = through([serve()], flags, ranks=2, before=push_once_every_request_has_a_token)
    assert "tokens are at most 2 steps old" in run.out
    assert [line["rl/staleness_max"] for line in run.steps] == [0, 1, 2, 1]
    rows = Counter(rollout["row"] for step in range(1, 5) for rollout in run.rollouts(step))
    assert list(rows.values()) == [3] * 8


def test_an_outage_ends_the_run_in_one_line_and_it_continues_on_another_server(serve, through):
    first, flags = serve(), "--train-iters 4 --save-interval 1 --rl-vllm-push-interval 2"
    first.at("/pause", 2, first.stop)
    failed = through([first], flags, "--rl-vllm-timeout 4", check=False)
    assert failed.statuses == [1] and "Traceback" not in failed.err
    assert failed.err.splitlines()[-1].startswith("error: no vLLM server has been usable for 4 s")
    run = through([second := serve()], flags)
    assert "continuing from the checkpoint of step 2" in run.out and "change" not in run.out
    assert [versions(run, step) for step in (1, 2, 3, 4)] == [{0}, {0}, {2}, {2}]
    assert [folder.name for folder in second.loaded] == ["iter_0000002", "iter_0000004"]


def test_a_server_with_other_logprobs_is_refused_at_the_start_even_if_it_restarts_in_the_check(serve, through):
    server = serve(dtype=torch.bfloat16)
    server.at("/v1/completions", 1, server.restart)
    run = through([server], "--train-iters 1", check=False)
    run.errs = [line for line in run.err.splitlines(keepends=True) if not line.startswith("warning:")]
    assert_refused(run, server.url, "off the trainer's", "--dtype float32")


def test_a_server_that_keeps_its_old_weights_is_found_out_by_a_later_check(serve, through):
    server = serve()
    server.before["/resume"] = lambda _: setattr(server, "model", server.starting)
    run = through([server], "--train-iters 2 --eval-iters 0")
    assert f"warning: after a push, log-probs on {server.url} are" in run.err


def test_a_run_does_not_begin_on_weights_that_no_sample_has_checked(serve, through):
    (server := serve()).before["/v1/completions"] = refuse(500)
    run = through([server], "--train-iters 1 --rl-vllm-timeout 10", check=False)
    assert run.statuses == [1] and "checked" not in run.out and server.counts["/v1/completions"] == 5
    (line,) = run.err.splitlines()
    assert line.startswith(f"error: no vLLM server gave a sample to check its weights by: {server.url} answered")


def test_a_server_that_misses_its_checks_is_named_and_checked_once_it_answers(serve, through):
    sound, wrong = serve(), serve(dtype=torch.bfloat16)
    wrong.before["/v1/completions"] = lambda _: wrong.counts["/pause"] < 3 and refuse(500)()
    run = through([sound, wrong], "--train-iters 3 --eval-iters 0", check=False)
    assert run.statuses == [2] and len(run.steps) == 2
    warning = f"warning: pushed weights are unchecked until a later push, for lack of a sample: {wrong.url} answered"
    assert "checked 1 of 2 vLLM servers" in run.out and warning in run.err
    assert run.err.splitlines()[-1].startswith(f"error: after a push, log-probs on {wrong.url} are")


def test_where_no_logprobs_fit_none_are_recorded_and_the_correction_is_off(serve, through):
    flags = "--train-iters 1 --rl-default-temperature 0.7 --rl-default-top-k 20 --rl-ratio-against generator"
    run = through([serve()], flags, "--inference-max-requests 4 --rl-off-policy-mask 0.1")
    assert "--rl-off-policy-mask sees only the drift" in run.err
    assert "the correction by them is switched off" in run.err and "--inference-max-requests has no effect" in run.err
    assert all(rollout.get("logprobs") is None for rollout in run.rollouts(1))
    assert run.steps[0]["rl/pi_over_pi_old"] == 1 and run.steps[0]["grad_norm"] > 0


def test_a_remote_reference_gives_autograds_gradients_through_a_restart(out, serve, model, other_model, recorded):
    servers = [serve(other_model), serve(other_model)]
    servers[0].at("/v1/completions", 4, servers[0].restart)
    flags = "--train-iters 2 --grpo-kl-beta 2 --seq-length 48 --context-parallel-size 2 --rl-reference-url"
    flags = flags, *(server.url for server in servers), "--rl-reference-model", other_model
    run = train(out, "--hf-model", model, "--rl-replay-rollouts", recorded, *flags, DESCENT, ranks=2)
    assert_matches(run, model, oracle.descend(model, other_model, [scored(tiny.awkward_rollouts())] * 2, LR, beta=2))
    assert all(server.counts["/v1/completions"] > 4 for server in servers)


def test_a_remote_reference_must_be_the_starting_policy_unless_named(out, serve, model, other_model, recorded):
    flags = "--train-iters 1 --lr 0.1 --seq-length 48 --rl-reference-url", serve(other_model).url
    run = train(out, "--hf-model", model, "--rl-replay-rollouts", recorded, *flags, check=False)
    assert_refused(run, "off the starting policy's", "--rl-reference-model")


def test_offloading_the_reference_changes_no_number(tmp_path, model, recorded):
    flags = "--hf-model", model, "--rl-replay-rollouts", recorded, "--train-iters 2 --grpo-iterations 1 --lr 0.01"
    offloaded = train(tmp_path / "offloaded", *flags, "--rl-offload-reference")
    assert untimed(offloaded) == untimed(train(tmp_path / "plain", *flags)) and offloaded.steps[1]["rl/kl_term"] > 0


def test_an_offloaded_reference_has_its_device_copy_only_while_in_use(monkeypatch):
    layer = torch.nn.Linear(2, 2).requires_grad_(False)
    host = layer.weight.data_ptr()
    monkeypatch.setattr(reference, "compute_outputs", lambda model, bins, head: model[0].weight.data)
    offloaded = reference.LocalReference([layer], True, torch.device("cpu"))
    first, second = offloaded.logprobs([type("Batch", (), {"bins": []})] * 2, None)
    assert first.data_ptr() == second.data_ptr() != host == layer.weight.data_ptr()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--rl-generator vllm", ["--rl-vllm-url"]),
        (f"--rl-generator vllm --rl-vllm-url {NOWHERE} --rl-vllm-push nccl", ["needs a GPU"]),
        (f"{GENERATES} --rl-default-temperature 2.5", ["above 2; lower --rl-default-temperature 2.5"]),
        (f"{GENERATES} --rl-eval-temperature 0.005", ["at 0.01 in place of --rl-eval-temperature 0.005"]),
        (f"--rl-vllm-url {NOWHERE}", ["needs --rl-generator vllm"]),
        ("--rl-generator vllm --rl-vllm-url 127.0.0.1:1", ["must be like http://"]),
        (f"--rl-generator vllm --rl-vllm-url {NOWHERE} --rl-reference-url {NOWHERE}/v1", ["cannot hold both"]),
        (f"--rl-reference-url {NOWHERE} --rl-default-temperature 0.7", ["temperature 1"]),
    ],
)
def test_mistakes(out, model, env, flags, words):
    refused(out, "--hf-model", model, "--langrl-env-config", env, "--train-iters 1 --lr 0.1", flags, words=words)
