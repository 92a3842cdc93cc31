"""OpenAI's Responses format, in which NeMo Gym holds prompts and takes answers, to and from chat messages."""

import json
from typing import Any

from megatron_rl.envs.command import MODEL_NAME
from megatron_rl.envs.ecosystems.service import Json
from megatron_rl.errors import UserError
from megatron_rl.rollout import Messages


def messages_of(request: Json) -> Messages:
    given = request.get("input")
    items = [{"role": "user", "content": given}] if isinstance(given, str) and given else given
    if not isinstance(items, list) or not items or not all(isinstance(item, dict) for item in items):
        raise UserError(f"input is {given!r:.60}; give text, or a list of one or more messages")
    messages: Messages = []
    if request.get("instructions"):
        messages.append({"role": "system", "content": _text(request["instructions"])})
    for item in items:
        match kind := item.get("type") or "message", item.get("role"):
            case "message", "system" | "developer" | "user" as role:
                role = "system" if role == "developer" else role
                messages.append({"role": role, "content": _text(item.get("content"))})
            case "message", "assistant":
                _open_turn(messages, "content")["content"] = _text(item.get("content"))
            case "reasoning", _:
                _open_turn(messages, "reasoning_content")["reasoning_content"] = _text(item.get("summary"))
            case "function_call", _:
                _open_turn(messages).setdefault("tool_calls", []).append(_call(item))
            case "function_call_output", _:
                result = {"tool_call_id": item.get("call_id"), "content": _text(item.get("output"))}
                messages.append({"role": "tool", **result})
            case _:
                raise UserError(f"input has an item of type {kind!r:.40}, role {item.get('role')!r:.40}; remove it")
    return messages


def tools_of(request: Json) -> list[Json]:
    """As chat templates take them."""
    if request.get("tool_choice") not in (None, "auto"):
        raise UserError(f"tool_choice is {request['tool_choice']!r:.60}, and only auto can be honoured; remove it")
    tools = request.get("tools") or []
    if not isinstance(tools, list) or not all(map(_is_function, tools)):
        raise UserError("tools must be a list of tools of type function, each with a name")
    shown = ("name", "description", "parameters")
    return [{"type": "function", "function": {key: tool[key] for key in shown if key in tool}} for tool in tools]


def response_of(request: Json, messages: Messages, is_cut_off: bool) -> Json:
    """`messages` are those after the prompt."""
    output = [item for number, message in enumerate(messages) for item in _items(message, number)]
    return {
        "id": "response",
        "object": "response",
        "created_at": 0,
        "model": MODEL_NAME,
        "status": "incomplete" if is_cut_off else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if is_cut_off else None,
        "output": output,
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": request.get("tools") or [],
    }


def _items(message: Json, number: int) -> list[Json]:
    if message["role"] == "tool":
        if "tool_call_id" not in message:  # the reply to a malformed call, which stays in its turn's text
            return []
        return [{"type": "function_call_output", "call_id": message["tool_call_id"], "output": message["content"]}]
    items: list[Json] = []
    if reasoning := message.get("reasoning_content"):
        summary = [{"type": "summary_text", "text": reasoning}]
        items.append({"type": "reasoning", "id": f"rs_{number}", "summary": summary})
    if message["content"] or "tool_calls" not in message:
        content = [{"type": "output_text", "text": message["content"], "annotations": []}]
        items.append(
            {"type": "message", "id": f"msg_{number}", "role": "assistant", "status": "completed", "content": content}
        )
    for call in message.get("tool_calls", ()):
        name, arguments = call["function"]["name"], json.dumps(call["function"]["arguments"], ensure_ascii=False)
        items.append({"type": "function_call", "call_id": call["id"], "name": name, "arguments": arguments})
    return items


def _open_turn(messages: Messages, field: str = "") -> Json:
    """The assistant's turn that an item belongs to: the last message, unless that has `field` already."""
    if not messages or messages[-1]["role"] != "assistant" or messages[-1].get(field):
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]


def _call(item: Json) -> Json:
    try:
        function = {"name": item["name"], "arguments": json.loads(item["arguments"])}
    except (KeyError, TypeError, ValueError):
        raise UserError("a function_call in input needs a name, and arguments as JSON text") from None
    return {"id": item.get("call_id"), "type": "function", "function": function}


def _text(content: Any) -> str:
    parts = content if isinstance(content, list) else [{"text": content}]
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        raise UserError("input has content that is not text, such as an image; remove it")
    return "".join(part["text"] for part in parts)


def _is_function(tool: object) -> bool:
    return isinstance(tool, dict) and tool.get("type") == "function" and isinstance(tool.get("name"), str)
