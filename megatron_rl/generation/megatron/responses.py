"""What the engine's unfinished requests have sampled so far."""

import itertools
import math
from dataclasses import dataclass, field

import numpy as np

from megatron_rl.envs.prompting import Tokenizer
from megatron_rl.generation.protocol import Request
from megatron_rl.generation.stop_words import Pieces, StopWords
from megatron_rl.rollout import Completion, FinishReason


@dataclass(slots=True)
class Response:
    versions: dict[int, int]
    """The policy's versions, by the token at which each begins."""
    stop_words: StopWords | None
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    has_stop_word: bool = False


class Responses(dict[int, Response]):
    """By request id."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._pieces = Pieces(tokenizer)

    def begin(self, request: Request, version: int) -> None:
        self[request.id] = Response({0: version}, self._pieces.watch(request.stop))

    def extend(self, ids: list[int], tokens: list[int], logprobs: list[float]) -> list[int]:
        """Add a token to each of these. Returns the places in the list of those that now hold a stop word."""
        stopped = []
        for request_id, token, logprob in zip(ids, tokens, logprobs, strict=True):
            response = self[request_id]
            response.tokens.append(token)
            response.logprobs.append(logprob)
            if response.stop_words is not None and response.stop_words.end(response.tokens):
                response.has_stop_word = True
                stopped.append(request_id)
        return list(map(ids.index, stopped))

    def complete(self, request_id: int, reason: FinishReason, routes: np.ndarray | None) -> Completion:
        """`reason` is the engine's, which knows nothing of stop words."""
        response = self.pop(request_id)
        if not math.isfinite(sum(response.logprobs)):
            raise RuntimeError("the policy's logits are NaN or infinite, so its weights are damaged or diverged")
        runs = [run for run in response.versions.items() if run[0] < len(response.tokens)]
        (_, first), *later = (next(same) for _, same in itertools.groupby(runs, key=lambda run: run[1]))
        reason = "stop" if response.has_stop_word else reason
        return Completion(request_id, response.tokens, response.logprobs, reason, first, routes, tuple(later))
