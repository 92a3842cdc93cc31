"""The agents for other projects' environments, against stand-ins on loopback. on_ecosystems.py has the real ones."""

import asyncio
import json
import sys

import aiohttp
import pytest
from aiohttp import web

from megatron_rl.config import identity
from megatron_rl.envs.mix import Entry
from megatron_rl.errors import UserError
from megatron_rl.generation.loops import Background
from tests.ecosystems import call, open_agent, play, play_all, transcript
from tests.launcher import command, free_port, train, write_lines

ADD = {
    "name": "add",
    "description": "Adds.",
    "parameters": {"type": "object", "properties": {"n": {"type": "integer"}}},
}
ROW = {"responses_create_params": {"input": "Count to 3.", "tools": [ADD | {"type": "function"}]}, "goal": 3}


class StandIn:
    """All three protocols. A path begins with the fault to make, and the route to make it at: /hang/verify/verify."""

    def __init__(self):
        self.requests, self.counts, self.sessions = [], [], 0

    async def start(self):
        app = web.Application()
        app.router.add_get("/{fault}/{at}/ws", self.openenv)
        app.router.add_post("/{fault}/{at}/{route}", self.http)
        self.runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        await self.runner.setup()
        await web.TCPSite(self.runner, "127.0.0.1", 0).start()

    def url(self, fault="no", at="where"):
        return f"http://127.0.0.1:{self.runner.addresses[0][1]}/{fault}/{at}"

    async def fault(self, request, route):
        fault = request.match_info["fault"] if request.match_info["at"] == route else None
        if fault == "hang":
            await asyncio.sleep(5)
        return fault

    async def http(self, request):
        route, body = request.match_info["route"], await request.json()
        self.requests.append(body)
        if fault := await self.fault(request, route):
            return {
                "error": web.Response(status=500, text="out of\ndisk"),
                "absent": web.Response(status=404),
                "garbage": web.Response(text="<html>"),
                "empty": web.json_response({}),
                "masked": web.json_response({"reward": 0, "mask_sample": True, "failure_reason": "no judge"}),
            }[fault]
        if route == "episode":
            return web.json_response(await self.episode(body))
        if route == "seed_session":
            self.counts.append(0)
            return web.json_response({}, headers={"Set-Cookie": f"session={len(self.counts) - 1}; Path=/"})
        session = int(request.cookies["session"])
        if route == "verify":
            return web.json_response({"reward": float(self.counts[session] == body["goal"])})
        if not isinstance(body.get("n"), int):
            return web.Response(status=422, text="n must be whole")
        self.counts[session] += body["n"]
        return web.Response(text=f"count {self.counts[session]}")

    async def episode(self, task):
        messages = task.get("messages") or [{"role": "user", "content": f"task {task['seed']}"}]
        headers = {"Authorization": f"Bearer {task['api_key']}"}
        async with aiohttp.ClientSession(headers=headers, raise_for_status=True) as client:
            for _ in range(2):
                body = {"model": task["model"], "messages": messages, "max_tokens": 6}
                answer = await (await client.post(f"{task['base_url']}/chat/completions", json=body)).json()
                messages = [*messages, said := answer["choices"][0]["message"], {"role": "user", "content": "sure?"}]
        return {"score": sum(map(ord, said["content"])) / 1000, "acc": said["content"] == task.get("gold")}

    async def openenv(self, request):
        """It holds one session."""
        socket, count = web.WebSocketResponse(), 0
        await socket.prepare(request)
        if self.sessions:
            await socket.send_json({"type": "error", "data": {"code": "CAPACITY_REACHED", "message": "full"}})
            return socket
        self.sessions += 1
        try:
            async for message in socket:
                kind, data = message.json()["type"], message.json().get("data")
                if kind == "close" or (fault := await self.fault(request, kind)) == "drop":
                    break
                count += data.get("arguments", {}).get("n", 0) + len(data.get("text", ""))
                answer = {"observation": {"count": count, "result": count}, "reward": count / 4, "done": count == 3}
                if kind == "reset":
                    answer = {"observation": data | {"count": 0, "metadata": {}}}
                elif data.get("type") == "list_tools":
                    answer = {"observation": {"tools": [ADD | {"input_schema": ADD["parameters"]}]}}
                elif fault == "garbage":
                    answer["reward"] = "much"
                if fault == "error":
                    await socket.send_json({"type": "error", "data": {"code": "EXECUTION_ERROR", "message": "disk"}})
                else:
                    await socket.send_json({"type": "observation", "data": answer})
        finally:
            self.sessions -= 1
        return socket


