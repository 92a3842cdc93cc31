"""Watching for stop words token by token, against decoding the response's end at every token."""

import random

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from megatron_rl.envs.prompting import stop_word_in, stop_word_reach
from megatron_rl.generation.response import Pieces
from megatron_rl.models.tokenizer import PromptTokenizer

WORDS = ["</answer>", "\n\n", "\nQuestion:", " so ", "  ", "a .", "答案", "é!", "🙂", "<|end|>", "end", "###"]
FILLERS = [
    "#",
    "</",
    "answer",
    ">",
    "\n",
    "Question",
    ":",
    " ",
    "so",
    "a",
    ".",
    "答",
    "案",
    "é",
    "!",
    "e",
    "nd",
    "<|end|>",
]


def byte_level():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=280, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    backend.train_from_iterator(["</answer> so a .\n\nQuestion: the end ## ##"] * 3, trainer)
    return backend


def sentencepiece():
    """It drops a text's first space, and spells what it does not know as bytes."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁soa.<>/", "▁s", "▁so"]
    merges = [("▁", "s"), ("▁s", "o")]
    backend = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, merges, byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    backend.decoder = decoders.Sequence(steps)
    return backend


class Counting(PromptTokenizer):
    calls = 0

    def decode(self, tokens, special=False):
        self.calls += 1
        return super().decode(tokens, special)


def tokenizer_of(backend):
    return Counting(transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>"), set())


@pytest.mark.parametrize("backend", [byte_level, sentencepiece])
def test_a_response_ends_at_the_same_token(backend):
    tokenizer, rng, ended = tokenizer_of(backend()), random.Random(0), set()
    pieces = Pieces(tokenizer)
    for _ in range(600):
        words = rng.sample(WORDS, rng.randint(1, 2))
        texts = rng.choices([*FILLERS, *words], k=20)
        tokens = [token for text in texts for token in tokenizer.encode(text, rendered=True)]
        tokens.insert(rng.randrange(len(tokens)), rng.randrange(tokenizer.vocab_size + 2))
        watch = pieces.watch(words)
        for count in range(1, len(tokens) + 1):
            word = stop_word_in(tokens[:count][-stop_word_reach(words) :], words, tokenizer)
            assert watch.end(tokens[:count]) == (word is not None), (words, tokens[:count])
            if word is not None:
                ended.add(word)
                break
    assert ended == set(WORDS)


def test_a_word_is_found_across_wordpieces_marks():
    backend = Tokenizer(models.WordPiece({"the": 0, "Ques": 1, "##tion": 2}))
    backend.decoder = decoders.WordPiece()
    watch = Pieces(tokenizer_of(backend)).watch(["Question"])
    assert [watch.end(tokens) for tokens in ([0], [0, 1], [0, 1, 2])] == [False, False, True]


def test_text_without_a_stop_word_is_not_decoded_again():
    tokenizer = tokenizer_of(byte_level())
    tokens = tokenizer.encode("so the answer is > a.\n" * 50, rendered=True)
    watch = Pieces(tokenizer).watch(["</answer>", "\n\n"])
    assert not any(watch.end(tokens[:count]) for count in range(1, len(tokens) + 1))
    assert tokenizer.calls <= 2 * len(set(tokens))
