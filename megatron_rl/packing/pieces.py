"""What a bin takes of a rollout: all of it, or some of its branches if together they exceed a bin."""

import functools
import hashlib
import itertools
from collections import Counter
from dataclasses import dataclass

import numpy as np

from megatron_rl.calls import Branch, branches_of
from megatron_rl.rollout import Rollout, image_places


@dataclass(frozen=True, eq=False)
class Piece:
    rollout: Rollout
    branches: list[Branch]
    number: int = 0
    count: int = 1
    """Of the rollout's pieces."""

    @classmethod
    def whole(cls, rollout: Rollout) -> "Piece":
        return cls(rollout, branches_of(rollout))

    @functools.cached_property
    def _reach(self) -> Counter[int]:
        return _read_by(self.branches)

    @property
    def rows(self) -> int:
        """The tokens that the model reads."""
        return self._reach.total()

    @property
    def prompt_length(self) -> int:
        """How much of the rollout's prompt is among them."""
        return min(self._reach[0], len(self.rollout.prompt_tokens))

    @property
    def loss_tokens(self) -> int:
        mask, prompt = self.rollout.loss_mask, len(self.rollout.prompt_tokens)
        owned = itertools.chain.from_iterable(branch.owned for branch in self.branches)
        return sum(sum(mask[each.start - prompt : each.stop - prompt]) if mask else len(each) for each in owned)


def pieces_of(rollout: Rollout, most_rows: int) -> list[Piece]:
    """Branches join the last piece while it has room. A piece has at least one, unless the rollout has none."""
    parts, reach = [list[Branch]()], Counter[int]()
    for branch in branches_of(rollout):
        own = _read_by([branch])
        reach |= own
        if parts[-1] and reach.total() > most_rows:
            parts.append([])
            reach = own
        parts[-1].append(branch)
    return [Piece(rollout, part, number, len(parts)) for number, part in enumerate(parts)]


def _read_by(branches: list[Branch]) -> Counter[int]:
    """How many tokens are read of each run, by its first place. A branch's last token is predicted, but not read."""
    reach = Counter[int]()
    for *earlier, last in (branch.path for branch in branches):
        for places in (*earlier, last[:-1]):
            reach[places.start] = max(reach[places.start], len(places))
    return reach


def work_keys(rollout: Rollout, tokens: np.ndarray) -> np.ndarray:
    """A number for each of the rollout's first `tokens`. After equal keys, equal keys are the same work for the model.

    That takes the same token, the same image behind a placeholder, and the same experts if those are replayed.
    """
    keys = tokens.astype(np.uint64)
    if rollout.images:
        of_images = [int(image.digest[:16], 16) for image in rollout.images for _ in range(len(image.features))]
        places = np.array(image_places(rollout.prompt_tokens, rollout.images))
        inside = places < len(keys)
        keys[places[inside]] ^= np.array(of_images, np.uint64)[inside]
    if rollout.routes is not None:
        routes = rollout.routes[: len(keys)]
        # A sum over a layer's experts, so that their order does not matter.
        codes = _expert_codes(routes.shape[1], 1 << int(routes.max(initial=0)).bit_length())
        for layer, own in enumerate(codes):
            keys[: len(routes)] += own[routes[:, layer]].sum(axis=1)
    return keys


@functools.cache
def _expert_codes(layers: int, experts: int) -> np.ndarray:
    """[layers, experts] of random bits. An expert's do not depend on how many experts there are."""
    bits = b"".join(hashlib.shake_128(str(layer).encode()).digest(8 * experts) for layer in range(layers))
    return np.frombuffer(bits, np.uint64).reshape(layers, experts)
