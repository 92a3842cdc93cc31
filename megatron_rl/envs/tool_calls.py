"""Reading the tool calls in a model's reply. transformers parses them; this says by which format, and what is wrong."""

import contextlib
import json
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from megatron_rl.envs.prompting import Prompting, Tokenizer, render_chat
from megatron_rl.errors import UserError, suggestion
from megatron_rl.rewards.reasoning import HARMONY_CALL
from megatron_rl.rollout import Messages

type Schema = dict[str, Any]
"""A tool as chat templates take it: `{"type": "function", "function": {"name", "description", "parameters"}}`."""

MOST_CALLS = 128
"""In one reply."""
_DEEPEST = 64  # levels of arguments. They come back in the next request, whose parser has a limit too.
_BY_NAME = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
_LLAMA_CALL = r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:'
_LLAMA_ARGUMENTS = r'\s*,\s*"(?:parameters|arguments)"\s*:'
_XML_PARAMETER = r"<parameter=[^>\n]+>(?:(?!</?parameter[=>]).)*+</parameter>"
_GLM_ARGUMENT = r"<arg_key>[^<]+</arg_key>\s*<arg_value>(?:(?!</?arg_(?:key|value)>).)*+</arg_value>"
# DeepSeek's marks have full-width bars.
_DEEPSEEK_CALLS, _DEEPSEEK_CALLS_END, _DEEPSEEK_CALL, _DEEPSEEK_CALL_END, _DEEPSEEK_SEPARATOR = (
    f"<\uff5ctool▁{name}\uff5c>" for name in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep")
)
_WRITTEN_CALL = re.compile(rf"<tool_call>.*</tool_call>|{_DEEPSEEK_CALLS}.*{_DEEPSEEK_CALL_END}|\{{.*\}}", re.DOTALL)


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


class Parsed(NamedTuple):
    content: str
    calls: list[ToolCall]
    reasoning: str = ""


class MalformedCall(Exception):
    """The model's mistake. The message is written for it to read."""


@dataclass(frozen=True)
class Format:
    template: dict[str, Any]
    """transformers' `response_template`."""
    mark: re.Pattern[str] | None = None
    """For a built-in format, what begins a call. These read the text after the reasoning, and others the whole turn."""
    whole_call: re.Pattern[str] | None = None
    """What each call must look like, where the parser would pass over a broken part."""
    most_calls: int = MOST_CALLS

    def check(self, tokenizer: Tokenizer) -> None:
        """A template that transformers cannot use is the user's mistake, and must not pass for the model's."""
        with contextlib.suppress(MalformedCall):
            Format(self.template).read(tokenizer, "", "", [])

    def read(self, tokenizer: Tokenizer, text: str, prefix: str, tools: list[Schema]) -> Parsed:
        if self.mark is not None and not self.mark.search(text):
            return Parsed(text, [])
        try:
            message = tokenizer.parse(text, self.template, prefix, tools)
        except UserError:
            raise
        except (ValueError, KeyError, TypeError, RecursionError, OverflowError) as error:
            raise MalformedCall(f"the tool call cannot be read: {error.__cause__ or error!s:.200}") from None
        content, calls = message.get("content") or "", message.get("tool_calls") or []
        has_broken_part = self.whole_call is not None and len(self.whole_call.findall(text)) != len(calls)
        if has_broken_part or (self.mark is not None and self.mark.search(content)):
            raise MalformedCall("the tool call is not in the form that was asked for")
        if len(calls) > self.most_calls:
            most = "one tool call" if self.most_calls == 1 else f"{self.most_calls} tool calls"
            raise MalformedCall(f"a reply may have at most {most}")
        reasoning = message.get("reasoning_content") or message.get("thinking") or ""
        return Parsed(content.strip() if calls else content, list(map(_checked, calls)), reasoning)


def _checked(call: object) -> ToolCall:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise MalformedCall("the tool call has no name")
    arguments = function.get("arguments", function.get("parameters", {}))
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        json.dumps([function["name"], arguments], allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict) or _depth(arguments) > _DEEPEST:
        raise MalformedCall("the tool call's arguments must be a JSON object")
    return ToolCall(function["name"], arguments)


def _depth(value: object) -> int:
    level, depth = [value], 0
    while level := [each for each in level if isinstance(each, dict | list)]:
        level, depth = [own for each in level for own in (each.values() if isinstance(each, dict) else each)], depth + 1
    return depth


def _built_in(
    mark: str, whole_call: re.Pattern[str] | None = None, most_calls: int = MOST_CALLS, **calls: object
) -> Format:
    content = {"content_args": {"strip": False}, "repeats": True, "join": ""}
    fields = {"tool_calls": {"repeats": True, **calls}, "content": content}
    return Format({"start_anchor_pattern": r"\A", "fields": fields}, re.compile(mark), whole_call, most_calls)


