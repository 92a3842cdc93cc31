"""The program that runs in verifiers' own Python environment, of version 3.11 or later. It imports nothing of ours.

It reads one line of JSON, and answers with one: the `tasks`, the `url` at which it plays episodes by `RemoteAgent`'s
protocol until its stdin closes, or an `error`.
"""

import asyncio
import hashlib
import importlib.metadata
import itertools
import json
import os
import secrets
import socket
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

VERSION = "0.4.0"
_NO_HOSTED_MODEL = "unset://give-this-model-a-base-url"
_MOST_BYTES = 32 * 2**20


class Refusal(Exception):
    """A mistake in the user's settings."""


def main() -> None:
    # Only the answer goes to stdout, whatever a taskset prints.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    def answer(**fields: object) -> None:
        with answers:
            print(json.dumps(fields), file=answers)

    request = json.loads(sys.stdin.readline())
    os.environ["PRIME_INFERENCE_URL"] = _NO_HOSTED_MODEL  # for a judge that a taskset makes in its code
    try:
        env, role = load(request["env"])
        if "list" in request:
            answer(tasks=[describe(task) for task in itertools.islice(env.taskset, request["list"])])
        else:
            with tempfile.TemporaryDirectory(prefix="verifiers-") as scripts:
                run_scripts_without_uv(Path(scripts))
                asyncio.run(serve(env, role, answer))
    except Exception as error:
        answer(error=one_line(error))


def load(settings: dict[str, Any]) -> tuple[Any, str]:
    """The environment, and the name of the agent that the policy plays."""
    try:
        version = importlib.metadata.version("verifiers")
    except importlib.metadata.PackageNotFoundError:
        version = "no"
    if version != VERSION:
        raise Refusal(f"{sys.executable} has {version} verifiers; install verifiers=={VERSION} there")
    import verifiers.v1 as vf
    from verifiers.v1.configs.agent import agent_config_fields
    from verifiers.v1.runtimes import SubprocessConfig
    from verifiers.v1.utils.loaders import harness_class

    if "interception" in settings:
        raise Refusal("env.interception cannot be used, as each episode has a server of its own; remove it")
    config = vf.resolve_env_config(json.loads(json.dumps(settings)))  # it changes what it is given
    agents = agent_config_fields(config)
    for name, harness in config.agent_harnesses().items():
        if "runtime" not in (settings.get(name) or {}) and agents[name].runtime.type == "prime":
            setattr(config, name, agents[name].model_copy(update={"runtime": SubprocessConfig()}))
        if getattr(config, name).runtime.type == "subprocess" and harness_class(harness.id).EXECUTES_CODE:
            raise Refusal(
                f"the harness {harness.id} would run the model's code with no sandbox; "
                f'set env.{name}.runtime.type to a container, or env.{name}.harness.id to "null" in quotes'
            )
    refuse_hosted(config)
    roles = [name for name, agent in agents.items() if agent.client is None]
    if len(roles) != 1:
        raise Refusal(f"the policy plays one agent of {', '.join(agents)}; give a client to each of the others alone")
    for key in ("model", "sampling"):
        if getattr(agents[roles[0]], key) is not None and key in (settings.get(roles[0]) or {}):
            raise Refusal(f"env.{roles[0]}.{key} cannot be used, as the run's own settings apply; remove it")
    env = vf.load_environment(config)
    for name, field in type(env.taskset).task_type().data_type().model_fields.items():
        if field.exclude:
            raise Refusal(f"a task travels as JSON, from which its field {name} is excluded; drop exclude=True")
    return env, roles[0]


def refuse_hosted(config: Any) -> None:
    import verifiers.v1 as vf
    from verifiers.v1.configs.client import DEFAULT_PRIME_INFERENCE_URL
    from verifiers.v1.runtimes import runtime_is_local

    for place, value in settings_in(config, "env"):
        if isinstance(value, vf.BaseClientConfig) and value.base_url in (_NO_HOSTED_MODEL, DEFAULT_PRIME_INFERENCE_URL):
            raise Refusal(f"{place} would call verifiers' hosted model; set its base_url and api_key_var")
        if place.endswith(".runtime") and hasattr(value, "type") and not runtime_is_local(value):
            raise Refusal(f"{place} is the hosted {value.type}, which needs a public tunnel; choose a local runtime")


