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
        self._turns: Messages = []
        self._branches: dict[int, int] = {}  # the place of each branch's last token → its number
        self._last_stop_word: str | None = None

    def add(self, read: Messages, said: Message, stop_word: str | None = None) -> None:
        """The builder's latest call. `stop_word` ends the text, and stays there if the model goes on from it."""
        builder = self._builder
        branch = self._branches.pop(builder.last_parent, len(self._branches))
        self._branches[len(builder.rollout.prompt_tokens) + builder.spans[-1][1] - 1] = branch
        self._turns += [turn | {"branch": branch} if branch else turn for turn in (*read, said)]
        self._last_stop_word = stop_word

    def finish(self) -> None:
        rollout, turns = self._builder.rollout, self._turns
        if turns:
            turns[-1]["content"] = without_stop_word(turns[-1]["content"], self._last_stop_word)
        rollout.turns = turns if len(turns) > 1 or any(turn.keys() - {"role", "content"} for turn in turns) else None
        is_chat = bool(rollout.forks) or any(turn["role"] != "assistant" and "inline" not in turn for turn in turns)
        rollout.response = ("\n" if is_chat else "").join(turn["content"] for turn in turns)
