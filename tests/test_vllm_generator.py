"""The vLLM generator by itself, against loopback stand-ins: versions, balance, and every kind of fault."""

import asyncio
import copy
import dataclasses
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import transformers

from megatron_rl.config.vllm import _check_temperature
from megatron_rl.errors import Outage, UserError
from megatron_rl.generation.protocol import Request, Sampling
from megatron_rl.generation.vllm.fleet import PROCESSED, RAW, VllmSettings, fitting_modes
from megatron_rl.generation.vllm.generator import VllmGenerator
from megatron_rl.generation.vllm.server import ErrorReply, Fault, Server
from megatron_rl.models.huggingface import HuggingFaceModel
from megatron_rl.models.tokenizer import PromptTokenizer
from tests import tiny
from tests.launcher import wait_until
from tests.vllm_stand_in import RawReply, Refusal, logprobs_of

SAMPLING = Sampling(temperature=0.8)
ALONE = SimpleNamespace(rank=0, gather=lambda value: [value])


@pytest.fixture(scope="module")
def versions(model):
    """Each differs from the others, and from the servers' starting weights."""
    start, models = transformers.AutoModelForCausalLM.from_pretrained(model), []
    torch.manual_seed(0)
    for _ in range(4):
        models.append(copy.deepcopy(start).requires_grad_(False))
        for parameter in models[-1].parameters():
            parameter += 0.03 * torch.randn_like(parameter)
    return models


def by_layer(model):
    layers = itertools.groupby(model.named_parameters(), lambda each: each[0].split(".")[:3])
    return [list(layer) for _, layer in layers]


class Client:
    def __init__(self, servers, model, versions, folder, everyone=ALONE, stops=(), adapted=None, **options):
        self.versions, self.warnings, self.requests, self.done = versions, [], {}, []
        tokenizer, source = PromptTokenizer(tiny.make_tokenizer(), set(stops)), HuggingFaceModel(str(model))
        self.urls, options = tuple(server.url for server in servers), {"timeout": 20} | options
        settings = VllmSettings(self.urls, source, tokenizer, 128, (PROCESSED,), folder, **options)

        def layers():
            return by_layer(versions[self.version]) if everyone.rank == 0 else [()] * len(by_layer(versions[0]))

        adapted = adapted and adapted(self)
        self.generator = VllmGenerator(
            settings, layers, torch.float32, everyone, warn=self.warnings.append, adapted=adapted
        )

    def enter(self, version, exactly=False):
        self.version = version
        with self.generator.serving(version, exactly):
            return self

    def set_timeout(self, seconds, server=None):
        """Of one server, or of the wait for any. A short one from the start would have a slow machine miss it."""
        fleet = self.generator._fleet
        if server is None:
            fleet._settings = dataclasses.replace(fleet._settings, timeout=seconds)
        else:
            next(each for each in fleet.members if each.server.url == server.url).server = Server(server.url, seconds)

    def submit(self, count, length, prompts=None, stop=()):
        for number in range(len(self.requests), len(self.requests) + count):
            prompt = [1, 10 + number % (prompts or 80), 7]
            self.requests[number] = Request(number, prompt, length, SAMPLING, number, stop)
            self.generator.submit(self.requests[number])
        return self

    def finish(self):
        """Each request is answered once, and each token has the log-prob of the version that it is labelled with."""
        deadline = time.monotonic() + 60
        while len(self.done) < len(self.requests):
            assert time.monotonic() < deadline
            self.done += self.generator.step()
        assert sorted(each.id for each in self.done) == list(self.requests)
        assert self.generator.tokens_sampled == sum(len(each.tokens) for each in self.done)
        for each in self.done:
            prompt = self.requests[each.id].prompt_tokens
            expected = torch.empty(len(each.tokens))
            for first, version in [(0, each.policy_version), *each.later_versions]:
                rows = logprobs_of(self.versions[version], prompt + each.tokens, SAMPLING.temperature)
                expected[first:] = rows[len(prompt) - 1 : -1][range(len(each.tokens)), each.tokens][first:]
            torch.testing.assert_close(torch.tensor(each.logprobs), expected, atol=1e-4, rtol=0)
        return sorted(self.done, key=lambda each: each.id)


