"""OpenAI's chat completions, with vLLM's extensions for token ids."""

import json
import time
from collections.abc import Awaitable, Iterator
from typing import Annotated, Any, Literal

from pydantic import AfterValidator

from megatron_rl.envs.episode import Episode, Reply
from megatron_rl.envs.prompting import Tokenizer
from megatron_rl.generation.server.dialect import Count, Dialect, Event, Json, StopWord, StopWords, logprobs_of

CONSTRAINED = "needs constrained decoding, under which the trainer's log-probs would be wrong"
_RESERVED_VARIABLES = {"tools", "messages", "conversation", "chat_template", "tokenize", "add_generation_prompt"}


def _unforced(choice: object) -> object:
    if choice not in (None, "auto", "none"):
        raise ValueError(f"a forced tool call {CONSTRAINED}; use auto or none")
    return choice


def _plain(form: Json | None) -> Json | None:
    if form and form.get("type") != "text":
        raise ValueError(f"a fixed format {CONSTRAINED}; ask for it in the prompt")
    return form


def _variables_only(variables: Json | None) -> Json | None:
    if reserved := sorted(_RESERVED_VARIABLES & (variables or {}).keys()):
        raise ValueError(f"{reserved[0]} is no variable of the template; remove it")
    return variables


class ChatCompletion(Dialect):
    harmless = ("user", "metadata", "store", "service_tier", "prompt_cache_key", "safety_identifier", "cache_salt")

    messages: list[Json]
    tools: list[Json] | None = None
    tool_choice: Annotated[Any, AfterValidator(_unforced)] = None
    response_format: Annotated[Json | None, AfterValidator(_plain)] = None
    n: Literal[1] | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    stop: StopWord | StopWords | None = None
    stream_options: Json | None = None
    chat_template_kwargs: Annotated[Json | None, AfterValidator(_variables_only)] = None
    logprobs: bool | None = None
    top_logprobs: Literal[0] | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None

    def call(self, episode: Episode, tokenizer: Tokenizer) -> Awaitable[Reply]:
        return episode.chat_reply(
            self.messages,
            self.tools,
            stop=self.stop or (),
            max_new_tokens=self.max_completion_tokens or self.max_tokens,
            variables=self.chat_template_kwargs,
            reads_tools=self.tool_choice != "none",
        )

    def body(self, reply: Reply, tokenizer: Tokenizer, name: str) -> Json:
        message, completion = dict(reply.message), reply.completion
        choice: Json = {"index": 0, "message": message, "finish_reason": completion.finish_reason, "logprobs": None}
        if calls := message.get("tool_calls"):
            message |= {"content": message["content"] or None, "tool_calls": list(map(_with_text_arguments, calls))}
            choice["finish_reason"] = "length" if completion.finish_reason == "length" else "tool_calls"
        if self.logprobs:
            choice["logprobs"] = logprobs_of(reply, tokenizer, bool(self.return_tokens_as_token_ids))
        read, sampled = len(reply.prompt_tokens), len(completion.tokens)
        body = {
            "id": f"chatcmpl-{name}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": self.model,
            "choices": [choice],
            "usage": {"prompt_tokens": read, "completion_tokens": sampled, "total_tokens": read + sampled},
        }
        if self.return_token_ids:
            body["prompt_token_ids"], choice["token_ids"] = reply.prompt_tokens, completion.tokens
        return body

    def events(self, body: Json) -> Iterator[Event]:
        (choice,), head = body["choices"], {key: body[key] for key in ("id", "created", "model")}
        head["object"] = "chat.completion.chunk"
        delta = choice.pop("message")
        if "tool_calls" in delta:
            delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(delta["tool_calls"])]
        ids = {"prompt_token_ids": body["prompt_token_ids"]} if self.return_token_ids else {}
        start = {"index": 0, "delta": {"role": delta.pop("role")}, "finish_reason": None}
        yield None, head | ids | {"choices": [start]}
        yield None, head | {"choices": [choice | {"delta": delta, "finish_reason": None}]}
        yield None, head | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]}
        if (self.stream_options or {}).get("include_usage"):
            yield None, head | {"choices": [], "usage": body["usage"]}
        yield None, "[DONE]"


def _with_text_arguments(call: Json) -> Json:
    function = call["function"]
    return call | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}
