"""An episode as messages and text, for people and for rewards. Nothing here is trained on."""

import re

from megatron_rl.calls import RolloutBuilder
from megatron_rl.envs.conversation import Message
from megatron_rl.rollout import Messages

_CLOSER = re.compile(r"\s*(</|[})\]$`])")


def without_stop_word(text: str, word: str | None) -> str:
    """A word that closes something, as "</answer>" does, is part of the answer. "\\nQuestion:" is not."""
    return text if word is None or _CLOSER.match(word) else text.removesuffix(word)


class Transcript:
    def __init__(self, builder: RolloutBuilder) -> None:
        self._builder = builder
        self._turns: dict[int, Messages] = {}  # what each call read that was new, and then what it said
        self._branches: dict[int, int] = {}  # the place of each branch's last token → its number
        self._stop_words: dict[int, str | None] = {}

    def add(self, read: Messages, said: Message, stop_word: str | None = None) -> None:
        """The builder's latest call. `stop_word` ends the text, and stays there if the model goes on from it."""
        builder = self._builder
        branch = self._branches.pop(builder.last_parent, len(self._branches))
        self._branches[len(builder.rollout.prompt_tokens) + builder.spans[-1][1] - 1] = branch
        call = len(builder.spans) - 1
        self._turns[call] = [turn | {"branch": branch} if branch else turn for turn in (*read, said)]
        self._stop_words[call] = stop_word

    def discard(self, call: int) -> None:
        self._turns.pop(call, None)

    def finish(self) -> None:
        rollout, turns = self._builder.rollout, [turn for own in self._turns.values() for turn in own]
        if turns:
            turns[-1]["content"] = without_stop_word(turns[-1]["content"], self._stop_words[max(self._turns)])
        rollout.turns = turns if len(turns) > 1 or any(turn.keys() - {"role", "content"} for turn in turns) else None
        is_chat = bool(rollout.forks) or any(turn["role"] != "assistant" and "inline" not in turn for turn in turns)
        rollout.response = ("\n" if is_chat else "").join(turn["content"] for turn in turns)
