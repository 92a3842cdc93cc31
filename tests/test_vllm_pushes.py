"""How weights reach vLLM: layer by layer, in buckets over a stand-in for NCCL, as adapters, and mid-response."""

# ruff: noqa: F811  (fixtures from other files)

import copy
import functools
import importlib.machinery
import itertools
import queue
import re
import sys
import threading
import weakref
from types import SimpleNamespace

import peft
import pytest
import torch

from megatron_rl.generation.vllm import nccl
from megatron_rl.generation.vllm.transfer import Adapted
from megatron_rl.models.lora import Lora
from tests import tiny
from tests.launcher import wait_until
from tests.test_vllm import through  # noqa: F401
from tests.test_vllm import versions as versions_in
from tests.test_vllm_generator import by_layer, connect, hold_tokens, refuse, versions  # noqa: F401

NCCL_COMMON = "vllm.distributed.weight_transfer.nccl_common"
LORA = Lora(4, 8.0, 0.0, ("q_proj", "down_proj"))


def most_layers_open(names):
    """vLLM holds a module's tensors until the last has come. A module lies within a layer, or outside all of them."""
    layers = [found[0] if (found := re.search(r"layers\.\d+\.", name)) else name for name in names]
    return max(len(set(layers[: place + 1]) & set(layers[place:])) for place in range(len(layers)))


def broadcast_into_files(folder):
    """In place of a GPU, the vllm package and NCCL."""
    from megatron_rl.config import vllm

    def broadcast(tensor, src, stream):
        torch.save(tensor, folder / "partial")
        (folder / "partial").rename(folder / f"{next(numbers)}.pt")

    numbers, vllm.has_gpu, nccl._BUCKET_BYTES = itertools.count(), lambda: True, 20_000
    sys.modules["vllm"] = SimpleNamespace(__spec__=importlib.machinery.ModuleSpec("vllm", None))
    sys.modules[NCCL_COMMON] = SimpleNamespace(trainer_init=lambda meeting: SimpleNamespace(broadcast=broadcast))


@pytest.mark.parametrize(
    ("push", "layout", "ranks"),
    [
        ("folder", "--expert-model-parallel-size 2", 2),
        ("nccl", "--expert-model-parallel-size 2 --pipeline-model-parallel-size 2", 4),
    ],
)
def test_a_layer_is_whole_before_the_next_begins(serve, through, moe_model, tmp_path, push, layout, ranks):
    def receive():
        wait_until((path := tmp_path / f"{next(numbers)}.pt").exists)
        return torch.load(path)

    server, numbers = serve(moe_model), itertools.count()
    server.receive = lambda **meeting: receive
    flags = "--hf-model", moe_model, f"--train-iters 2 --eval-iters 0 --rl-vllm-push {push} {layout}"
    run = through([server], *flags, ranks=ranks, before=functools.partial(broadcast_into_files, tmp_path))
    assert run.steps[1]["rl/logprob_mismatch_max"] < 1e-4 < run.steps[0]["grad_norm"]
    assert [most_layers_open(names) for names in server.arrivals if names] == [1, 1]
    assert len(server.loaded) == 2 * (push == "folder")


@pytest.fixture
def wired(serve, monkeypatch):
    """Starts servers for which a queue stands in for NCCL. `sent` has each broadcast's size, and how many of the
    earlier buckets were still in memory."""
    wires, buckets = {}, []

    def trainer_init(meeting):
        assert (meeting["master_address"], meeting["world_size"]) == ("127.0.0.1", 3)
        wire = wires.setdefault(meeting["master_port"], queue.SimpleQueue())

        def broadcast(tensor, src, stream):
            storage = tensor.untyped_storage()
            wired.sent.append((len(tensor), len({id(each) for ref in buckets if (each := ref())} - {id(storage)})))
            buckets.append(weakref.ref(storage))
            wire.put(tensor.clone())

        return SimpleNamespace(broadcast=broadcast, destroy=lambda: wired.aborted.append(meeting))

    def receive(master_address, master_port, world_size, rank_offset, packed, packed_buffer_size_bytes, **rest):
        assert (rank_offset, packed) == (1, True) and packed_buffer_size_bytes > 2**40
        return wires.setdefault(master_port, queue.SimpleQueue()).get

    def wired():
        (server := serve()).receive = receive
        return server

    wired.sent, wired.aborted = [], []
    monkeypatch.setitem(sys.modules, NCCL_COMMON, SimpleNamespace(trainer_init=trainer_init))
    return wired


