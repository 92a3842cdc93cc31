"""vLLM's token-level route, for agents that render their own prompts, as verifiers does."""

from collections.abc import Awaitable
from typing import Annotated, Literal

from pydantic import Field

from megatron_rl.envs.episode import Episode, Reply
from megatron_rl.envs.prompting import Tokenizer
from megatron_rl.errors import UserError
from megatron_rl.generation.server.dialect import Count, Dialect, Fields, Json, StopWord, StopWords, logprobs_of


class _SamplingParams(Fields):
    harmless = ("skip_special_tokens", "detokenize", "include_stop_str_in_output")  # no text is returned

    max_tokens: Count | None = None
    stop: StopWord | StopWords | None = None
    stop_token_ids: Annotated[list[Annotated[int, Field(ge=0)]], Field(max_length=64)] | None = None
    logprobs: Literal[0, 1] | None = None
    n: Literal[1] | None = None


class Generate(Dialect):
    harmless = ("cache_salt", "priority", "request_id")

    token_ids: list[int]
    sampling_params: _SamplingParams = _SamplingParams()
    stream: Literal[False] | None = None

    def unused(self) -> Json:
        return super().unused() | self.sampling_params.unused()

    def call(self, episode: Episode, tokenizer: Tokenizer) -> Awaitable[Reply]:
        params = self.sampling_params
        words = [params.stop] if isinstance(params.stop, str) else [*(params.stop or ())]
        for token in sorted({*(params.stop_token_ids or ())} - tokenizer.stop_tokens):
            if token >= tokenizer.vocab_size:
                raise UserError(f"the stop token {token} is outside the vocabulary of {tokenizer.vocab_size}")
            words.append(tokenizer.decode([token], special=True))
        return episode.complete(self.token_ids, stop=words, max_new_tokens=params.max_tokens)

    def body(self, reply: Reply, tokenizer: Tokenizer, name: str) -> Json:
        choice = {
            "index": 0,
            "token_ids": reply.completion.tokens,
            "finish_reason": reply.completion.finish_reason,
            "logprobs": None if self.sampling_params.logprobs is None else logprobs_of(reply, tokenizer, as_ids=True),
        }
        return {"request_id": name, "choices": [choice]}