@pytest.fixture
def server():
    background, stand_in = Background(lambda: None), StandIn()
    background.run(stand_in.start())
    yield stand_in
    background.run(stand_in.runner.cleanup())
    background.close()


def test_openenv_tools_reward_their_turns_and_a_full_server_is_waited_for(server, tmp_path):
    agent = open_agent(tmp_path, "OpenEnvAgent", url=server.url(), task="Count.", reset={"level": 2})
    right, idle = play_all(agent, [["cocoa" + call("add", n=1), call("add", n=2) + call("add", n=9)], ["no"]])
    assert (right.turn_rewards, right.reward, right.correct, idle.reward) == ([0.25, 0.75], 1, True, 0)
    assert f'Count.\n\n{{"seed": {right.row}, "level": 2, "count": 0}}' in transcript(right)
    assert "Adds." in transcript(right) and "tool:1</s>" in transcript(right)


def test_openenv_text_becomes_an_action(server, tmp_path):
    (tmp_path / "own.py").write_text("def act(text):\n    return {'text': 'x' * int(text)}\n")
    rows = [{"prompt": "Count.", "reset": {"seed": 5}}]
    rollout = play(open_agent(tmp_path, "OpenEnvAgent", rows, url=server.url(), action="own.py:act"), "1", "two", "2")
    assert rollout.turn_rewards == [0.25, 0, 0.75]
    assert '"seed": 5' in transcript(rollout) and "invalid literal" in transcript(rollout)
    keys = {"action": "text", "observation": "count", "max_turns": 2}
    cut_off = play(open_agent(tmp_path, "OpenEnvAgent", rows, url=server.url(), **keys), "a", "a")
    assert (cut_off.reward, cut_off.finish_reason) == (0.75, "length") and "user:1</s>" in transcript(cut_off)


def test_seeds_follow_the_runs_and_never_are_held_out_ones(tmp_path):
    agent = open_agent(tmp_path, "RemoteAgent", url="http://127.0.0.1:1", hold_out=3)
    assert [prompt.row for prompt in agent.eval_prompts(9)] == [0, 1, 2]
    seeds = [agent.train_prompt(*place).row for place in ((0, 1), (0, 1), (1, 1), (0, 2))]
    assert seeds[0] == seeds[1] and len(set(seeds)) == 3 and min(seeds) >= 10_000


def test_a_server_may_move_between_two_starts_of_a_run(tmp_path):
    agent = open_agent(tmp_path, "RemoteAgent", url="http://127.0.0.1:1")
    assert identity._environment(Entry(agent, 1, {"url": "a"})) == identity._environment(Entry(agent, 1, {"url": "b"}))


def test_nemo_gym_has_a_session_for_each_episode(server, tmp_path):
    rows, warnings = [ROW | {"hint": None}, ROW | {"other": 1}], []
    rows[1]["responses_create_params"] = {"input": "Hi", "temperature": 0.5}
    kind = "nemogym2mrl.nemo_gym_agent:NemoGymAgent"
    agent = open_agent(tmp_path, kind, rows, warnings.append, url=server.url(), hold_out=1)
    script = ["<think>so</think>" + call("add", n=3), call("add", n="x") + call("verify"), "cocoa"]
    right, wrong = play_all(agent, [script, [call("add", n=1), "done"]])
    assert (right.reward, wrong.reward) == (1, 0) and "n must be whole" in transcript(right)
    assert server.requests[0] == rows[0] and "no tool verify" in transcript(right)
    output = max((each["response"]["output"] for each in server.requests if "response" in each), key=len)
    assert [item["type"] for item in output[:3]] == ["reasoning", "function_call", "function_call_output"]
    assert (json.loads(output[1]["arguments"]), output[-1]["content"][0]["text"]) == ({"n": 3}, "cocoa")
    assert warnings == ["rows: responses_create_params.temperature has no effect; the run's own settings apply"]


def test_nemo_gym_prompts_may_hold_earlier_turns(tmp_path):
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Go."}]},
        {"type": "function_call", "call_id": "a", "name": "add", "arguments": '{"n": 1}'},
        {"type": "function_call_output", "call_id": "a", "output": "1"},
    ]
    rows = [{"responses_create_params": {"instructions": "Be brief.", "input": items}}]
    agent = open_agent(tmp_path, "NemoGymAgent", rows, url="http://127.0.0.1:1")
    assert agent.prompting.text(agent.train_prompt(0, 0).content) == (
        f"<s>system:Be brief.</s><s>user:Go.</s><s>assistant:{call('add', n=1)}</s><s>tool:1</s><s>assistant:"
    )


