"""Finding stop words as a response grows, without decoding it at every token."""

import functools
from collections.abc import Sequence

from megatron_rl.envs.prompting import Tokenizer, stop_word_in, stop_word_reach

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
                return self._is_in(tokens)
        # A special token has no piece, and is a stop word only as a whole.
        return not piece and self._pieces.special(tokens[-1]) in self._words

    def _is_in(self, tokens: list[int]) -> bool:
        return stop_word_in(tokens[-self._reach :], self._words, self._pieces.tokenizer) is not None
