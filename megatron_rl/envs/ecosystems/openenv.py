"""`OpenEnvAgent`: the model acts in an OpenEnv server's environment, by tool calls or by text."""

import asyncio
import contextlib
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megatron_rl.envs.agent import Context
from megatron_rl.envs.ecosystems.openenv_socket import ServerError, Socket
from megatron_rl.envs.ecosystems.service import Json, SeededAgent, checked_reward, checked_url
from megatron_rl.envs.episode import Episode
from megatron_rl.envs.prompting import last_user_message
from megatron_rl.envs.tools import check_iterations, until_cut_off, use_tools
from megatron_rl.errors import Outage, UserError, suggestion
from megatron_rl.loading import is_import_path, load_object
from megatron_rl.rewards.verdict import Score, Verdict
from megatron_rl.rollout import Messages, Prompt

_FIRST_WAIT, _LONGEST_WAIT = 0.05, 2.0
"""Seconds between attempts to get a session from a full server."""


class OpenEnvAgent(SeededAgent):
    env_id = "openenv"
    url: str | None = None
    task: str | None = None
    reset: dict[str, Any] | None = None
    action: str | None = None
    observation: str | None = None
    max_tool_calling_iterations: int | None = None

    def configure(self, folder: Path) -> None:
        self._url = checked_url(self.url)
        if self.has_rows:
            self.refuse(["task"], "the dataset's rows are the tasks")
        elif not self.task:
            raise UserError("task is missing; add the text that tells the model what to do, or a dataset")
        if self.action is not None:
            self.refuse(["max_tool_calling_iterations", "response_template"], "with action the model calls no tools")
        if "" in (self.action, self.observation):
            raise UserError("action or observation is empty; give a field's name, or file.py:function")
        check_iterations(self.max_tool_calling_iterations)
        self._make_action, self._describe = _function(self.action, folder), _function(self.observation, folder)
        self._open_sessions = 0
        super().configure(folder)

    def open(self, context: Context, trains: bool) -> None:
        super().open(context, trains)
        self.check_chats(has_tools=self.action is None)

    def seeded_prompt(self, seed: int) -> Prompt:
        return self.prompt(self.task or "", row=seed)

    async def play(self, episode: Episode) -> Score:
        socket, first = await self._start(episode)
        game, messages = _Game(socket, episode, self._url), episode.messages
        self._open_sessions += 1
        try:
            if first.get("done"):
                raise Outage(f"{self._url} ended the episode at its reset")
            if text := self._text(first["observation"]):
                last_user_message(messages)["content"] += f"\n\n{text}"
            with until_cut_off(episode, goes_on=self.cut_off_reward is None):
                await (self._call_tools if self.action is None else self._take_turns)(game, episode, messages)
        finally:
            self._open_sessions -= 1
            socket.close()
        if self.rewards and not game.rewards:
            return None
        return Verdict(0.0, correct=sum(game.rewards) > 0)  # the steps' rewards are with their turns already

    async def _start(self, episode: Episode) -> tuple[Socket, Json]:
        """A full server is waited for. That counts as time only while none of its sessions is ours to give back."""
        own = episode.prompt.columns.get("reset") or {}
        if not isinstance(own, dict):
            raise UserError(f"has a row whose reset is {own!r:.60}; give a mapping")
        own = {name: value for name, value in own.items() if value is not None}  # Parquet adds other rows' keys
        arguments = {"seed": episode.prompt.row} | (self.reset or {}) | own
        wait = _FIRST_WAIT
        while True:
            socket = Socket(self._url)
            try:
                return socket, await socket.ask("reset", arguments)
            except BaseException as error:
                socket.close()
                if not (isinstance(error, ServerError) and error.code == "CAPACITY_REACHED"):
                    raise
            with episode.untimed() if self._open_sessions else contextlib.nullcontext():
                await asyncio.sleep(wait)
            wait = min(2 * wait, _LONGEST_WAIT)

    async def _call_tools(self, game: "_Game", episode: Episode, messages: Messages) -> None:
        schemas = await game.list_tools()
        names = [schema["function"]["name"] for schema in schemas]
        functions: dict[str, Callable[..., Any]] = {name: functools.partial(game.call_tool, name) for name in names}
        await use_tools(episode, messages, functions, schemas, self.max_tool_calling_iterations, lambda: game.is_done)

    async def _take_turns(self, game: "_Game", episode: Episode, messages: Messages) -> None:
        while not game.is_done:
            reply = await episode.chat_reply(messages)
            if reply.completion.finish_reason == "length":
                return
            messages += [reply.message, {"role": "user", "content": await self._act(game, reply.message["content"])}]

    async def _act(self, game: "_Game", text: str) -> str:
        """What the model reads next. Text that makes no valid action is its own mistake, and it is told so."""
        try:
            action = self._make_action(text) if self._make_action else {self.action: text.strip()}
        except ValueError as error:
            return str({"error": str(error)})
        if not isinstance(action, dict):
            raise UserError(f"got {action!r:.60} from {self.action}; return a mapping, or raise ValueError")
        try:
            return self._text(await game.step(action))
        except ServerError as error:
            if error.code != "VALIDATION_ERROR":
                raise
            problems = "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors or ())
            has_wrong_fields = any(each["type"] in ("missing", "extra_forbidden") for each in error.errors or ())
            if has_wrong_fields and self._make_action is None:
                raise UserError(f"sent an action with the wrong fields ({problems:.200}); change action") from None
            return str({"error": problems})

    def _text(self, observation: Json) -> str:
        if self._describe is not None:
            return str(self._describe(observation))
        if self.observation is None:
            fields = {name: value for name, value in observation.items() if name != "metadata"}
            return _as_text(fields) if fields else ""
        if self.observation not in observation:
            raise UserError(
                f"got an observation with no {self.observation}; {suggestion(self.observation, observation)}"
            )
        return _as_text(observation[self.observation])