def test_a_remote_service_gets_the_task_and_gives_the_score(server, tmp_path):
    rows = [{"prompt": "Say it.", "answer": "cocoa", "level": 2}]
    right, wrong = play_all(open_agent(tmp_path, "RemoteAgent", rows, url=server.url()), [["co", "cocoa"], ["a", "d"]])
    assert (right.correct, wrong.correct, wrong.reward) == (True, False, 0.1)
    assert server.requests[0]["columns"] == {"answer": "cocoa", "level": 2}
    cut_off = play(open_agent(tmp_path, "RemoteAgent", rows, url=server.url(), max_turns=1), "a")
    assert (cut_off.reward, cut_off.finish_reason) == (0, "length")


def test_megatrons_remote_entry_loads(tmp_path):
    address = f"127.0.0.1:{free_port()}"
    agent = open_agent(tmp_path, "megatron.rl.agent.remote_agent.RemoteAgent", env_server_host_port=address)
    assert agent.env_id == "remote" and f"http://{address}/episode cannot be reached" in play(agent).failure


@pytest.mark.parametrize(
    ("kind", "fault", "at", "cause"),
    [
        *((kind, "dead", "", "cannot be reached") for kind in ("OpenEnv", "NemoGym", "Remote")),
        ("OpenEnv", "error", "reset", "EXECUTION_ERROR: disk"),
        ("OpenEnv", "error", "step", "EXECUTION_ERROR: disk"),
        ("OpenEnv", "drop", "step", "closed the connection"),
        ("OpenEnv", "garbage", "step", "reward 'much'"),
        ("OpenEnv", "hang", "step", "episode_timeout"),
        *(("NemoGym", "error", at, "500: out of disk") for at in ("seed_session", "add", "verify")),
        *(("NemoGym", "hang", at, "episode_timeout") for at in ("add", "verify")),
        ("NemoGym", "masked", "verify", "no judge"),
        ("NemoGym", "empty", "verify", "reward None"),
        ("Remote", "error", "episode", "500: out of disk"),
        ("Remote", "hang", "episode", "episode_timeout"),
        ("Remote", "absent", "episode", "no route"),
        ("Remote", "garbage", "episode", "no JSON object"),
        ("Remote", "empty", "episode", 'no "score"'),
    ],
)
def test_a_servers_fault_leaves_the_rollout_unscored(server, tmp_path, kind, fault, at, cause):
    """Even one that was cut off, as NeMo Gym's is here before it is verified."""
    url = f"http://127.0.0.1:{free_port()}" if fault == "dead" else server.url(fault, at)
    keys = {"OpenEnv": {"task": "Count."}, "NemoGym": {"rows": [ROW], "max_turns": 1}, "Remote": {}}[kind]
    agent = open_agent(tmp_path, f"{kind}Agent", url=url, episode_timeout=0.2 if fault == "hang" else 30, **keys)
    rollout = play(agent, call("add", n=3))
    assert rollout.reward is None and cause in rollout.failure and "\n" not in rollout.failure


def fake_python(folder, program):
    (folder / "python").write_text(f"#!{sys.executable} -S\nimport json, sys, time\n{program}\n")
    (folder / "python").chmod(0o755)
    return {"python": "./python", "env": {"taskset": {"id": "owner/sums"}}}


def test_verifiers_worker_lists_tasks_and_is_started_again(server, tmp_path):
    tasks = [{"messages": [{"role": "user", "content": "x" * size}], "data": {"n": size}} for size in (1, 9999, 2)]
    answer = {"tasks": tasks, "url": server.url("error", "episode")}
    keys = fake_python(tmp_path, f"input()\nprint({json.dumps(answer)!r}, flush=True)\nsys.stdin.read()")
    agent = open_agent(tmp_path, "VerifiersAgent", hold_out=1, **keys)
    assert [agent.train_prompt(position, 0).row for position in range(2)] == [0, 0]
    assert (agent.env_id, agent.eval_prompts(9)[0].columns) == ("sums", {"task": {"n": 2}})
    assert "verifiers/episode answered 500" in play(agent).failure and server.requests[0]["task"] == {"n": 1}
    agent._worker._server.kill()
    agent._worker._server.wait()
    fake_python(tmp_path, "sys.exit('no memory')")
    assert "cannot run verifiers: no memory" in play(agent).failure


def test_verifiers_that_is_absent_or_slow_is_named(tmp_path):
    keys = fake_python(tmp_path, "time.sleep(9)")
    with pytest.raises(UserError, match=r"startup_timeout of 0\.1 s"):
        open_agent(tmp_path, "VerifiersAgent", startup_timeout=0.1, **keys)
    with pytest.raises(UserError, match=r"has no verifiers; install verifiers==0\.4\.0"):
        open_agent(tmp_path, "VerifiersAgent", **keys | {"python": sys.executable})


