"""Ranks that only generate, on real processes: against one colocated rank, transformers, and an unbroken run."""

# ruff: noqa: F811  (fixtures from other files)

import functools
import os
import signal
import subprocess
import sys
import time

import pytest
import torch

from megatron_rl.device.patching import intercept, replace, wrap
from tests import oracle, tiny
from tests.disturb import at, terminate, together
from tests.launcher import read_lines, train, wait_until
from tests.test_lag import (
    AS_THEY_FINISH,
    ASYNC,
    LIVE,
    PARTIAL,
    PROMPTS,
    RECOMPUTE,
    assert_each_prompt_once_and_fresh,
    assert_sampled_by_the_named_weights,
    env,  # noqa: F401
    flags,  # noqa: F401
    model,  # noqa: F401
    rollout_batches,
    versions,
    with_many_stops,
)
from tests.test_layouts import EP2, INVERTIBLE_ADAM, PP2, TP2, gradients

ONE, TWO = "--rl-generator-ranks 1", "--rl-generator-ranks 2"
AHEAD = f"{PARTIAL} --rl-generation-lag 2"


def generating(size, count=2):
    return f"--rl-inference-{size}-model-parallel-size {count}"


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    return with_many_stops(tmp_path_factory.mktemp("experts"), "qwen3_moe", **tiny.EXPERTS)


def samples(run):
    return {step: [(r["row"], r["response_tokens"]) for r in own] for step, own in rollout_batches(run).items()}


@pytest.fixture(scope="module")
def colocated(tmp_path_factory, env):
    @functools.cache
    def run_of(model):
        flags = "--hf-model", model, "--langrl-env-config", env, LIVE, INVERTIBLE_ADAM
        flags += ("--train-iters 3 --eval-iters 1 --grpo-group-size 6 --rl-inference-logprobs-is-correction",)
        return flags, train(tmp_path_factory.mktemp("colocated") / "run", *flags)

    return run_of


@pytest.mark.parametrize(
    ("kind", "ranks", "layout"),
    [
        ("model", 4, f"{TWO} {TP2} {generating('tensor', 1)} {generating('pipeline')}"),
        ("model", 4, f"{TWO} {PP2} {generating('tensor')}"),
        ("experts", 3, f"{TWO} {generating('expert')}"),
        ("experts", 3, f"{ONE} {EP2}"),
    ],
    ids=["TP2 to PP2", "PP2 to TP2", "one rank to EP2", "EP2 to one rank"],
)
def test_without_a_lag_they_train_as_one_colocated_rank_does(out, request, colocated, kind, ranks, layout):
    model = request.getfixturevalue(kind)
    flags, single = colocated(model)
    run = train(out, *flags, layout, "--rl-verify-model-weights-swap", ranks=ranks)
    assert "take turns" in run.err and "refit verified" in run.out
    assert samples(run) == samples(single)
    for step in (1, 2, 3):
        oracle.assert_same_tensors(gradients(run, model, step), gradients(single, model, step))
    assert max(line["rl/logprob_mismatch_max"] for line in run.steps) < 1e-4
    assert_sampled_by_the_named_weights(run, model, has_fresh_caches=True, spans_updates=False)
    held_out = [read_lines(each.folder / "eval" / "iter_0000003.jsonl") for each in (run, single)]
    assert [r["response_tokens"] for r in held_out[0]] == [r["response_tokens"] for r in held_out[1]]


def _hold_while_training(marker):
    def reading(read, server, seconds):
        while marker.exists() and any(each.tokens for each in server._engine._controller.responses.values()):
            time.sleep(0.002)
        return read(server, seconds)

    def marking(take_metrics, source):
        metrics = take_metrics(source)
        marker.touch()
        return metrics

    def releasing(method, *args):
        marker.unlink(missing_ok=True)
        return method(*args)

    intercept("megatron_rl.generation.ranks.server:EngineServer._read", reading)
    if os.environ["RANK"] == "0":
        intercept("megatron_rl.rollouts.live:LiveSource.take_metrics", marking)
        for name in ("serving", "close"):
            intercept(f"megatron_rl.generation.ranks.client:RankGenerator.{name}", releasing)


def held(out):
    """However long a step trains, an engine stays in the middle of its responses until the update."""
    return functools.partial(_hold_while_training, out.with_name("training"))


@pytest.mark.parametrize(
    ("more", "ranks", "bound"),
    [
        (f"{ONE} {RECOMPUTE} {ASYNC}", 2, 2),
        (f"{TWO} {RECOMPUTE} {AS_THEY_FINISH} --inference-max-requests 4 --eval-iters 1 --eval-interval 3", 4, 4),
        (f"{TWO} {generating('tensor')} --rl-lora-rank 4 --rl-lora-export merged", 3, 2),
    ],
    ids=["cache rebuilt", "two replicas on each side", "cache kept, LoRA"],
)
def test_each_token_has_the_version_and_log_prob_that_sampled_it(out, flags, model, more, ranks, bound):
    run = train(out, *flags, AHEAD, more, ranks=ranks, before=held(out))
    assert_each_prompt_once_and_fresh(run, bound)
    assert_sampled_by_the_named_weights(run, model, RECOMPUTE in more)
    assert all(0 <= line["throughput/generator_idle_share"] <= 1 and line["time/push_weights"] for line in run.steps)