def settings_in(value: Any, place: str) -> Iterator[tuple[str, Any]]:
    """A setting, and all those inside it."""
    from pydantic import BaseModel

    yield place, value
    if isinstance(value, BaseModel | dict | list):
        for key, inner in enumerate(value) if isinstance(value, list) else dict(value).items():
            yield from settings_in(inner, f"{place}.{key}")


def describe(task: Any) -> dict[str, Any]:
    """The messages are a sketch, for lengths and for people: the harness writes the real ones."""
    system = [{"role": "system", "content": task.data.system_prompt}] if task.data.system_prompt else []
    messages = [*system, {"role": "user", "content": task.data.prompt_text or "?"}]
    return {"messages": messages, "data": task.data.model_dump(mode="json")}


def run_scripts_without_uv(folder: Path) -> None:
    """verifiers would download uv and each script's dependencies. Its own environment has what its harness needs."""
    from verifiers.v1.runtimes.subprocess import SubprocessRuntime

    async def prepare(runtime: object, script: str | bytes, env: object = None, *, activate: bool = True) -> list[str]:
        source = script.encode() if isinstance(script, str) else script
        if not (path := folder / f"{hashlib.sha256(source).hexdigest()}.py").exists():
            path.write_bytes(source)
        return [sys.executable, str(path)]

    SubprocessRuntime.prepare_uv_script = prepare


async def serve(env: Any, role: str, answer: Callable[..., None]) -> None:
    from aiohttp import web

    async def handle(request: web.Request) -> web.Response:
        try:
            return web.json_response({"score": await play(env, role, await request.json())})
        except Exception as error:
            return web.Response(status=500, text=one_line(error))

    secret = secrets.token_urlsafe(24)  # other users of this machine can reach the port
    app = web.Application(client_max_size=_MOST_BYTES)
    app.router.add_post(f"/{secret}/episode", handle)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1)
    bypass_proxy("127.0.0.1")
    async with env.serving():
        # A shared interception server keeps a client for each key for ever. Without it, each rollout starts its own.
        env._interception = None
        await runner.setup()
        listener = socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
        await web.SockSite(runner, listener).start()
        answer(url=f"http://127.0.0.1:{listener.getsockname()[1]}/{secret}")
        await asyncio.to_thread(sys.stdin.read)
        await runner.cleanup()


async def play(env: Any, role: str, request: dict[str, Any]) -> float:
    import verifiers.v1 as vf

    kind = type(env.taskset).task_type()
    task = kind(kind.data_type().model_validate(request["task"]), env.config.taskset.task)
    # The key goes in the path, as verifiers reads keys only from variables, which all episodes share.
    base_url = f"{request['base_url'].removesuffix('/v1')}/sessions/{request['api_key']}/v1"
    bypass_proxy(urlsplit(base_url).hostname or "")
    client = vf.EvalClientConfig(base_url=base_url, api_key_var="MEGATRON_RL_NO_KEY")
    (slot,) = env.slots(task)
    episode = await env.run_slot(slot, vf.ModelContext(model=request["model"], client=client, sampling=vf.Sampling()))
    if not episode.ok:
        errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
        raise Refusal(f"{errors[-1].type}: {errors[-1].message}" if errors else "the episode failed")
    own = [trace for trace in episode.traces if trace.agent.name == role]
    if not own or not all(trace.rewards and None not in trace.rewards.values() for trace in own):
        raise Refusal(f"the task left {role} without a reward")
    return statistics.fmean(trace.reward for trace in own)


def bypass_proxy(host: str) -> None:
    hosts = (os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or "").split(",")
    if host not in hosts:
        os.environ.update(dict.fromkeys(("no_proxy", "NO_PROXY"), ",".join(filter(None, [*hosts, host]))))


def one_line(error: Exception) -> str:
    if isinstance(error, Refusal):
        text = str(error)
    elif type(error).__name__ == "ValidationError" and hasattr(error, "errors"):
        first = error.errors()[0]
        text = f"verifiers refuses {'.'.join(map(str, first['loc'])) or 'env'}: {first['msg']}"
    else:
        text = f"verifiers raised {type(error).__name__}: {error}"
    return " ".join(text.split())[:400]


if __name__ == "__main__":
    main()