FORMATS = {
    "qwen": _built_in(
        "<tool_call>",
        open="<tool_call>",
        close="</tool_call>",
        content="json",
        transform={"type": "function", "function": "{content}"},
    ),
    "qwen-xml": _built_in(
        "<tool_call>",
        re.compile(rf"<tool_call>\s*<function=[^>\n]+>(?:\s*{_XML_PARAMETER})*+\s*</function>\s*</tool_call>", re.S),
        open_pattern=r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
        close_pattern=r"</function>\s*</tool_call>",
        content="xml-inline",
        # The template puts each value on lines of its own. Further white space, such as an indent, is the value's.
        content_args={"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"},
        transform=_BY_NAME,
    ),
    "llama": _built_in(
        rf'<\|python_tag\|>|\A\s*{_LLAMA_CALL}\s*"[^"]*"{_LLAMA_ARGUMENTS}',
        open_pattern=rf'(?:<\|python_tag\|>|\A|;)\s*{_LLAMA_CALL}\s*"(?P<name>[^"]+)"{_LLAMA_ARGUMENTS}',
        close_pattern=rf"\}}\s*(?=;\s*{_LLAMA_CALL}|\Z)",
        content="json",
        transform=_BY_NAME,
    ),
    "glm": _built_in(
        "<tool_call>",
        re.compile(rf"<tool_call>\s*[\w.-]+(?:\s*{_GLM_ARGUMENT})*+\s*</tool_call>", re.S),
        open_pattern=r"<tool_call>\s*(?P<name>[\w.-]+)\s*(?=<)",
        close="</tool_call>",
        content="xml-inline",
        content_args={"tag_pattern": r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"},
        transform=_BY_NAME,
    ),
    # V3 and R1 write the call's type, and put the arguments in a fence. V3.1 does neither.
    "deepseek": _built_in(
        f"{_DEEPSEEK_CALLS}|{_DEEPSEEK_CALL}",
        open_pattern=rf"(?:{_DEEPSEEK_CALLS}\s*)?{_DEEPSEEK_CALL}(?:function{_DEEPSEEK_SEPARATOR})?(?P<name>[\w.-]+)"
        rf"(?:\n```json\n|{_DEEPSEEK_SEPARATOR}(?=\s*\{{))",
        close_pattern=rf"(?:```\s*)?{_DEEPSEEK_CALL_END}(?:\s*{_DEEPSEEK_CALLS_END})?",
        content="json",
        transform=_BY_NAME,
    ),
    # envs/harmony.py has put the header in this order. The template can answer only one call.
    "harmony": _built_in(
        re.escape(HARMONY_CALL),
        most_calls=1,
        open_pattern=rf"{re.escape(HARMONY_CALL)}functions\.(?P<name>[^\s<]+)<\|channel\|>commentary json<\|message\|>",
        close_pattern=rf"<\|call\|>(?={re.escape(HARMONY_CALL)}|\Z)",
        content="json",
        transform=_BY_NAME,
    ),
}
_PROBE = ToolCall("probe_tool", {"probe_argument": "probe value"})
_PROBE_SCHEMA: Schema = {
    "type": "function",
    "function": {
        "name": _PROBE.name,
        "description": "A probe.",
        "parameters": {"type": "object", "properties": {"probe_argument": {"type": "string", "description": "Any."}}},
    },
}


def named_format(wanted: str | dict[str, Any]) -> Format:
    if isinstance(wanted, dict):
        return Format(wanted)
    if wanted not in FORMATS:
        raise UserError(f"unknown response_template {wanted!r}; {suggestion(wanted, FORMATS)}, or give a mapping")
    return FORMATS[wanted]


def shows_tools(prompting: Prompting) -> bool:
    return _PROBE.name in prompting.with_variables({"tools": [_PROBE_SCHEMA]}).text("?")


def format_of(prompting: Prompting) -> Format:
    """The built-in format that reads back a call as the chat template writes it, or else the tokenizer's own.

    A template that writes no calls gets Qwen's, which is the commonest. DeepSeek-V3's first template is such a one,
    and is known by its tokens.
    """
    tokenizer = prompting.tokenizer
    assert tokenizer is not None
    if prompting.is_harmony:
        return FORMATS["harmony"]
    call = {"id": "call00000", "type": "function", "function": _PROBE._asdict()}
    chat: Messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    variables = prompting.variables | {"tools": [_PROBE_SCHEMA], "add_generation_prompt": False}
    turn = render_chat(tokenizer, chat, prompting.template, variables).rpartition("?")[2]
    if "probe value" not in turn:
        if tokenizer.response_template:
            return Format(tokenizer.response_template)
        has_deepseeks_marks = len(tokenizer.encode_piece(_DEEPSEEK_CALLS, special=True)) == 1
        return FORMATS["deepseek" if has_deepseeks_marks else "qwen"]
    # Without the marks that begin and end the turn.
    written = found[0] if (found := _WRITTEN_CALL.search(turn)) else ""
    for candidate in FORMATS.values():
        try:
            if candidate.read(tokenizer, written, "", [_PROBE_SCHEMA]).calls == [_PROBE]:
                return candidate
        except MalformedCall:
            continue
    if tokenizer.response_template is None:
        raise UserError(
            f"the chat template writes tool calls in none of the formats {', '.join(FORMATS)}; "
            "give transformers' response_template for it in agent_args"
        )
    return Format(tokenizer.response_template)
