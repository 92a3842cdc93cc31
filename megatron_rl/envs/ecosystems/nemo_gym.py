"""`NemoGymAgent`: NeMo Gym's rows, with tools and a verdict from one of its resource servers."""

import asyncio
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast
from urllib.parse import quote

from megatron_rl.envs.agent import Context
from megatron_rl.envs.dataset import DatasetAgent
from megatron_rl.envs.ecosystems.responses_format import messages_of, response_of, tools_of
from megatron_rl.envs.ecosystems.service import (
    Client,
    Json,
    ServiceAgent,
    checked_reward,
    checked_url,
    connect,
)
from megatron_rl.envs.episode import Episode
from megatron_rl.envs.layouts import Layout, require_field, without_nulls
from megatron_rl.envs.tools import check_iterations, until_cut_off, use_tools
from megatron_rl.errors import Outage, UserError, located
from megatron_rl.rewards.verdict import Score
from megatron_rl.rollout import Messages, Prompt, Row

_REQUEST = "responses_create_params"
_HONOURED = {"input", "instructions", "tools", "tool_choice", "metadata"}


class _Layout(Layout):
    def content(self, row: Row) -> Messages:
        with located(_REQUEST):
            return messages_of(_request(row))

    def variables(self, row: Row) -> dict[str, object]:
        with located(_REQUEST):
            return {"tools": tools} if (tools := tools_of(_request(row))) else {}


class NemoGymAgent(ServiceAgent, DatasetAgent):
    url: str | None = None
    max_tool_calling_iterations: int | None = None
    image_column = False

    def configure(self, folder: Path) -> None:
        self._url = checked_url(self.url)
        self.refuse(["prompt_column", "image_column"], f"the prompt is the text in {_REQUEST}")
        check_iterations(self.max_tool_calling_iterations)
        self._unused: set[str] = set()
        super().configure(folder)

    def open(self, context: Context, trains: bool) -> None:
        super().open(context, trains)
        examples = [prompt for split in (self.training, self.held_out) if split for prompt in split.examples]
        self.check_chats(has_tools=any(prompt.template_variables for prompt in examples))

    def layout(self, rows: Sequence[Row]) -> Layout:
        require_field(rows, _REQUEST, "NeMo Gym's prompt")
        found = super().layout(rows)
        return _Layout((_REQUEST, "input"), found.answer, found.source, tools=(_REQUEST, "tools"))

    def content(self, row: Row, layout: Layout) -> str | Messages:
        content = layout.content(row)
        for name, value in _request(row).items():
            is_unused = value is not None and name not in _HONOURED and (name, value) != ("parallel_tool_calls", True)
            if is_unused and name not in self._unused:
                self._unused.add(name)
                self.context.warn(f"{self.env_id}: {_REQUEST}.{name:.60} has no effect; the run's own settings apply")
        return content

    async def play(self, episode: Episode) -> Score:
        row, messages = self._row(episode.prompt), episode.messages
        schemas, start = tools_of(row[_REQUEST]), len(messages)
        async with connect(self._url) as client:
            (await client.post("seed_session", row)).json()
            call = functools.partial(_call_tool, client, asyncio.Lock())
            names = [schema["function"]["name"] for schema in schemas]
            functions: dict[str, Callable[..., Any]] = {name: functools.partial(call, name) for name in names}
            with until_cut_off(episode, goes_on=self.cut_off_reward is None):
                await use_tools(episode, messages, functions, schemas, self.max_tool_calling_iterations)
            response = response_of(row[_REQUEST], messages[start:], episode.rollout.finish_reason == "length")
            return await self._verify(client, row | {"response": response})

    async def _verify(self, client: Client, body: Json) -> float:
        answer = await client.post("verify", body)
        verdict = answer.json()
        if verdict.get("mask_sample"):
            raise Outage(f"{answer.source} masked the sample: {verdict.get('failure_reason')!s:.200}")
        return checked_reward(verdict.get("reward"), answer.source)

    def _row(self, prompt: Prompt) -> Json:
        """As the file has it. A prompt's columns do not tell a null from an absent key, and servers do."""
        for split in (self.training, self.held_out):
            if split is not None and prompt.row in split.rows:
                row = split.table[prompt.row]
                if repr({name: row.get(name) for name in split.columns}) == repr(prompt.columns):
                    return cast(Json, without_nulls(row)) if split.table.is_padded(prompt.row) else row
        return prompt.columns


async def _call_tool(client: Client, in_turn: asyncio.Lock, name: str, /, **arguments: object) -> str:
    """Calls share the session's state, so they run in order. Any exception but an `Outage` is shown to the model."""
    async with in_turn:
        answer = await client.post(quote(name), arguments)
    if answer.status >= 500 or answer.status in (408, 429):
        raise Outage(answer.summary)
    if answer.status >= 300:
        raise ValueError(answer.text)
    return answer.text


def _request(row: Row) -> Json:
    if not isinstance(request := row.get(_REQUEST), dict):
        raise UserError(f"it is {request!r:.60}; give a mapping with input")
    return request
