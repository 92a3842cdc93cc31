"""An episode with tools, by TRL's contracts: `tools` are functions, and an `environment_factory` makes objects."""

import asyncio
import contextlib
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from megatron_rl.envs.conversation import ChatStyle, Message
from megatron_rl.envs.episode import BudgetSpent, ContextTooLong, Episode
from megatron_rl.envs.prompting import last_user_message
from megatron_rl.errors import Outage, UserError, suggestion
from megatron_rl.loading import is_import_path, load_object
from megatron_rl.rewards.verdict import Score

type Function = Callable[..., Any]

_BUILT_IN = {"python": "megatron_rl.envs.python_tool:python"}
_NOT_TOOLS = ("reset", "get_reward")


@dataclass(frozen=True)
class ToolKeys:
    """The keys of `agent_args` for tools and chats. docs/agents.md describes them."""

    tools: list[str] | None = None
    environment_factory: str | dict[str, str] | None = None
    max_tool_calling_iterations: int | None = None
    response_template: str | dict[str, Any] | None = None
    history: Literal["keep", "template"] | None = None


@dataclass(frozen=True)
class Toolbox:
    functions: list[Function]
    factories: dict[str | None, Function]
    """By the row's `environment` column, or one under None."""
    most_iterations: int | None

    @classmethod
    def of(cls, keys: ToolKeys, folder: Path) -> "Toolbox | None":
        check_iterations(keys.max_tool_calling_iterations)
        if not (keys.tools or keys.environment_factory):
            if keys.max_tool_calling_iterations is not None:
                raise UserError("max_tool_calling_iterations needs tools or an environment_factory; add one")
            return None
        for name in keys.tools or ():
            if name not in _BUILT_IN and not is_import_path(name):
                raise UserError(f"unknown tool {name!r}; {suggestion(name, _BUILT_IN)} (or write file.py:name)")
        functions = [load_object(_BUILT_IN.get(name, name), folder) for name in keys.tools or ()]
        _by_name(functions)
        named = keys.environment_factory or {}
        paths = [(None, named)] if isinstance(named, str) else named.items()
        factories: dict[str | None, Function] = {key: load_object(path, folder) for key, path in paths}
        return cls(functions, factories, keys.max_tool_calling_iterations)

    @property
    def may_score(self) -> bool:
        return any(not isinstance(each, type) or hasattr(each, "get_reward") for each in self.factories.values())

    def check(self, style: ChatStyle) -> None:
        """All that can be known without making an environment, which may be costly."""
        for function in self.functions:
            getattr(function, "check", lambda: None)()
        if style.prompting.tokenizer is not None:
            if not style.prompting.is_chat:
                raise UserError("tools need a chat template; set chat_template, and not raw_prompts")
            classes = [each for each in self.factories.values() if isinstance(each, type)]
            style.schemas([*self.functions, *(method for each in classes for method in _methods(each))])
            style.format  # noqa: B018  (refuses a template whose calls cannot be read)

    async def play(self, episode: Episode, scores_when_cut_off: bool) -> Score:
        """Until a turn calls no tool. Returns the environment's own reward, if it has one."""
        messages, environment = episode.messages, await self._environment(episode)
        if hasattr(environment, "reset"):
            row = episode.prompt.columns | {"prompt": episode.prompt.content}
            if (observation := await _run(environment.reset, row)) is not None:
                last_user_message(messages)["content"] += str(observation)
        functions = _by_name([*self.functions, *(_methods(environment) if self.factories else ())])
        has_reward = hasattr(environment, "get_reward")
        with until_cut_off(episode, goes_on=has_reward and scores_when_cut_off):
            await use_tools(episode, messages, functions, most_iterations=self.most_iterations)
        return await _run(environment.get_reward, {}) if has_reward else None

    async def _environment(self, episode: Episode) -> Any:
        if not self.factories:
            return None
        key = None if None in self.factories else episode.prompt.columns.get("environment")
        if key not in self.factories:
            known = suggestion(key, map(str, self.factories))
            raise UserError(f"has no environment_factory for the row's environment {key!r}; {known}")
        return await _run(self.factories[key], {})


def check_iterations(iterations: int | None) -> None:
    if (iterations or 0) < 0:
        raise UserError("max_tool_calling_iterations must be 0 or more")


@contextlib.contextmanager
def until_cut_off(episode: Episode, goes_on: bool) -> Iterator[None]:
    """Around an agent's turns. If they run out of room, in a turn or between two, the episode ends unless `goes_on`."""
    try:
        yield
    except (BudgetSpent, ContextTooLong):
        episode.rollout.finish_reason = "length"
    if episode.rollout.finish_reason == "length" and not goes_on:
        raise BudgetSpent


async def use_tools(
    episode: Episode,
    messages: list[Message],
    functions: dict[str, Function],
    schemas: list[dict[str, Any]] | None = None,
    most_iterations: int | None = None,
    is_done: Callable[[], bool] = lambda: False,
) -> None:
    """Call the model, answer its tool calls, and repeat. `messages` grows. `schemas` default to the functions'."""
    iterations = 0
    while not is_done():
        reply = await episode.chat_reply(messages, [*functions.values()] if schemas is None else schemas)
        messages.append(reply.message)
        calls = reply.message.get("tool_calls", [])
        if not (calls or reply.problem) or reply.completion.finish_reason == "length" or iterations == most_iterations:
            return
        iterations += 1
        if reply.problem:
            messages.append({"role": "tool", "content": str({"error": reply.problem})})
        messages += await _answer(calls, functions)


async def _answer(calls: list[dict[str, Any]], functions: dict[str, Function]) -> list[Message]:
    """Async tools run at once. Plain ones run one after another, as they may share an environment's state."""
    in_turn = asyncio.Lock()

    async def answer(call: dict[str, Any]) -> Message:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        message = {"role": "tool", "name": name, "tool_call_id": call["id"]}
        try:
            if name not in functions:
                raise LookupError(f"there is no tool {name}; the tools are {', '.join(functions)}")
            async with asyncio.Lock() if inspect.iscoroutinefunction(functions[name]) else in_turn:
                return message | {"content": str(await _run(functions[name], arguments))}
        except Outage:  # no fault of the model's, so the episode fails and is not scored
            raise
        except Exception as error:
            return message | {"content": str({"error": str(error)}), "is_error": True}

    return await asyncio.gather(*map(answer, calls))


async def _run(function: Function, arguments: dict[str, Any]) -> Any:
    """A plain function gets a thread, so that generation goes on beside it."""
    if inspect.iscoroutinefunction(function):
        return await function(**arguments)
    result = await asyncio.to_thread(lambda: function(**arguments))
    return await result if inspect.isawaitable(result) else result


def _methods(environment: object) -> list[Function]:
    kind = environment if isinstance(environment, type) else type(environment)
    names = [name for name, _ in inspect.getmembers(kind, inspect.isroutine)]
    return [getattr(environment, name) for name in names if name not in _NOT_TOOLS and not name.startswith("_")]


def _by_name(functions: list[Function]) -> dict[str, Function]:
    named: dict[str, Function] = {}
    for function in functions:
        if not inspect.isroutine(function):
            raise UserError(f"the tool {function!r:.60} is no function; write one with def")
        if named.setdefault(function.__name__, function) is not function:
            raise UserError(f"two tools are named {function.__name__}; rename one")
    return named