@pytest.fixture
def connect(model, versions, tmp_path):
    clients = []

    def connect(*servers, folder=tmp_path / "weights", versions=versions, **options):
        clients.append(client := Client(servers, model, versions, folder, **options))
        return client

    yield connect
    for client in clients:
        client.generator.close()


def hold_tokens(server, after):
    """Until the next push begins, so that it finds responses unfinished."""
    pauses = server.counts["/pause"]
    server.before["token"] = lambda count: count > after and wait_until(lambda: server.counts["/pause"] > pauses)


def hold_until_all_have_come(server, requests):
    server.before["token"] = lambda _: wait_until(lambda: len(server.requests) == requests)


def reply(status, pieces):
    def action(*_):
        raise RawReply(status, pieces)

    return action


def refuse(status):
    def action(*_):
        raise Refusal(status, "out of order")

    return action


def test_responses_go_on_outside_serving_and_across_a_push(serve, connect, tmp_path):
    client = connect(server := serve()).enter(0)
    hold_tokens(server, after=12)
    client.submit(3, 16)
    wait_until(lambda: client.generator.tokens_sampled == 12)
    done = client.enter(1).finish()
    assert all(len(each.tokens) == 16 and each.finish_reason == "length" for each in done)
    assert sum(each.later_versions[0][0] for each in done if each.later_versions) == 12
    assert len({request["seed"] for request in server.requests}) == len({str(r["prompt"]) for r in server.requests})
    assert client.generator.take_metrics()["vllm/retries"] == 0
    assert [path.name for path in (tmp_path / "weights").iterdir()] == ["iter_0000001"]
    client.generator.close()
    assert not (tmp_path / "weights").exists()
    assert "vllm-client" not in [thread.name for thread in threading.enumerate()]


def test_another_thread_submits_and_collects_while_the_main_thread_pushes(serve, connect):
    client, is_over, beats, totals = connect(serve()).enter(0), threading.Event(), set(), []
    client.generator._beat = lambda: beats.add(threading.current_thread())

    def turns():
        while not is_over.is_set():
            client.submit(2, 3)
            while len(client.done) < len(client.requests):
                client.done += client.generator.step()
                totals.append(client.generator.tokens_sampled)

    with ThreadPoolExecutor(1) as pool:
        episodes = pool.submit(turns)
        try:
            for version in (1, 2, 3):
                client.enter(version)
                client.generator.probe(Request(-1, [1, 2], 8, SAMPLING, 0), 20, client.urls, insists=True)
                wait_until(lambda version=version: any(each.policy_version == version for each in client.done))
        finally:
            is_over.set()
        episodes.result()
    assert totals == sorted(totals) and not beats, "that thread's progress is not the trainer's"
    assert {each.policy_version for each in client.finish()} >= {1, 2, 3}


def test_wake_ends_the_wait_of_a_step(serve, connect, monkeypatch):
    monkeypatch.setattr("megatron_rl.generation.vllm.generator._STEP_SECONDS", 30)
    generator = connect(serve()).generator
    with ThreadPoolExecutor(1) as pool:
        step = pool.submit(generator.step)
        time.sleep(0.05)
        assert not step.done()
        generator.wake()
        assert step.result(10) == []


def test_weights_are_pushed_at_the_interval_or_on_demand(serve, connect):
    client = connect(server := serve(), push_interval=2)
    for version, exactly in [(0, False), (1, False), (2, False), (2, True), (3, True)]:
        client.enter(version, exactly).submit(1, 2).finish()
    assert [each.policy_version for each in client.finish()] == [0, 0, 2, 2, 3]
    assert len(server.loaded) == server.counts["/reset_prefix_cache"] == 3


def test_a_response_ends_with_its_stop_token_or_the_token_that_completes_a_stop_word(serve, connect):
    server, decode = serve(), tiny.make_tokenizer().decode
    (whole,) = connect(server).enter(0).submit(1, 10).finish()
    word = decode(whole.tokens[3:5])[:-1] if len(decode(whole.tokens[4:5])) > 1 else decode(whole.tokens[3:5])
    (by_word,) = connect(serve()).enter(0).submit(1, 10, stop=(word,)).finish()
    (by_token,) = connect(serve(), stops=whole.tokens[6:7]).enter(0).submit(1, 10).finish()
    assert (by_word.tokens, by_word.finish_reason) == (whole.tokens[:5], "stop")
    assert (by_token.tokens, by_token.finish_reason) == (whole.tokens[:7], "stop")