def ready(client):
    return client.generator.take_metrics()["vllm/servers_ready"]


def test_two_servers_take_bounded_buckets_of_which_no_copy_is_kept(wired, connect, versions, monkeypatch):
    largest = max(parameter.nbytes for parameter in versions[0].parameters())
    monkeypatch.setattr(nccl, "_BUCKET_BYTES", largest)
    client = connect(*(servers := [wired(), wired()]), folder=None)
    for version in (0, 1):
        assert client.enter(version).submit(2, 3).finish()[-1].policy_version == version
    sizes, held = zip(*wired.sent, strict=True)
    assert max(sizes) <= largest and max(held) <= 1
    assert sum(sizes) == 4 * sum(parameter.nbytes for parameter in versions[0].parameters())
    assert len(by_layer(versions[0])) < len(sizes) / 4 < len(list(versions[0].parameters()))
    assert all(server.requests and server.counts["/init_weight_transfer_engine"] == 1 for server in servers)


def test_a_tensor_that_vllm_might_pad_ends_its_bucket():
    shapes = [{"a": [8], "b": [3]}, {"c": [8], "d": [8]}]
    buckets = nccl._in_buckets(shapes, torch.bfloat16, ())
    assert [[entry.name for entry in bucket] for bucket in buckets] == [["a", "b"], ["c", "d"]]


def test_a_routers_bias_goes_in_float32():
    buckets = nccl._in_buckets([{"a": [8], "gate.bias": [8]}, {"c": [8]}], torch.bfloat16, ("gate.bias",))
    assert [[(entry.name, entry.dtype) for entry in bucket] for bucket in buckets] == [
        [("a", torch.bfloat16), ("c", torch.bfloat16)],
        [("gate.bias", torch.float32)],
    ]


def test_a_lone_server_that_restarts_gets_the_served_version_in_a_new_group(wired, connect):
    client = connect(server := wired(), folder=None)
    client.enter(0).submit(1, 3).finish()
    client.enter(1).version = 2  # the policy moves on, and the restarted server must still get version 1
    server.restart()
    assert [each.policy_version for each in client.submit(1, 3).finish()] == [0, 1]
    assert server.counts["/init_weight_transfer_engine"] == 2
    assert [bool(names) for names in server.arrivals] == [False, True, True, False, True]  # a new group clears first


def test_one_of_two_servers_that_restarts_catches_up_with_the_next_push(wired, connect):
    client = connect(restarted := wired(), wired(), folder=None).enter(0)
    restarted.restart()
    wait_until(lambda: any("must wait for the next push" in member.fault for member in client.generator._fleet.members))
    client.submit(2, 2).finish()
    assert not restarted.requests
    client.enter(1)
    wait_until(lambda: ready(client) == 2)
    client.submit(2, 2).finish()
    assert restarted.requests


@pytest.mark.parametrize("event", ["/update_weights", "/finish_weight_update"])
def test_a_push_survives_every_server_restarting_in_it(wired, connect, event):
    client = connect(*(servers := [wired(), wired()]), folder=None).enter(0)
    for server in servers:
        server.at(event, server.counts[event] + (3 if event == "/update_weights" else 1), server.restart)
    client.enter(1).version = 2
    wait_until(lambda: ready(client) == 2)
    assert {each.policy_version for each in client.submit(2, 3).finish()} == {1}
    assert len(wired.aborted) == 2


