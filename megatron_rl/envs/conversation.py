"""Chat messages to tokens, and a sampled reply to a message, for the calls of one episode.

If a call's messages begin with an earlier call's and its reply, the prompt is that call's stored ids and then those
of the new messages alone. Any other history is rendered whole, and so forks where its tokens first differ.
"""

import dataclasses
import functools
import hashlib
import itertools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from pydantic_core import from_json

from megatron_rl.envs import tool_calls
from megatron_rl.envs.prompting import Encoded, Prompting
from megatron_rl.envs.tool_calls import Format, MalformedCall, Parsed, Schema
from megatron_rl.errors import UserError
from megatron_rl.rewards.reasoning import split_reasoning
from megatron_rl.rollout import Messages, Prompt

type Message = dict[str, Any]
type Tool = Schema | Callable[..., object]

_MOST_MESSAGES, _MOST_TOOLS = 10_000, 1_000
_TOKENS_OF_A_TURNS_HEADING = 64


@dataclass
class ChatStyle:
    """What the episodes of one environment share."""

    prompting: Prompting
    history: Literal["keep", "template"] | None = None
    """Whether stored ids are extended always, or only where they spell what the template would show.

    None is "keep", and for gpt-oss only while it calls tools.
    """
    given_format: Format | None = None
    warn: Callable[[str], None] = lambda line: None

    def __post_init__(self) -> None:
        self._schemas: dict[object, Schema] = {}

    @functools.cached_property
    def format(self) -> Format:
        assert self.prompting.tokenizer is not None
        chosen = self.given_format or tool_calls.format_of(self.prompting)
        if not tool_calls.shows_tools(self.prompting):
            # DeepSeek's templates show calls and results, and leave the tools to the system prompt.
            other_way = ", or describe them in system_prompt" if chosen is tool_calls.FORMATS["deepseek"] else ""
            self.warn(f"the tools do not reach the prompt; set a chat_template that shows tools{other_way}")
        chosen.check(self.prompting.tokenizer)
        return chosen

    def keeps(self, new: Messages) -> bool:
        """Whether these messages follow the stored ids, whatever the template would show before them."""
        if self.history is None and self.prompting.is_harmony:  # gpt-oss never read an answered question's analysis
            return all(message["role"] == "tool" for message in new)
        return self.history != "template"

    def schemas(self, tools: Sequence[Tool] | None) -> list[Schema]:
        if not isinstance(tools, list | tuple | None) or len(tools or ()) > _MOST_TOOLS:
            raise UserError(f"tools must be a list of at most {_MOST_TOOLS:,} functions or JSON schemas")
        return list(map(self._schema, tools or ()))

    def _schema(self, tool: Tool) -> Schema:
        assert self.prompting.tokenizer is not None
        if callable(tool):
            code = getattr(tool, "__code__", tool), getattr(tool, "__name__", ""), tool.__doc__  # same in each episode
            if code not in self._schemas:
                self._schemas[code] = self.prompting.tokenizer.tool_schema(tool)
            return self._schemas[code]
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise UserError(f"the tool {tool!r:.60} is neither a function nor a JSON schema with a name")
        return tool


class Question(NamedTuple):
    """A call, before it is sampled."""

    messages: Messages
    tools: list[Schema]
    encoded: Encoded
    prefill: str
    digest: bytes
    """Of the tools, the template's variables and all messages but a prefill."""


class Answer(NamedTuple):
    message: Message
    problem: str | None
    """What is wrong with a tool call in it. The message then has the reply as text, and no calls."""