def test_servers_share_the_load_and_a_group_stays_on_one(serve, connect):
    client = connect(*(servers := [serve(), serve()])).enter(0)
    for server in servers:
        server.before["token"] = lambda _: wait_until(lambda: sum(len(each.requests) for each in servers) == 12)
    for number in range(12):
        client.requests[number] = Request(number, [1, 10 + number // 3], 2, SAMPLING, number)
        client.generator.submit(client.requests[number])
    client.finish()
    assert [len(server.requests) for server in servers] == [6, 6]
    assert [len({str(request["prompt"]) for request in server.requests}) for server in servers] == [2, 2]


@pytest.mark.parametrize(
    "parallel",
    [
        {"data_parallel_size": 4, "data_parallel_size_local": 2},
        {"data_parallel_size": 8, "data_parallel_size_local": 4, "data_parallel_hybrid_lb": True},
    ],
)
def test_engines_share_the_load_and_a_group_stays_on_one_even_after_a_push(serve, connect, parallel):
    (server := serve()).parallel = parallel
    client = connect(server).enter(0)
    hold_tokens(server, after=0)
    client.submit(15, 1, prompts=5)  # the groups' requests alternate
    wait_until(lambda: server.counts["token"] == 15)
    server.at("/resume", 2, lambda: hold_until_all_have_come(server, 30))
    client.enter(1).finish()
    assert [(prompt[1], engine) for prompt, engine in sorted(server.engines_used[:15])] == [
        place for place in [(10, 0), (11, 1), (12, 2), (13, 3), (14, 0)] for _ in range(3)
    ]
    again = {(prompt[1], engine) for prompt, engine in server.engines_used[15:]}
    assert len(again) == 5 and {engine for _, engine in again} == {0, 1, 2, 3}


def test_a_large_group_spills_over_to_another_engine(serve, connect):
    (server := serve()).parallel = {"data_parallel_size": 2, "data_parallel_size_local": 2}
    client = connect(server).enter(0)
    hold_until_all_have_come(server, 20)
    client.submit(20, 1, prompts=1).finish()
    assert sorted(engine for _, engine in server.engines_used) == [0] * 16 + [1] * 4


@pytest.mark.parametrize(
    ("event", "number"),
    [("token", 15), ("/v1/completions", 2), ("/collective_rpc", 2), ("/reset_prefix_cache", 2), ("/resume", 2)],
)
def test_a_restarted_server_gets_the_weights_again_and_nothing_is_lost(serve, connect, event, number):
    server = serve()
    server.at(event, number, server.restart)
    client = connect(server).enter(0).enter(1).submit(4, 8)
    assert {(len(each.tokens), each.policy_version) for each in client.finish()} == {(8, 1)}
    assert any("was restarted" in line for line in client.warnings)


def test_tokens_from_a_server_that_restarted_unnoticed_are_dropped(serve, connect):
    client = connect(server := serve()).enter(1)
    server.at("token", 1, server.forget)
    client.submit(1, 4).finish()
    assert server.counts["token"] > 4 and len(server.loaded) == 2


def test_a_dead_server_holds_up_neither_responses_nor_pushes_and_joins_again(serve, connect):
    dying, other = serve(), serve()
    dying.at("token", 6, dying.stop)
    client = connect(dying, other).enter(0)
    client.submit(4, 8).finish()
    client.enter(1).submit(2, 2).finish()
    metrics = client.generator.take_metrics()
    assert metrics["vllm/servers_ready"] == 1 and metrics["vllm/retries"] >= 1
    dying.start()
    wait_until(lambda: client.generator.take_metrics()["vllm/servers_ready"] == 2)
    before = len(dying.requests)
    client.submit(4, 2).finish()
    assert len(dying.requests) > before


@pytest.mark.parametrize("frozen", [["token", "/weight_info"], ["token"]])
def test_requests_leave_a_server_that_has_gone_silent(serve, connect, frozen):
    slow, other, thaw = serve(), serve(), threading.Event()
    client = connect(slow, other).enter(0)
    slow.before["token"] = lambda _: thaw.wait()
    try:
        client.submit(4, 3)
        wait_until(lambda: slow.requests)
        client.set_timeout(1, slow)
        slow.before |= dict.fromkeys(frozen, lambda _: thaw.wait())
        client.finish()
        if frozen == ["token"]:  # it will still take weights
            client.set_timeout(20, slow)
        wait_until(lambda: client.generator.take_metrics()["vllm/servers_ready"] == 3 - len(frozen))
        assert client.enter(1).generator.take_metrics()["vllm/servers_ready"] == 3 - len(frozen)
    finally:
        thaw.set()
    assert slow.requests and len(other.requests) >= 4


def test_a_dying_server_that_leaves_a_question_hanging_uses_up_no_attempts(serve, connect):
    client, died = connect(server := serve(), timeout=10).enter(0), threading.Event()
    asked = server.counts["/weight_info"]
    server.before |= {"/weight_info": lambda _: died.wait(30), "/v1/completions": refuse(500)}
    wait_until(lambda: server.counts["/weight_info"] > asked)
    client.submit(1, 2)
    time.sleep(0.7)  # longer than all pauses between attempts
    server.before = {}
    server.restart()
    died.set()
    client.finish()


def test_a_server_on_a_cpu_gets_no_seeds(serve, connect):
    (server := serve()).device = "cpu"
    connect(server).enter(0).submit(2, 2).finish()
    assert [request["seed"] for request in server.requests] == [None, None]


def test_with_every_server_down_the_wait_is_bounded(serve, connect):
    client = connect(server := serve()).enter(0)
    client.set_timeout(1.5)
    server.stop()
    with pytest.raises(Outage, match=rf"no vLLM server has been usable for 1.5 s .*{server.url} could not be reached"):
        client.submit(1, 2).finish()


def test_a_failing_request_is_tried_five_times(serve, connect):
    client = connect(server := serve()).enter(0)
    server.before["/v1/completions"] = refuse(500)
    with pytest.raises(Outage, match=r"failed 5 times in a row; last, .* 500 \(out of order\)"):
        client.submit(1, 2).finish()
    assert server.counts["/v1/completions"] == 5


def test_a_server_that_is_set_up_wrongly_is_named_with_what_to_change(serve, connect, other_model):
    plain, absent = serve(), serve()
    plain.before["/weight_info"] = refuse(404)
    absent.stop()
    cases = [
        (serve(logprobs_mode=RAW), {}, "start it with --logprobs-mode processed_logprobs"),
        (serve(max_length=64), {}, "raise its --max-model-len"),
        (plain, {}, "VLLM_SERVER_DEV_MODE=1"),
        (serve(other_model), {}, "5 pushes in a row failed.*serves the architecture of"),
        (serve(), {"folder": None}, "--weight-transfer-config"),
        (absent, {"timeout": 0.3}, "could not be reached.*correct --rl-vllm-url"),
    ]
    for server, options, advice in cases:
        with pytest.raises(UserError, match=f"{server.url}.*{advice}|{advice}"):
            connect(server, **options).enter(0)


@pytest.mark.parametrize(
    ("version", "warns"),
    [("0.20.1", True), ("0.9.2", True), ("0.32.0rc1", False), ("1.0.0", False), ("0.1.dev5+g1234", False)],
)
def test_an_old_vllm_is_warned_of(serve, connect, version, warns):
    (server := serve()).version = version
    warning = f"{server.url} runs vLLM {version}, which is not supported; start 0.32 or later"
    assert connect(server).enter(0).warnings == [warning] * warns


@pytest.mark.parametrize("text", ["\u2028", "\x85"])
def test_a_line_break_in_a_tokens_text_does_not_cut_the_stream(serve, connect, text):
    (server := serve()).text = text
    connect(server).enter(0).submit(1, 2).finish()
    assert len(server.requests) == 1


async def sampled(server, count=56, sampling=SAMPLING):
    return [each async for each in server.sample([1] * 200, count, sampling, 1, [])]


def test_the_flags_take_exactly_the_temperatures_that_the_server_obeys(serve):
    server = Server((stand_in := serve()).url, 20)
    logits = logprobs_of(stand_in.model, [1] * 200)[-1]
    for temperature in (0, 0.01, 2):
        _check_temperature("--flag", temperature)
        [[(token, logprob, _)]] = asyncio.run(sampled(server, 1, Sampling(temperature)))
        assert logprob == pytest.approx(float((logits / (temperature or 1)).log_softmax(-1)[token]), abs=1e-4)
    assert asyncio.run(sampled(server, 4, Sampling(0.001))) == asyncio.run(sampled(server, 4, Sampling(0.01)))
    with pytest.raises(UserError, match="400"):
        asyncio.run(sampled(server, 1, Sampling(2.01)))
    for temperature in (1e-9, 0.0099, 2.01):
        with pytest.raises(UserError, match="--flag"):
            _check_temperature("--flag", temperature)


@pytest.mark.parametrize("status", [200, 500])
@pytest.mark.parametrize(
    ("route", "ask", "mebibytes"),
    [
        ("/weight_info", lambda server: server.label(20), 16),
        ("/v1/completions", lambda server: server.score([1] * 512, None), 18),
        ("/v1/completions", sampled, 17),
    ],
    ids=["label", "score", "sample"],
)
def test_an_endless_reply_is_cut_at_its_size_limit(serve, route, ask, mebibytes, status):
    (server := serve()).before[route] = reply(status, itertools.repeat(b" " * 2**20))
    with pytest.raises(ErrorReply, match=f"answered {route} with over {mebibytes} MiB"):
        asyncio.run(ask(Server(server.url, 20)))


def test_a_reply_that_drips_for_ever_is_cut_at_the_timeout(serve):
    (server := serve()).before["/pause"] = reply(200, (time.sleep(0.01) or b" " for _ in range(3000)))
    with pytest.raises(Fault, match="did not answer /pause in time"):
        asyncio.run(Server(server.url, 0.3).call("/pause"))


def test_a_run_gives_way_to_a_later_one_on_its_server(serve, connect, tmp_path):
    first = connect(server := serve()).enter(0)
    second = connect(server, folder=tmp_path / "second").enter(1)
    with pytest.raises(UserError, match="another run has put its weights into"):
        first.submit(1, 2).finish()
    second.submit(1, 2).finish()


def test_ranks_that_share_a_server_agree_on_versions_through_a_push_and_a_restart(serve, connect):
    server, barrier, box = serve(), threading.Barrier(2, timeout=30), [None, None]

    def rank(number):
        def gather(value):
            box[number] = value
            barrier.wait()
            values = list(box)
            barrier.wait()
            return values

        client = connect(server, everyone=SimpleNamespace(rank=number, gather=gather)).enter(0)
        if number == 1:  # the first rank, which looks after the server, has no request to notice anything by
            hold_tokens(server, after=6)
            client.submit(2, 12)
            wait_until(lambda: client.generator.tokens_sampled == 6)
            server.at("token", 16, server.restart)
        return client.enter(1).finish()

    server.parallel = {"data_parallel_size": 8, "data_parallel_size_local": 8}
    with ThreadPoolExecutor(2) as pool:
        _, done = pool.map(rank, range(2))
    assert {engine for _, engine in server.engines_used} == {4, 5}, "the first rank would begin with 0 and 1"
    assert [len(each.tokens) for each in done] == [12, 12] and any(each.later_versions for each in done)
    assert len(server.loaded) == 3


@pytest.mark.parametrize(
    ("sampling", "temperature", "modes"),
    [
        (Sampling(), 1, (PROCESSED, RAW)),
        (Sampling(0.7, top_p=1.0), 0.7, (PROCESSED,)),
        (Sampling(top_p=0.9), 1, (RAW,)),
        (Sampling(0.7, top_k=5), 1, (RAW,)),
        (Sampling(0, top_k=5), 1, (PROCESSED, RAW)),
        (Sampling(0.7, top_k=5), 0.7, ()),
    ],
)
def test_which_of_vllms_logprobs_fit(sampling, temperature, modes):
    assert fitting_modes(sampling, temperature) == modes
