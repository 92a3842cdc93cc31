"""Anthropic's Messages, as the chat that OpenAI's dialect would give."""

import json
from collections.abc import Awaitable, Iterator
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

from megatron_rl.envs.episode import Episode, Reply
from megatron_rl.envs.prompting import Tokenizer
from megatron_rl.generation.server.dialect import Count, Dialect, Event, Json, StopWords
from megatron_rl.generation.server.openai_chat import CONSTRAINED
from megatron_rl.rollout import Messages

_TEXT_AS_A_BLOCK = BeforeValidator(lambda given: [{"type": "text", "text": given}] if type(given) is str else given)


class _Text(BaseModel):
    type: Literal["text"]
    text: str


class _Thinking(BaseModel):
    type: Literal["thinking"]
    thinking: str


class _ToolUse(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


_Texts = Annotated[list[_Text], _TEXT_AS_A_BLOCK]


class _ToolResult(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: _Texts | None = None
    is_error: bool | None = None


class _Message(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        list[Annotated[_Text | _Thinking | _ToolUse | _ToolResult, Field(discriminator="type")]], _TEXT_AS_A_BLOCK
    ]


class _Tool(BaseModel):
    name: str
    description: str | None = None
    input_schema: Json


def _unforced(choice: Json | None) -> Json | None:
    if choice and choice.get("type") not in ("auto", "none"):
        raise ValueError(f"a forced tool call {CONSTRAINED}; use auto or none")
    return choice


def _plain(config: Json | None) -> Json | None:
    if config and config.get("format"):
        raise ValueError(f"a fixed format {CONSTRAINED}; ask for it in the prompt")
    return config


def _joined(blocks: list[_Text] | None) -> str:
    return "\n".join(block.text for block in blocks or ())


class AnthropicMessage(Dialect):
    harmless = ("metadata", "service_tier", "cache_control")

    messages: list[_Message]
    system: _Texts | None = None
    tools: list[_Tool] | None = None
    tool_choice: Annotated[Json | None, AfterValidator(_unforced)] = None
    output_config: Annotated[Json | None, AfterValidator(_plain)] = None
    max_tokens: Count | None = None
    stop_sequences: StopWords | None = None

    def unused(self) -> Json:
        return super().unused() | ({"output_config": self.output_config} if self.output_config else {})

    def chat(self) -> Messages:
        chat: Messages = [{"role": "system", "content": _joined(self.system)}] if self.system else []
        names: dict[str, str] = {}  # of the tools, by their calls' ids
        for message in self.messages:
            texts, own = list[_Text](), dict[str, object]()
            calls: list[Json] = []
            for block in message.content:
                if isinstance(block, _Text):
                    texts.append(block)
                elif isinstance(block, _Thinking):
                    own["reasoning_content"] = block.thinking
                elif isinstance(block, _ToolUse):
                    names[block.id] = block.name
                    calls.append({"id": block.id, "function": {"name": block.name, "arguments": block.input}})
                else:
                    result: Json = {"name": names.get(block.tool_use_id), "tool_call_id": block.tool_use_id}
                    result |= {"content": _joined(block.content), "is_error": block.is_error or None}
                    chat.append({"role": "tool", **result})
            if texts or calls or own or not message.content:
                chat.append({"role": message.role, "content": _joined(texts), "tool_calls": calls, **own})
        return chat

    def schemas(self) -> list[Json]:
        functions = (
            {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
            for tool in self.tools or ()
        )
        given = ({key: value for key, value in each.items() if value is not None} for each in functions)
        return [{"type": "function", "function": function} for function in given]

    def call(self, episode: Episode, tokenizer: Tokenizer) -> Awaitable[Reply]:
        return episode.chat_reply(
            self.chat(),
            self.schemas(),
            stop=self.stop_sequences or (),
            max_new_tokens=self.max_tokens,
            reads_tools=(self.tool_choice or {}).get("type") != "none",
        )

    def body(self, reply: Reply, tokenizer: Tokenizer, name: str) -> Json:
        message, blocks = reply.message, list[Json]()
        calls = message.get("tool_calls", [])
        if "reasoning_content" in message:
            blocks.append({"type": "thinking", "thinking": message["reasoning_content"], "signature": name})
        if message["content"] or not calls:
            blocks.append({"type": "text", "text": message["content"]})
        for call in calls:
            function = call["function"]
            blocks.append(
                {"type": "tool_use", "id": call["id"], "name": function["name"], "input": function["arguments"]}
            )
        word = reply.stop_word if reply.stop_word in (self.stop_sequences or ()) else None
        reason = "tool_use" if calls else "stop_sequence" if word else "end_turn"
        return {
            "id": f"msg_{name}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": blocks,
            "stop_reason": "max_tokens" if reply.completion.finish_reason == "length" else reason,
            "stop_sequence": word,
            "usage": {"input_tokens": len(reply.prompt_tokens), "output_tokens": len(reply.completion.tokens)},
        }

    def events(self, body: Json) -> Iterator[Event]:
        return ((event["type"], event) for event in _events(body))


def _events(body: Json) -> Iterator[Json]:
    ending = {key: body[key] for key in ("stop_reason", "stop_sequence")}
    unused = {"usage": body["usage"] | {"output_tokens": 0}}
    yield {"type": "message_start", "message": body | dict.fromkeys(ending) | unused | {"content": []}}
    for index, block in enumerate(body["content"]):
        empty: Json
        if block["type"] == "tool_use":
            empty, deltas = {"input": {}}, [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
        else:
            fields = [name for name in block if name != "type"]  # the text, or the thinking and its signature
            empty, deltas = dict.fromkeys(fields, ""), [{"type": f"{name}_delta", name: block[name]} for name in fields]
        yield {"type": "content_block_start", "index": index, "content_block": block | empty}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": ending, "usage": body["usage"]}
    yield {"type": "message_stop"}
