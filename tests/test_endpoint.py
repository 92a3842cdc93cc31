"""The endpoint, with OpenAI's and Anthropic's own clients on loopback."""

import asyncio
import copy
import json
import random
import socket
import sys

import anthropic
import httpx
import openai
import pytest
import transformers

from megatron_rl.calls import calls_of, leaves
from megatron_rl.envs.command import CommandAgent
from megatron_rl.errors import UserError
from megatron_rl.generation.server import app
from megatron_rl.rollout_json import decode_line
from tests import oracle, tiny
from tests.launcher import train
from tests.scripted import TOKENIZER, call_of, play, played, text_of
from tests.test_gradients import DESCENT
from tests.test_layouts import EP2, REPLAY

PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer"}}}
TOOL = {"type": "function", "function": {"name": "f", "description": "Any.", "parameters": PARAMETERS}}
SAYS = [f"<think>hm</think>he¦llo {call_of('f', a=1)}{call_of('f', a=2)}", "two. Three"]


def user(text):
    return {"role": "user", "content": text}


def openai_of(episode, **options):
    return openai.AsyncOpenAI(base_url=episode.base_url, api_key=episode.api_key, **{"max_retries": 0} | options)


def http_of(episode):
    headers = {"Authorization": f"Bearer {episode.api_key}"}
    return httpx.AsyncClient(base_url=episode.base_url.removesuffix("/v1"), headers=headers, timeout=30, verify=False)


async def in_python(episode, streams=False):
    messages = [{"role": "system", "content": "Be brief."}, user("hi")]
    messages.append(said := await episode.chat(messages, [TOOL]))
    messages += [{"role": "tool", "content": str(call["function"]["arguments"]["a"])} for call in said["tool_calls"]]
    assert (await episode.chat(messages, [TOOL], stop="."))["content"] == "two"


async def with_openai(episode, streams):
    async def ask(**options):
        options |= {"model": "any", "messages": messages, "tools": [TOOL]}
        if not streams:
            return await client.chat.completions.create(**options)
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        async for chunk in await client.chat.completions.create(
            **options, stream=True, stream_options={"include_usage": True}
        ):
            state.handle_chunk(chunk)
        return state.get_final_completion()

    async with openai_of(episode) as client:
        messages = [{"role": "developer", "content": "Be brief."}, user([{"type": "text", "text": "hi"}])]
        (choice,) = (await ask()).choices
        assert (choice.finish_reason, choice.message.content, choice.message.reasoning_content) == (
            "tool_calls",
            "hello",
            "hm",
        )
        messages.append(choice.message)
        for call in choice.message.tool_calls:
            result = str(json.loads(call.function.arguments)["a"])
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        last = await ask(stop=["."])
        assert (last.choices[0].message.content, last.choices[0].finish_reason) == ("two", "stop")
        assert last.usage.completion_tokens == 4


async def with_anthropic(episode, streams):
    async def ask(**options):
        options |= {"model": "any", "system": "Be brief.", "messages": messages, "tools": tools, "max_tokens": 999}
        if not streams:
            return await client.messages.create(**options)
        async with client.messages.stream(**options) as stream:
            return await stream.get_final_message()

    url = episode.base_url.removesuffix("/v1" if streams else "")
    async with anthropic.AsyncAnthropic(base_url=url, api_key=episode.api_key, max_retries=0) as client:
        messages, tools = [user("hi")], [{"name": "f", "description": "Any.", "input_schema": PARAMETERS}]
        count = await client.messages.count_tokens(model="any", system="Be brief.", messages=messages, tools=tools)
        first = await ask()
        assert [block.type for block in first.content] == ["thinking", "text", "tool_use", "tool_use"]
        assert (first.stop_reason, first.usage.input_tokens) == ("tool_use", count.input_tokens)
        results = [
            {"type": "tool_result", "tool_use_id": call.id, "content": str(call.input["a"])}
            for call in first.content[2:]
        ]
        messages += [{"role": "assistant", "content": first.content}, user(results)]
        last = await ask(stop_sequences=["."])
        assert (last.content[0].text, last.stop_reason, last.stop_sequence) == ("two", "stop_sequence", ".")


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("agent", [with_openai, with_anthropic])
def test_a_client_records_what_the_same_episode_in_python_does(agent, streams):
    expected, run = played(in_python, SAYS), played(lambda episode: agent(episode, streams), SAYS)
    assert calls_of(run.rollout) == calls_of(expected.rollout) and not run.rollout.forks and not run.warnings
    assert [request.seed for request in run.asked] == [request.seed for request in expected.asked]
    assert text_of(run.asked[1].prompt_tokens).endswith("</s><s>tool\n1</s><s>tool\n2</s><s>assistant\n")