URL = {"url": "http://127.0.0.1:1"}
GAME, TASKSET = URL | {"task": "Go."}, {"python": sys.executable, "env": {"taskset": {"id": "sums"}}}


def gym_row(**request):
    return URL | {"rows": [{"responses_create_params": {"input": "Hi"} | request}]}


@pytest.mark.parametrize(
    ("kind", "keys", "cause"),
    [
        ("OpenEnv", {"task": "Go."}, "url is missing"),
        ("OpenEnv", URL, "task is missing"),
        ("OpenEnv", GAME | {"url": "http://me:secret@127.0.0.1"}, "url must be an address"),
        ("OpenEnv", GAME | {"acton": "a"}, "did you mean action"),
        ("OpenEnv", GAME | {"action": "absent.py:act"}, "there is no file"),
        ("OpenEnv", GAME | {"action": "a", "max_tool_calling_iterations": 2}, "iterations cannot be used"),
        ("OpenEnv", GAME | {"tools": ["python"]}, "tools cannot be used"),
        ("OpenEnv", GAME | {"split": "test"}, "split cannot be used, as there is no dataset"),
        ("OpenEnv", GAME | {"max_sessions": 0}, "max_sessions must be from 1"),
        ("OpenEnv", GAME | {"raw_prompts": True}, "needs a chat template"),
        ("NemoGym", URL, "dataset is missing"),
        ("NemoGym", URL | {"rows": [{"prompt": "Hi"}]}, "no column 'responses_create_params'"),
        ("NemoGym", gym_row() | {"prompt_column": "a"}, "prompt_column cannot be used"),
        ("NemoGym", gym_row(input=[]), "line 1: responses_create_params: input is"),
        ("NemoGym", gym_row(input=[{"role": "user", "content": [{"type": "input_image"}]}]), "not text"),
        ("NemoGym", gym_row(tool_choice="required"), "only auto"),
        ("NemoGym", gym_row(tools=[{"type": "web_search"}]), "of type function"),
        ("Remote", URL | {"env_server_host_port": "127.0.0.1:1"}, "url cannot be used"),
        ("Remote", {"env_server_host_port": "http://127.0.0.1:1"}, "must be like localhost:8000"),
        ("Remote", URL | {"instruction": "Hi"}, "instruction cannot be used"),
        ("Remote", URL | {"server_type": "FastAPIEnvServer"}, "unknown key 'server_type'"),
        ("Verifiers", {}, "python is missing"),
        ("Verifiers", TASKSET | {"python": "absent/python"}, "no program"),
        ("Verifiers", TASKSET | {"env": {}}, "names no taskset"),
        ("Verifiers", TASKSET | {"max_tasks": 0}, "max_tasks must be"),
        ("Verifiers", TASKSET | {"system_prompt": "Hi"}, "system_prompt cannot be used"),
    ],
)
def test_a_bad_key_gets_one_line_at_start_up(tmp_path, kind, keys, cause):
    with pytest.raises(UserError, match=cause) as caught:
        open_agent(tmp_path, f"{kind}Agent", **keys)
    assert "\n" not in str(caught.value) and "secret" not in str(caught.value)


def test_check_and_training(server, out, tmp_path, model):
    game = {"url": server.url(), "task": "count", "action": "text", "observation": "count", "max_turns": 2}
    gym = {"url": server.url(), "env_id": "gym", "dataset": "rows.jsonl"}
    write_lines(tmp_path / "rows.jsonl", [{"responses_create_params": {"input": "hi"}, "goal": 0}])
    entries = {"RemoteAgent": {"url": server.url(), "hold_out": 1}, "OpenEnvAgent": game, "NemoGymAgent": gym}
    env = write_lines(tmp_path / "env.yaml", [[{"agent_type": kind, "agent_args": entries[kind]} for kind in entries]])
    assert "endless seeds to train on, 1 held out" in command(out, "check", env, "--rows 2").out
    flags = "--train-iters 1 --grpo-prompts-per-step 3 --grpo-group-size 2 --rl-max-new-tokens 12 --seq-length 64"
    run = train(out, "--hf-model", model, "--langrl-env-config", env, flags, "--lr 1e-3")
    scored = [line["env_id"] for line in run.rollouts(1) if line["reward"] is not None]
    assert sorted(scored) == sorted(["remote", "openenv", "gym"] * 2)
    assert run.steps[0]["grad_norm"] > 0
