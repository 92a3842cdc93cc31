"""A response as it grows, and finding its stop words without decoding it at every token."""

import functools
import itertools
from collections.abc import Buffer, Sequence
from dataclasses import dataclass, field

import numpy as np

from megatron_rl.envs.prompting import Tokenizer, stop_word_in, stop_word_reach
from megatron_rl.generation.protocol import Request
from megatron_rl.rollout import Completion, FinishReason, SamplingMask

_PART_OF_A_CHARACTER = "\ufffd"


class Pieces(dict[int, str]):
    """Each token's own text, without the spaces, which a decoder may add or drop by what stands beside it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.special = functools.cache(lambda token: tokenizer.decode([token], special=True))

    def __missing__(self, token: int) -> str:
        piece = self.tokenizer.decode([token]).replace(" ", "")
        if piece.startswith("##"):  # WordPiece drops this mark from all tokens but the first
            piece = self.tokenizer.decode([token, token]).replace(" ", "")[len(piece) :]
        self[token] = piece
        return piece

    def watch(self, words: Sequence[str]) -> "StopWords | None":
        return StopWords(words, self) if words else None


class StopWords:
    """Watches one response. The pieces rule out nearly every token, and the decoded text decides the rest."""

    def __init__(self, words: Sequence[str], pieces: Pieces) -> None:
        self._words, self._pieces, self._reach = words, pieces, stop_word_reach(words)
        self._signs = [word.replace(" ", "") for word in words]
        if not all(word.isascii() for word in words):
            self._signs.append(_PART_OF_A_CHARACTER)
        self._tail = ""

    def end(self, tokens: list[int]) -> bool:
        """Whether the last token completes a word. Call this once for each token."""
        piece = self._pieces[tokens[-1]]
        self._tail = tail = self._tail[-self._reach :] + piece
        for sign in self._signs:
            if sign in tail:
                return stop_word_in(tokens[-self._reach :], self._words, self._pieces.tokenizer) is not None
        # A special token has no piece, and is a stop word only as a whole.
        return not piece and self._pieces.special(tokens[-1]) in self._words


@dataclass(slots=True)
class Response:
    request: Request
    stop_words: StopWords | None
    versions: dict[int, int] = field(default_factory=dict)
    """The policy's versions, by the token at which each begins."""
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    set_sizes: list[int] = field(default_factory=list)
    set_ids: bytearray = field(default_factory=bytearray)

    def add_set(self, size: int, ids: Buffer) -> None:
        """That of the latest token. The `ids` are int32, and are copied."""
        self.set_sizes.append(size)
        self.set_ids += ids

    def sampling_mask(self) -> SamplingMask | None:
        if not self.set_sizes:
            return None
        return SamplingMask(np.array(self.set_sizes, np.int32), np.frombuffer(self.set_ids, np.int32).copy())

    def completion(self, reason: FinishReason, routes: np.ndarray | None = None) -> Completion:
        runs = [run for run in self.versions.items() if run[0] < len(self.tokens)]
        (_, first), *later = (next(same) for _, same in itertools.groupby(runs, key=lambda run: run[1]))
        sets = self.sampling_mask()
        return Completion(self.request.id, self.tokens, self.logprobs, reason, first, routes, tuple(later), sets)