def test_a_server_that_stalls_in_a_push_is_left_behind_and_catches_up(wired, connect):
    slow, other, thaw = wired(), wired(), threading.Event()
    client = connect(slow, other, folder=None).enter(0)

    def stall():
        thaw.wait(60)
        refuse(500)()

    slow.at("/update_weights", slow.counts["/update_weights"] + 2, stall)
    slow.before["/start_weight_update"] = lambda count: count > 3 and thaw.wait(60)
    client.set_timeout(4, slow)
    try:
        client.enter(1).version = 2
        client.submit(2, 2).finish()
        assert not slow.requests and ready(client) == 1 and wired.aborted
        client.set_timeout(20, slow)
    finally:
        thaw.set()
    wait_until(lambda: ready(client) == 2)  # although its update was still open
    client.submit(2, 2).finish()
    assert slow.requests


@pytest.fixture(scope="module")
def with_adapters(versions):
    """Frozen weights that are not the servers' own, and each version's adapters and what peft merges them to."""
    config = peft.LoraConfig(r=LORA.rank, lora_alpha=LORA.alpha, target_modules=LORA.targets, init_lora_weights=False)
    models = [peft.get_peft_model(copy.deepcopy(versions[0]), config) for _ in range(3)]
    adapters = [
        {
            name.removeprefix("base_model.model.").removesuffix(".weight"): tensor
            for name, tensor in peft.get_peft_model_state_dict(each, save_embedding_layers=False).items()
        }
        for each in models
    ]
    return {
        "versions": [each.merge_and_unload() for each in models],
        "adapted": lambda client: Adapted(lambda: by_layer(versions[0]), lambda: dict(adapters[client.version])),
        "lora": LORA,
    }


def test_adapters_go_alone_and_each_token_has_its_version(serve, connect, with_adapters, tmp_path):
    client = connect(server := serve().enable_lora(), **with_adapters).enter(0)
    hold_tokens(server, after=6)
    client.submit(2, 8)
    wait_until(lambda: client.generator.tokens_sampled == 6)
    assert any(each.later_versions for each in client.enter(1).finish())
    client.enter(2).submit(1, 2).finish()
    assert len(server.loaded) == len(server.adapters) == 1 and not client.warnings
    assert len({request["model"] for request in server.requests}) == server.counts["/reset_prefix_cache"] == 3
    assert [path.name for path in (tmp_path / "weights" / "adapters").iterdir()] == ["iter_0000002"]


@pytest.mark.parametrize(("event", "number"), [("/v1/completions", 1), ("/v1/load_lora_adapter", 2), ("/pause", 2)])
def test_a_server_that_restarts_unnoticed_gets_the_frozen_weights_again(serve, connect, with_adapters, event, number):
    server = serve().enable_lora()
    server.at(event, number, server.forget)
    client = connect(server, **with_adapters).enter(0).enter(1)
    assert [each.policy_version for each in client.submit(1, 4).finish()] == [1]
    assert len(server.loaded) == 2 and not any("merged" in line for line in client.warnings)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda server: server.variables.clear(), "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"),
        (lambda server: server.enable_lora(1), "--max-lora-rank 8"),
        (lambda server: server.enable_lora(target_modules=["q_proj"]), "no --lora-target-modules"),
        (lambda server: server.before.update({"/v1/load_lora_adapter": refuse(500)}), "500 (out of order)"),
        (lambda server: server.before.update({"/v1/load_lora_adapter": refuse(404)}), "404 (out of order)"),
    ],
)
def test_if_a_server_takes_no_adapters_all_get_merged_weights(serve, connect, with_adapters, spoil, words):
    fit, unfit = serve().enable_lora(), serve().enable_lora()
    spoil(unfit)
    client = connect(fit, unfit, **with_adapters)
    for version in (0, 1):
        client.enter(version).submit(2, 2).finish()
    (line,) = client.warnings
    assert line.startswith(f"vLLM gets merged weights, since {unfit.url}") and words in line
    assert all(len(server.requests) == 2 and "model" not in server.requests[-1] for server in (fit, unfit))


def test_a_sharded_run_under_lora_sends_whole_weights_once(serve, through, tmp_path):
    server = serve(tiny.make_model(tmp_path / "other", seed=5)).enable_lora()
    flags = "--train-iters 3 --eval-iters 0 --rl-lora-rank 4 --pipeline-model-parallel-size 2"
    run = through([server], flags, ranks=2)
    assert len(server.loaded) == 1 and server.counts["/v1/load_lora_adapter"] == 3 and "merged" not in run.err
    for step, line in enumerate(run.steps, 1):
        assert line["rl/logprob_mismatch_max"] < 1e-4 < line["grad_norm"] and versions_in(run, step) == {step - 1}
    assert not (run.folder / "vllm_weights").exists()