def test_engines_that_share_experts_are_updated_in_flight(out, flags, experts):
    more = f"{TWO} {generating('expert')} --moe-enable-routing-replay --lr 1e-5 --hf-model", experts
    run = train(out, *flags, AHEAD, *more, ranks=3, before=held(out))
    assert_each_prompt_once_and_fresh(run, 2)
    assert_sampled_by_the_named_weights(run, experts, False)


def assert_one_line(run, *words):
    (line,) = {line for line in run.err.splitlines() if not line.startswith("warning")}
    assert all(word in line for word in words), line


def terminate_in_time():
    """The other ranks hear of it within two polls, in which a tiny run could take all its remaining steps."""
    terminate()
    time.sleep(2)


def test_a_run_outlives_a_dead_generator_a_dead_trainer_and_a_signal(out, flags, model):
    flags += (AHEAD, RECOMPUTE, "--rl-durable-rollout-bank --save-interval 2")
    run = train(out, *flags, ONE, ranks=2, check=False, before=together(held(out), at("engine update", 4, rank=1)))
    assert run.statuses == [1, -signal.SIGKILL]
    assert_one_line(run, "has gone", "the same command continues")
    run = train(out, *flags, ONE, ranks=2, check=False, before=together(held(out), at("update", 2, rank=0)))
    assert run.statuses == [-signal.SIGKILL, 1] and "continuing from the checkpoint of step 2" in run.out
    run = train(
        out, *flags, ONE, ranks=2, before=together(held(out), at("engine update", 1, terminate_in_time, rank=1))
    )
    assert "stopped; the same command continues" in run.out
    run = train(out, *flags, TWO, ranks=3, before=held(out))
    assert_each_prompt_once_and_fresh(run, 2)
    assert_sampled_by_the_named_weights(run, model, has_fresh_caches=True)


def test_a_generator_that_dies_while_it_samples_is_named(out, flags):
    hasty = functools.partial(replace, "megatron_rl.runtime.failures:_PATIENCE_SECONDS", 1.5)  # with the dead rank
    run = train(out, *flags, TWO, ranks=3, check=False, before=together(hasty, at("engine step", 3, rank=2)))
    assert run.statuses == [1, 1, -signal.SIGKILL]
    assert_one_line(run, "generator rank 2 has gone")


def test_a_stalled_generator_ends_the_run(out, flags):
    stall = at("engine update", 3, functools.partial(time.sleep, 100), rank=1)
    run = train(
        out, *flags, AHEAD, ONE, "--distributed-timeout-seconds-after-init 3", ranks=2, check=False, before=stall
    )
    assert run.statuses == [1, 1]
    assert_one_line(run, "the run has hung")


def note_the_weights(folder):
    """After each push, the bytes that a rank has sent, or the weights that it has received."""

    def counting(submit):
        def submitting(service, tensor, *args, **kwargs):
            with (folder / "bytes").open("a") as file:
                print(tensor.nbytes, file=file)
            submit(service, tensor, *args, **kwargs)

        return submitting

    def saving(receive):
        def receiving(link, model):
            receive(link, model)
            count = len(list(folder.glob(f"{os.environ['RANK']}.*.pt")))
            torch.save(
                [each.view(torch.uint8) for each in model.parameters()], folder / f"{os.environ['RANK']}.{count}.pt"
            )

        return receiving

    folder.mkdir(exist_ok=True)
    wrap("megatron.core.resharding.copy_services.gloo_copy_service:GlooCopyService.submit_send", counting)
    wrap("megatron_rl.generation.ranks.weights:WeightLink.receive", saving)


def test_changes_give_the_same_weights_as_whole_pushes_for_fewer_bytes(tmp_path, flags):
    flags += (
        f"{ONE} {TP2} --bf16 --lr 2e-6 --train-iters 4 --refit-execution-batch-bytes 9000",
    )  # the engine's slices are then not contiguous
    runs = {
        name: train(
            tmp_path / f"{name}.run", *flags, more, ranks=3, before=functools.partial(note_the_weights, tmp_path / name)
        )
        for name, more in (("changes", ""), ("whole", "--no-rl-push-changes"))
    }
    received = {name: [torch.load(path) for path in sorted((tmp_path / name).glob("*.pt"))] for name in runs}
    torch.testing.assert_close(received["changes"], received["whole"], rtol=0, atol=0)
    first, *_, last = received["changes"]
    assert not all(map(torch.equal, first, last))
    assert 0 < max(line["throughput/changed_weights_share"] for line in runs["changes"].steps[1:]) < 0.2
    sent = {name: sum(map(int, (tmp_path / name / "bytes").read_text().split())) for name in runs}
    assert sent["changes"] < sent["whole"] / 2


