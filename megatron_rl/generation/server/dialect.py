"""What the endpoint's routes have in common: a request's body becomes a call, and its reply a body or events."""

import math
from collections.abc import Awaitable, Iterator
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, StringConstraints

from megatron_rl.envs.episode import Episode, Reply
from megatron_rl.envs.prompting import Tokenizer

type Json = dict[str, Any]
type Event = tuple[str | None, Json | str]
"""A server-sent event's name, and its data."""

Count = Annotated[int, Field(ge=1)]
StopWord = Annotated[str, StringConstraints(min_length=1, max_length=256)]
StopWords = Annotated[list[StopWord], Field(max_length=64)]
_UNKNOWN_LOGPROB = -9999.0  # OpenAI's own stand-in


class Fields(BaseModel):
    """Fields that are not declared are accepted, since agents send many, and each gets a warning."""

    model_config = ConfigDict(extra="allow", strict=True)
    harmless: ClassVar[tuple[str, ...]] = ()
    """Fields that could change no answer, and so need no warning."""

    def unused(self) -> Json:
        extra = self.model_extra or {}
        return {name: value for name, value in extra.items() if value is not None and name not in self.harmless}


class Dialect(Fields):
    """A request's body, which knows how it is answered."""

    model: str = "policy"
    stream: bool | None = None

    def call(self, episode: Episode, tokenizer: Tokenizer) -> Awaitable[Reply]:
        raise NotImplementedError

    def body(self, reply: Reply, tokenizer: Tokenizer, name: str) -> Json:
        """`name` is unique to the call."""
        raise NotImplementedError

    def events(self, body: Json) -> Iterator[Event]:
        """The same answer as a stream. It is sent once it is whole, since tool calls are parsed from the whole."""
        raise NotImplementedError

    @staticmethod
    def error(status: int, code: str, message: str) -> Json:
        kind = "authentication_error" if status == 401 else "invalid_request_error" if status < 500 else "api_error"
        return {"type": "error", "error": {"type": kind, "code": code, "message": message, "param": None}}


def logprobs_of(reply: Reply, tokenizer: Tokenizer, as_ids: bool) -> Json:
    content = []
    for token, logprob in zip(reply.completion.tokens, reply.completion.logprobs, strict=True):
        text = f"token_id:{token}" if as_ids else tokenizer.decode([token], special=True)
        finite = logprob if math.isfinite(logprob) else _UNKNOWN_LOGPROB
        content.append({"token": text, "logprob": finite, "bytes": list(text.encode()), "top_logprobs": []})
    return {"content": content}