class _Game:
    """The steps of one episode. Each one's reward goes to the model's latest turn."""

    def __init__(self, socket: Socket, episode: Episode, url: str) -> None:
        self._socket, self._episode, self._url = socket, episode, url
        self._in_turn = asyncio.Lock()
        self.is_done, self.rewards = False, list[float]()

    async def step(self, action: Json) -> Json:
        answer = await self._socket.ask("step", action)
        if answer.get("reward") is not None:
            self.rewards.append(checked_reward(answer["reward"], self._url))
            self._episode.reward(self.rewards[-1])
        self.is_done = bool(answer.get("done"))
        return answer["observation"]

    async def list_tools(self) -> list[Json]:
        try:
            tools = (await self._socket.ask("step", {"type": "list_tools"}))["observation"].get("tools")
        except ServerError as error:
            raise UserError(f"got no tools, as {error}; for an environment without tools, set action") from None
        if not tools:
            raise UserError(f"got no tools from {self._url}; for an environment without tools, set action")
        functions = [
            {"name": tool["name"], "description": tool["description"], "parameters": tool["input_schema"]}
            for tool in tools
        ]
        return [{"type": "function", "function": function} for function in functions]

    async def call_tool(self, name: str, /, **arguments: object) -> str:
        """Any exception but an `Outage` is shown to the model."""
        async with self._in_turn:
            if self.is_done:
                raise RuntimeError("the episode is over")
            observation = await self.step({"type": "call_tool", "tool_name": name, "arguments": arguments})
        if error := observation.get("error"):
            if isinstance(error, dict) and error.get("error_type") == "transport_error":
                raise Outage(f"{self._url} lost its tool {name}: {error.get('message')!s:.200}")
            raise RuntimeError(error.get("message") if isinstance(error, dict) else error)
        result = observation.get("result")
        if isinstance(result, dict) and isinstance(blocks := result.get("content"), list):  # MCP's form
            return "\n".join(_as_text(each.get("text", each) if isinstance(each, dict) else each) for each in blocks)
        return _as_text(result)


def _function(name: str | None, folder: Path) -> Callable[[Any], object] | None:
    return load_object(name, folder) if name and is_import_path(name) else None


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