TALKER = """
import asyncio, pathlib
from megatron_rl.envs import DatasetAgent
class Talk(DatasetAgent):
    async def episode(self, episode):
        for turn in range(3):
            await episode.generate(max_new_tokens=3)
            while turn == 0 and self.is_held(episode):
                await asyncio.sleep(0.01)
            episode.reply('go')
        print("an episode has ended")
        with (self.folder / "ended").open("a") as file:
            print(episode.prompt.row, file=file)

    def is_held(self, episode):
        first = {self.train_prompt(position, 1234).row for position in range(4)}
        return episode.prompt.row not in first and not (self.folder / "training").exists()
"""


def wait_in_training_for_episodes(folder, count):
    (folder / "training").touch()
    wait_until(lambda: len((folder / "ended").read_text().split()) == count)


@pytest.mark.parametrize("generator", ["ranks", "vllm"])
def test_later_turns_are_sampled_while_a_step_trains(out, tmp_path, flags, env, serve, generator):
    """The second rollout batch's tools return only once the first step trains, and that waits for their episodes."""
    (tmp_path / "agent.py").write_text(TALKER)
    arguments = f"dataset: {env.parent / 'train.jsonl'}, rewards: ['{env.parent}/reward.py:digits']"
    (tmp_path / "env.yaml").write_text(f"- {{agent_type: 'agent.py:Talk', agent_args: {{{arguments}}}}}")
    more = "--rl-generation-lag 1 --train-iters 2 --langrl-env-config", tmp_path / "env.yaml"
    waiting = at("update", 1, functools.partial(wait_in_training_for_episodes, tmp_path, 4 * PROMPTS))
    if generator == "vllm":
        flags += ("--rl-generator vllm --rl-vllm-url", serve().url, *more, PARTIAL)
        assert "pass --rl-background-episodes" in train(out, *flags, "--rl-dry-run 1").out
        run = train(out, *flags, "--rl-background-episodes", before=waiting)
    else:
        run = train(out, *flags, PARTIAL, ONE, *more, ranks=2, before=waiting)
    assert all(line["rl/turns_mean"] == 3 and line["rl/failed_share"] == 0 for line in run.steps)
    assert {version for rollout in run.rollouts(2) for version in versions(rollout)} == {0}
    assert run.out.count("an episode has ended") == 4 * PROMPTS and "an episode has ended" not in run.log


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--rl-generator-ranks 4", "leaves no rank to train, as this launch has 4"),
        ("--rl-generator-ranks -1", "is negative"),
        (f"{ONE} --rl-generator vllm", "vLLM is to generate"),
        (f"{ONE} {TP2}", "needs a multiple of 2 ranks, and --rl-generator-ranks 1 has 3 train"),
        (f"--rl-generator-ranks 3 {generating('tensor')}", "--rl-generator-ranks 3 has 3 generate"),
    ],
)
def test_a_split_that_cannot_work_is_refused(out, flags, more, message):
    run = train(out, *flags, more, "--rl-dry-run 4", check=False)
    assert run.statuses == [2]
    assert_one_line(run, message)


def test_a_dry_run_names_the_split_and_the_flags_that_it_leaves_idle(out, flags):
    more = f"{TWO} {TP2} --rl-offload-optimizer-during-inference --rl-push-changes --rl-dry-run 6"
    run = train(out, *flags, AHEAD, more)
    assert "4 for training, 2 for generation, 2 an engine" in run.out
    assert "--rl-offload-optimizer-during-inference has no effect" in run.err
    assert "--rl-push-changes has no effect in float32" in run.err


NCCL_STAND_IN = """
import os, torch.distributed as dist
from unittest import mock
from megatron_rl.device.patches.two_worlds import group_of_both

class Nccl(dist.distributed_c10d.C10DBackend):
    made, supports_splitting = [], True

    def __init__(self, store, rank, size, options, device):
        super().__init__(rank, size)
        self.made.append(self)

    def split(self, *unused):
        print("split off the default group")

os.environ["TORCH_FR_BUFFER_SIZE"] = "0"
dist.distributed_c10d.ProcessGroupNCCL2 = Nccl
with mock.patch("torch.cuda.device_count", lambda: 8):
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    group = group_of_both(dist.HashStore(), 3, 4, "nccl")
print(len(Nccl.made), group.rank(), group.size(), dist.group.WORLD.bound_device_id, flush=True)
os._exit(0)
"""


def test_over_nccl_the_group_of_both_sides_is_a_communicator_of_its_own():
    """torch's own Python, with a stand-in for its NCCL class."""
    result = subprocess.run([sys.executable, "-c", NCCL_STAND_IN], capture_output=True, text=True)
    assert result.stdout == "2 3 4 cuda:0\n", result.stderr