def test_token_ids_in_and_out():
    async def script(episode):
        async with http_of(episode) as client:
            assert (await client.get("/v1/models")).json()["data"][0]["max_model_len"] == 4000
            options = {"logprobs": True, "return_token_ids": True, "return_tokens_as_token_ids": True}
            chat = (await client.post("/v1/chat/completions", json={"messages": [user("hi")], **options})).json()
            (choice,) = chat["choices"]
            assert text_of(choice["token_ids"]) == "hello</s>" and len(choice["token_ids"]) == 3
            assert [each["token"] for each in choice["logprobs"]["content"]] == [
                f"token_id:{token}" for token in choice["token_ids"]
            ]
            params = {"logprobs": 1, "stop_token_ids": [1, *TOKENIZER.encode_piece("!", True)], "temperature": 0.2}
            body = {"token_ids": [*chat["prompt_token_ids"], *choice["token_ids"], 9], "sampling_params": params}
            (choice,) = (await client.post("/inference/v1/generate", json=body)).json()["choices"]
            assert (text_of(choice["token_ids"]), choice["finish_reason"]) == ("so!", "stop")
            assert [each["logprob"] for each in choice["logprobs"]["content"]] == [-0.5] * 3

    run = played(script, ["he¦llo", "so! No"])
    assert run.rollout.loss_mask == [1, 1, 1, 0, 1, 1, 1] and not run.rollout.forks
    assert len(run.warnings) == 1 and "'temperature', which has no effect" in run.warnings[0]


def test_only_a_running_episodes_key_opens_it():
    keys, second_has_begun = [], asyncio.Event()

    async def script(episode):
        keys.append(episode.api_key)
        assert episode.base_url.startswith("http://127.0.0.1:")
        if len(keys) == 1:
            await episode.generate()
            return second_has_begun.set()
        await second_has_begun.wait()
        await asyncio.sleep(0)
        for key in ("wrong", keys[0]):
            with pytest.raises(openai.AuthenticationError):
                await openai_of(episode).with_options(api_key=key).chat.completions.create(model="", messages=[])
        async with httpx.AsyncClient(base_url=episode.base_url.removesuffix("/v1"), verify=False) as client:
            path, body = "/v1/chat/completions", {"messages": [user("hi")]}
            assert (await client.post(path, json=body)).status_code == 401
            assert (await client.post(f"/sessions/{episode.api_key}{path}", json=body)).is_success
            assert (await client.post(path, json=body, headers={"X-Session-ID": episode.api_key})).is_success

    assert len(played(script, lambda prompt: "a", size=2).asked) == 3


@pytest.mark.parametrize("way", ["the client's own", "a plain one", "none", "an idempotency key"])
def test_a_retry_is_answered_once_and_an_unread_answer_is_not_trained_on(way):
    sent = []

    async def note(request):
        sent.append(request)

    async def script(episode):
        body = {"model": "any", "messages": [user("hi")]}
        if way == "the client's own":  # the policy is silent until the first attempt has timed out
            hooked = openai.DefaultAsyncHttpxClient(event_hooks={"request": [note]})
            client = openai_of(episode, max_retries=9, timeout=0.3, http_client=hooked)
            assert (await client.chat.completions.create(**body)).choices[0].message.content == "slow"
            return
        async with http_of(episode) as client:
            if way == "an idempotency key":
                sent.extend([1, 2])
                headers = {"Idempotency-Key": "k"}
                answers = [await client.post("/v1/chat/completions", json=body, headers=headers) for _ in range(2)]
                assert answers[0].json()["id"] == answers[1].json()["id"]
                return
            with pytest.raises(httpx.ReadTimeout):
                await client.post("/v1/chat/completions", json=body, timeout=0.3)
            await client.get("/v1/models")  # by which time the server has seen the first connection close
            sent.extend([1, 2])
            again = body if way == "a plain one" else {"messages": [user("other")]}
            assert (await client.post("/v1/chat/completions", json=again)).is_success

    run = played(script, lambda prompt: "slow" if len(sent) > 1 else None)
    assert len(run.asked) == 1 + (way == "none") and run.rollout.loss_tokens == 5