def test_a_server_that_passes_over_the_adapter_gets_merged_weights(serve, through):
    server = serve().enable_lora()
    server.before["/resume"] = lambda _: server.adapters.update(dict.fromkeys(server.adapters))
    run = through([server], "--train-iters 3 --eval-iters 0 --rl-lora-rank 4")
    assert "vLLM gets merged weights, since a server's log-probs with the adapter were not" in run.err
    run = through([server], "--train-iters 4 --eval-iters 0 --rl-lora-rank 4 --override-opt-param-scheduler")
    assert "vLLM gets merged weights" in run.err and "checkpoint of step 3" in run.out
    assert all(line["rl/logprob_mismatch_max"] < 1e-4 for line in run.steps)


def test_adapters_of_experts_are_merged(serve, through, moe_model):
    server, flags = serve(moe_model).enable_lora(), "--train-iters 2 --eval-iters 0 --rl-lora-rank 4"
    run = through([server], "--hf-model", moe_model, flags, "--rl-lora-targets all-linear experts")
    assert run.err.count("vLLM gets merged weights, since adapters on experts cannot be sent alone") == 1
    assert run.steps[1]["rl/logprob_mismatch_max"] < 1e-4 and not server.counts["/v1/load_lora_adapter"]


def test_a_kept_request_is_read_once_and_each_token_has_its_version(serve, connect):
    client = connect(server := serve(), keeps_cache=True).enter(0)
    # Three tokens come before the first push, and two more before the second.
    pauses = {4: 2, 6: 3}
    server.before["token"] = lambda count: wait_until(lambda: server.counts["/resume"] >= pauses.get(count, 0))
    client.submit(1, 8)
    wait_until(lambda: client.generator.tokens_sampled == 3)
    client.enter(1)
    wait_until(lambda: server.counts["token"] == 6)
    (done,) = client.enter(2).finish()
    assert (done.policy_version, done.later_versions) == (0, ((3, 1), (5, 2))) and len(server.requests) == 1
    client.submit(2, 1).finish()
    old, new, sibling = (request["cache_salt"] for request in server.requests)
    assert old != new == sibling and client.generator.take_metrics()["vllm/retries"] == 0


def test_tokens_of_a_kept_request_whose_labels_never_come_are_sampled_again(serve, connect):
    client = connect(server := serve(), keeps_cache=True).enter(0)
    hold_tokens(server, after=3)
    client.submit(1, 8)
    wait_until(lambda: server.counts["token"] == 4 and client.generator.tokens_sampled == 3)
    has_pushed = threading.Event()
    server.at("token", 7, lambda: has_pushed.wait(60) and server.restart())
    client.enter(1)
    has_pushed.set()
    (done,) = client.finish()
    assert len(done.tokens) == 8 and len(server.requests[-1]["prompt"]) == 3 + 3


@pytest.mark.parametrize("has_adapter", [False, True])
def test_a_request_with_stop_words_or_an_adapter_is_not_kept(serve, connect, with_adapters, has_adapter):
    server = serve().enable_lora()
    client = connect(server, keeps_cache=True, **with_adapters if has_adapter else {}).enter(0)
    hold_tokens(server, after=3)
    client.submit(1, 8, stop=() if has_adapter else ("never said",))
    wait_until(lambda: client.generator.tokens_sampled == 3)
    (done,) = client.enter(1).finish()
    assert done.later_versions == ((3, 1),) and len({request["cache_salt"] for request in server.requests}) == 2


def test_the_flag_keeps_the_cache(serve, through):
    flags = "--train-iters 2 --eval-iters 0 --rl-kv-cache-management-mode persist"
    run = through([server := serve()], flags)
    assert server.counts["/reset_prefix_cache"] == 1 and run.steps[1]["rl/logprob_mismatch_max"] < 1e-4
    assert not server.counts["/v1/completions"]