class Conversation:
    def __init__(self, style: ChatStyle, prompt: Prompt, sequence: Callable[[int], list[int]]) -> None:
        """`sequence` gives an earlier call's prompt and response."""
        assert style.prompting.tokenizer is not None
        self._style, self._prompt, self._sequence = style, prompt, sequence
        self._tokenizer = style.prompting.tokenizer
        self._own = style.prompting.with_variables(prompt.template_variables)
        self._promptings: dict[bytes, Prompting] = {}
        self._calls: dict[bytes, int] = {}  # by the digest of their messages and reply
        self._ids = itertools.count()

    def ask(self, given: Messages, tools: Sequence[Tool] | None, variables: dict[str, object]) -> Question | None:
        """None if it leaves no room to answer."""
        if not self._own.is_chat:
            raise UserError("a chat needs a chat template; set chat_template, and not raw_prompts")
        messages, schemas = normalised(given), self._style.schemas(tools)
        if schemas:
            self._style.format  # noqa: B018  (refuses a template whose calls cannot be read)
        variables = self._own.variables | variables | {"tools": schemas or None}
        digests = [hashlib.blake2b(json.dumps(variables, sort_keys=True, default=str).encode()).digest()]
        if digests[0] not in self._promptings:
            self._promptings[digests[0]] = dataclasses.replace(
                self._own, system_prompt=None, instruction=None, variables=variables
            )
        for message in messages:
            digests.append(_after(digests[-1], message))
        if (encoded := self._encode(self._promptings[digests[0]], messages, digests)) is None:
            return None
        if messages[-1]["role"] == "assistant":
            return Question(messages, schemas, encoded, messages[-1]["content"], digests[-2])
        return Question(messages, schemas, encoded, "", digests[-1])

    def answer(self, question: Question, call: int, tokens: list[int], text: str, reads_tools: bool) -> Answer:
        """`text` is what `tokens` say."""
        reasoning, content = split_reasoning(question.encoded.opening + text)
        parsed, problem = Parsed(content, []), None
        if question.tools and reads_tools:
            try:
                parsed = self._parse(question, tokens, content)
            except MalformedCall as mistake:
                problem = str(mistake)
        message: Message = {"role": "assistant", "content": parsed.content}
        if reasoning := parsed.reasoning or reasoning:
            message["reasoning_content"] = reasoning
        if parsed.calls:  # Mistral's templates demand ids of nine letters or digits
            message["tool_calls"] = [
                {"id": f"call{next(self._ids):05d}", "type": "function", "function": each._asdict()}
                for each in parsed.calls
            ]
        self._calls[_after(question.digest, message)] = call
        message["content"] = message["content"].removeprefix(question.prefill)
        return Answer(message, problem)

    def _parse(self, question: Question, tokens: list[int], content: str) -> Parsed:
        tokenizer, form = self._tokenizer, self._style.format
        if form.mark is not None:
            return form.read(tokenizer, content, "", question.tools)
        prefix = tokenizer.decode(question.encoded.tokens[-_TOKENS_OF_A_TURNS_HEADING:], special=True)
        parsed = form.read(tokenizer, tokenizer.decode(tokens, special=True), prefix, question.tools)
        stop = tokenizer.decode(tokens[-1:], special=True) if tokens[-1] in tokenizer.stop_tokens else ""
        return parsed._replace(content=split_reasoning(parsed.content.removesuffix(stop))[1])

    def _encode(self, prompting: Prompting, messages: Messages, digests: list[bytes]) -> Encoded | None:
        prompt, own = self._prompt, self._own
        if prompting.variables == {"tools": None} | own.variables and messages == own.messages(prompt.content):
            return Encoded(prompt.tokens, prompt.opening)
        replies = next((n for n in range(len(messages), 0, -1) if messages[n - 1]["role"] == "assistant"), 0)
        if replies == len(messages) or (call := self._calls.get(digests[replies])) is None:
            return prompting.encode_chat(messages, prompt.images)
        extended = self._extend(prompting, self._sequence(call), messages, messages[replies:])
        if self._style.keeps(messages[replies:]):
            return extended
        try:
            rendered, decode = prompting.encode_chat(messages, prompt.images), self._tokenizer.decode
        except UserError:  # the template cannot show what the model did, as Llama's cannot two calls in a turn
            return extended
        if extended and rendered and decode(extended.tokens, special=True) == decode(rendered.tokens, special=True):
            return extended
        return rendered

    def _extend(self, prompting: Prompting, stored: list[int], messages: Messages, new: Messages) -> Encoded | None:
        room = prompting.max_length - len(stored)
        if prompting.cannot_fit("".join(message["content"] for message in new), room):
            return None
        start = [*itertools.takewhile(lambda message: message["role"] != "assistant", messages)]
        added = prompting.between_turns(start or "?", new, stored[-1], stored)
        opening = prompting.opened_reasoning(self._tokenizer.decode(added[-_TOKENS_OF_A_TURNS_HEADING:], special=True))
        return Encoded(stored + added, opening) if len(added) < room else None


def _after(digest: bytes, message: Message) -> bytes:
    """Clients rewrite what they were given, so outer white space, ids and the order of keys do not count."""
    reasoning, content = split_reasoning(message["content"])
    calls = [call["function"] for call in message.get("tool_calls", ())]
    said = message["role"], (message.get("reasoning_content") or reasoning).strip(), content.strip(), calls
    return hashlib.blake2b(digest + json.dumps(said, sort_keys=True, default=str).encode()).digest()


def normalised(messages: Messages) -> Messages:
    """As chat templates take them: each content is text, and a tool call's arguments are a mapping."""
    if not isinstance(messages, list | tuple) or not 0 < len(messages) <= _MOST_MESSAGES:
        raise UserError(f"messages must be a list of 1 to {_MOST_MESSAGES:,} messages")
    result = []
    for number, given in enumerate(messages, 1):
        if not isinstance(given, dict) or not isinstance(given.get("role"), str):
            raise UserError(f"message {number} must be a mapping with a role and a content")
        message = {key: value for key, value in given.items() if value not in (None, "", [])}
        message["role"] = "system" if given["role"] == "developer" else given["role"]
        message["content"] = _text(given.get("content"), number)
        if reasoning := message.pop("reasoning", None) or message.get("reasoning_content"):
            message["reasoning_content"] = _text(reasoning, number)
        if "tool_calls" in message:
            calls = message["tool_calls"] if isinstance(message["tool_calls"], list) else [None]
            message["tool_calls"] = [_normalised_call(call, number) for call in calls]
        result.append(message)
    return result


def _text(content: object, number: int) -> str:
    parts: list[Any] = content if isinstance(content, list) else [{"text": "" if content is None else content}]
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        raise UserError(f"the content of message {number} must be text, or a list of text parts")
    return "".join(part["text"] for part in parts).encode(errors="replace").decode()  # half a surrogate pair


def _normalised_call(call: object, number: int) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(call, dict) or not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UserError(f"each tool call of message {number} needs a function with a name")
    arguments = function.get("arguments") or {}
    try:
        arguments = from_json(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        raise UserError(f"the arguments of a tool call in message {number} are not JSON") from None
    return call | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