def test_a_stream_is_kept_alive_while_the_model_is_silent(monkeypatch):
    monkeypatch.setattr(app, "_KEEP_ALIVE_SECONDS", 0.01)
    lines = []

    async def script(episode):
        body = {"messages": [user("hi")], "stream": True}
        async with http_of(episode) as client, client.stream("POST", "/v1/chat/completions", json=body) as response:
            async for line in response.aiter_lines():
                lines.append(line)

    played(script, lambda prompt: "at last" if lines.count(": waiting") > 2 else None)
    assert "at last" in "".join(lines) and lines[-2] == "data: [DONE]"


def test_limits_reach_the_client_as_errors_and_cut_the_episode_off():
    async def script(episode):
        client = openai_of(episode)
        with pytest.raises(openai.BadRequestError) as refused:
            await client.chat.completions.create(model="", messages=[user("x" * 200)], stream=True)
        assert refused.value.code == "context_length_exceeded"
        while True:
            await client.chat.completions.create(model="", messages=[user("x")])

    rollout = played(script, lambda prompt: "abc", max_length=99, max_turns=3, cut_off_reward=-2).rollout
    assert (len(rollout.call_spans), rollout.finish_reason, rollout.reward) == (3, "length", -2)


@pytest.mark.parametrize("in_a_task", [False, True])
def test_a_blocking_client_works_in_a_thread_and_is_told_so_outside_one(monkeypatch, in_a_task):
    monkeypatch.setattr(app, "_SECONDS_TO_CALL_IT_BLOCKED", 0.3)

    def agent(episode):
        client = openai.OpenAI(base_url=episode.base_url, api_key=episode.api_key, max_retries=0)
        client.chat.completions.create(model="", messages=[user("a")])

    async def blocking(episode):
        agent(episode)

    async def script(episode):
        await asyncio.to_thread(agent, episode)
        await (asyncio.create_task(blocking(episode)) if in_a_task else blocking(episode))

    run = play(script, ["a"])
    assert "asyncio.to_thread" in run.rollout.failure and len(run.asked) == 1


CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
BODIES = {
    "/v1/chat/completions": {
        "messages": [user("a"), {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": "1"}],
        "tools": [TOOL],
        "stop": ["z"],
        "max_tokens": 60,
        "stream": False,
        "logprobs": True,
        "tool_choice": "auto",
        "top_p": 1,
        "chat_template_kwargs": {"x": 1},
        "response_format": {"type": "text"},
        "stream_options": {},
    },
    "/v1/messages": {
        "system": [{"type": "text", "text": "a"}],
        "messages": [
            user("a"),
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {"a": 1}}]},
            user([{"type": "tool_result", "tool_use_id": "c", "content": "1"}]),
        ],
        "tools": [{"name": "f", "input_schema": PARAMETERS}],
        "max_tokens": 60,
        "stream": True,
        "stop_sequences": ["z"],
        "tool_choice": {"type": "auto"},
    },
    "/inference/v1/generate": {
        "token_ids": [5, 6],
        "sampling_params": {"max_tokens": 9, "stop_token_ids": [1, 9], "logprobs": 1, "stop": "z"},
    },
}
BODIES["/v1/messages/count_tokens"] = BODIES["/v1/messages"]
ODD = [None, True, -1, 0, 2**70, 1.5, "", "\ud800", "\0", "</s>", "assistant", "x" * 9999, "{", [], [[]], {}, {"": {}}]


def mutated(value, rng):
    if isinstance(value, dict | list) and value and rng.random() < 0.85:
        value, key = copy.copy(value), rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if rng.random() < 0.15:
            del value[key]
        else:
            value[key] = mutated(value[key], rng)
        return value
    return rng.choice(ODD)


def test_no_malformed_request_gets_a_500_or_no_answer():
    rng, statuses = random.Random(0), []

    async def script(episode):
        async with http_of(episode) as client:
            for _ in range(600):
                path = rng.choice(list(BODIES))
                body = json.dumps(mutated(BODIES[path], rng)).encode()
                body = rng.choice([body] * 12 + [body[: rng.randrange(len(body))], b"\xff" + body, b"[" * 9999 + body])
                response = await client.post(path, content=body)
                statuses.append((response.status_code, body[:300], response.text[:300]))
                assert response.is_success or response.json()["error"]["message"]
            for method, path, status in [("GET", "/v1/messages", 405), ("POST", "/v1/responses", 404)]:
                assert (await client.request(method, path)).status_code == status
            gzipped = await client.post("/v1/messages", content=b"{}", headers={"Content-Encoding": "gzip"})
            assert gzipped.status_code == 400
            assert (await client.post("/v1/messages", content=b" " * (app.MOST_BYTES + 1))).status_code == 413

    says = ["", "é", call_of("f", a=1), "<tool_call>{", '<tool_call>{"name": "f", "arguments": 1}']
    played(script, lambda prompt: rng.choice(says), max_new_tokens=10**6)
    assert [each for each in statuses if each[0] not in (200, 400)] == []
    assert 100 < sum(each[0] == 200 for each in statuses) < 500


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"tool_choice": "required"}, "constrained decoding"),
        ({"response_format": {"type": "json_object"}}, "constrained decoding"),
        ({"n": 2}, "n: "),
        ({"messages": [user([{"type": "image_url", "image_url": {"url": "data:"}}])]}, "must be text"),
    ],
)
def test_what_cannot_be_honoured_is_refused(fields, words):
    async def script(episode):
        await openai_of(episode).chat.completions.create(**{"model": "", "messages": [user("a")]} | fields)

    assert words in play(script, []).rollout.failure


def test_256_episodes_at_once_each_get_their_own_answers():
    shared, all_are_asking, numbers = [], set(), iter(range(256))

    async def script(episode):
        shared.append(shared[0] if shared else openai_of(episode))
        client, number = shared[0].with_options(api_key=episode.api_key), next(numbers)
        messages = [user(f"n{number}")]
        for _ in range(2):
            messages += [
                (await client.chat.completions.create(model="", messages=messages)).choices[0].message,
                user("?"),
            ]
        return number

    def says(prompt):
        all_are_asking.add(prompt)
        return prompt.split("\n")[1].partition("<")[0] if len(all_are_asking) >= 256 else None

    run = played(script, says, size=256)
    assert len(run.asked) == 512 and not any(rollout.forks for rollout in run.rollouts)
    assert [rollout.response for rollout in run.rollouts] == [f"n{number}\n?\nn{number}" for number in range(256)]


PROGRAM = """
import json, os, sys, urllib.request
body = json.dumps({"messages": [{"role": "user", "content": sys.stdin.read()}]}).encode()
headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
answer = json.load(urllib.request.urlopen(request))
said, task = answer["choices"][0]["message"]["content"], json.load(open(os.environ["MEGATRON_RL_TASK"]))
exec(said)
"""


@pytest.mark.parametrize(
    ("then", "reward", "words"),
    [
        ("open(os.environ['MEGATRON_RL_SCORE'], 'w').write(task['gold'])", 42, None),
        ("sys.exit('it broke')", None, "status 1: it broke"),
        ("pass", None, "wrote no score"),
        ("open(os.environ['MEGATRON_RL_SCORE'], 'w').write('good')", None, "neither a number"),
        ("import time; time.sleep(60)", None, "episode_timeout"),
    ],
)
def test_a_command_as_the_agent(tmp_path, then, reward, words):
    """The test's own policy says what the program does next."""
    (tmp_path / "agent.py").write_text(PROGRAM)
    (tmp_path / "rows.jsonl").write_text('{"prompt": "hi"}\n')
    keys = {"command": [sys.executable, "-S", "agent.py"], "dataset": "rows.jsonl", "max_processes": 1}
    run = play(
        CommandAgent,
        lambda prompt: then,
        tmp_path,
        size=1 + (words is None),
        episode_timeout=2 if "sleep" in then else 60,
        **keys,
    )
    for rollout in run.rollouts:
        assert rollout.reward == reward and (words in rollout.failure if words else rollout.prompt == "hi")


AGENTS = """
import functools
from megatron_rl.envs import DatasetAgent


class Python(DatasetAgent):
    async def episode(self, episode):
        async def turn(messages, text):
            messages.append({"role": "user", "content": text})
            messages.append({"role": "assistant", "content": await self.ask(episode, messages)})
            return messages[-1]["content"]

        main = []
        await turn(main, episode.prompt.content)
        found = await turn([], "you are a helper")
        summary = await turn(main, "sum up " + found)
        await turn([], episode.prompt.content + summary)

    async def ask(self, episode, messages):
        return (await episode.chat(messages, max_new_tokens=5))["content"]


class OpenAI(Python):
    @functools.cached_property
    def client(self):
        import openai

        return openai.AsyncOpenAI(base_url="http://127.0.0.1:1", api_key="none")

    async def ask(self, episode, messages):
        client = self.client.with_options(base_url=episode.base_url, api_key=episode.api_key)
        completion = await client.chat.completions.create(model="m", messages=messages, max_tokens=5)
        return completion.choices[0].message.content


class Anthropic(Python):
    @functools.cached_property
    def client(self):
        import anthropic

        return anthropic.AsyncAnthropic(base_url="http://127.0.0.1:1", api_key="none")

    async def ask(self, episode, messages):
        client = self.client.with_options(base_url=episode.base_url, api_key=episode.api_key)
        return (await client.messages.create(model="m", messages=messages, max_tokens=5)).content[0].text
"""
LIVE = (
    "--grpo-prompts-per-step 2 --grpo-group-size 3 --grpo-iterations 1 --grpo-kl-beta 0 --seq-length 96 --eval-iters 0 "
    "--rl-reward-workers 1"
)


def environment(folder, agent):
    env = tiny.make_environment(folder / agent)
    (env.parent / "agents.py").write_text(AGENTS)
    env.write_text(env.read_text().replace("DatasetAgent", f"agents.py:{agent}"))
    return env


def test_clients_give_the_gradient_of_the_same_episode_in_python_and_of_the_oracle(tmp_path, model):
    config, runs = transformers.AutoConfig.from_pretrained(model), {}
    for agent in ("Python", "OpenAI", "Anthropic"):
        flags = "--hf-model", model, "--langrl-env-config", environment(tmp_path, agent), LIVE, "--train-iters 1"
        runs[agent] = train(tmp_path / f"run-{agent}", *flags, DESCENT)
    lines = runs["Python"].rollouts(1)
    assert {leaves(decode_line(line)) for line in lines} == {3} and runs["Python"].steps[0]["rl/turns_mean"] == 4
    batch = [
        (vars(call), advantage)
        for line, advantage in zip(lines, oracle.advantages(lines), strict=True)
        for call in calls_of(decode_line(line))
    ]
    ((_, expected, _),) = oracle.descend(model, model, [batch], 0)
    for run in runs.values():
        assert [each["response_tokens"] for each in run.rollouts(1)] == [each["response_tokens"] for each in lines]
        assert run.steps[0]["rl/logprob_mismatch_max"] < 1e-4
        oracle.assert_same_tensors(oracle.saved_by_megatron(run, "wgrads", 1, config), expected)


def test_the_endpoint_with_vllm_as_generator_and_reference(out, tmp_path, model, serve):
    servers = f"--rl-generator vllm --rl-vllm-url {serve().url} --rl-reference-url {serve().url} --grpo-kl-beta 0.1"
    flags = (
        "--hf-model",
        model,
        "--langrl-env-config",
        environment(tmp_path, "OpenAI"),
        LIVE,
        "--train-iters 2 --lr 0.01",
    )
    first, second = train(out, *flags, servers).steps
    assert first["rl/forks_mean"] == 2 and max(line["rl/logprob_mismatch_max"] for line in (first, second)) < 1e-4
    assert first["rl/kl_term"] < 1e-8 < second["rl/kl_term"]


def test_the_endpoint_with_experts_replayed_routes_and_a_lag(out, tmp_path, moe_model):
    flags = "--hf-model", moe_model, "--langrl-env-config", environment(tmp_path, "OpenAI"), LIVE, EP2, REPLAY
    run = train(out, *flags, "--train-iters 3 --lr 1e-9 --rl-partial-rollouts --rl-generation-lag 1", ranks=2)
    for line in run.steps:
        assert (line["rl/forks_mean"], line["rl/failed_share"]) == (2, 0) and line["rl/logprob_mismatch_max"] < 1e-4


def test_a_port_that_is_taken_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(UserError, match="--rl-endpoint-port"):
        app.Server("127.0.0.1", taken.getsockname()[1], 99, print)
