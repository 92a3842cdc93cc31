"""Trees into bins. Every choice follows from lengths and from the order given, so all ranks make the same."""

import heapq
import itertools
from typing import NamedTuple

import numpy as np

from megatron_rl.packing.shapes import Forest

_SMALL_GAP = 0.002  # of a bin: worth neither a repeated prompt nor a longer search


class Capacity(NamedTuple):
    tokens: int
    sequences: int


class Filling(NamedTuple):
    forest: Forest
    bin_of: np.ndarray  # [trees]
    bins: int


def fill_evenly(forest: Forest, capacity: Capacity, count: int, more: int) -> Filling:
    """Each tree, longest first, goes in the emptiest of `count` bins. If it does not fit, `more` are added."""
    order, chosen = np.argsort(-forest.lengths, kind="stable"), []
    emptiest = [(0, bin, 0) for bin in range(count)]  # (tokens, number, sequences)
    for length, size in zip(forest.lengths[order].tolist(), forest.sizes[order].tolist(), strict=True):
        while emptiest and emptiest[0][2] + size > capacity.sequences:
            heapq.heappop(emptiest)
        if not emptiest or emptiest[0][0] + length > capacity.tokens:
            for bin in range(count, count := count + more):
                heapq.heappush(emptiest, (0, bin, 0))
        tokens, bin, sequences = emptiest[0]
        heapq.heapreplace(emptiest, (tokens + length, bin, sequences + size))
        chosen.append(bin)
    return Filling(forest, np.array(chosen, np.int64)[order.argsort()], count)


def fill_tightly(forest: Forest, capacity: Capacity, cuts: bool) -> Filling:
    """A bin starts with the longest response left, which is the hardest to place, and then takes the longest trees
    that fit. With `cuts`, a tree may be of any size: a bin takes a part of it, and each part repeats the prompt."""
    unplaced, bin_of, count = _Unplaced(forest, capacity.tokens, cuts), list[int](), 0
    for response in unplaced.hardest_first:
        if unplaced.part_of[response] >= 0:
            continue
        tokens, sequences = capacity
        while response >= 0:
            tokens, sequences = unplaced.take(response, len(bin_of), tokens, sequences)
            bin_of.append(count)
            response = unplaced.longest_within(tokens, sequences) if sequences else -1
        count += 1
    return Filling(Forest(forest.shapes, np.array(unplaced.part_of)), np.array(bin_of), count)


def spread(filling: Filling, capacity: Capacity, count: int) -> Filling:
    """Add bins up to `count`, and give them the others' shortest trees, so that no rank is a bin short of work."""
    forest, bin_of = filling.forest, filling.bin_of.copy()
    emptiest, filled = [(0, bin, 0) for bin in range(filling.bins, count)], np.bincount(bin_of, forest.lengths)
    by_length = forest.lengths.argsort(kind="stable")
    trees = by_length[np.sort(np.unique(bin_of[by_length], return_index=True)[1])] if emptiest else by_length[:0]
    columns = trees, forest.lengths[trees], forest.sizes[trees], filled[bin_of[trees]]
    for tree, length, size, donor in zip(*(column.tolist() for column in columns), strict=True):
        tokens, bin, sequences = emptiest[0]
        if tokens + length < donor and sequences + size <= capacity.sequences:
            bin_of[tree] = bin
            heapq.heapreplace(emptiest, (tokens + length, bin, sequences + size))
    return Filling(forest, bin_of, count)


class _Unplaced:
    """What is left of each tree while `fill_tightly` takes parts. -1 stands for no response, and for no part.

    An index keeps entries that are out of date until it meets them.
    """

    def __init__(self, forest: Forest, bin_tokens: int, cuts: bool) -> None:
        prompts, ends = forest.prompts[forest.tree_of], forest.sizes.cumsum().tolist()
        alone = prompts + forest.branches
        self.hardest_first: list[int] = np.argsort(-alone, kind="stable").tolist()
        self.part_of = [-1] * len(alone)
        order = np.lexsort((-alone, forest.tree_of)).tolist()
        self._left = [order[start:end] for start, end in itertools.pairwise([0, *ends])]  # longest first
        self._tree_of, self._branches = forest.tree_of.tolist(), forest.branches.tolist()
        self._prompts, self._lengths = forest.prompts.tolist(), forest.lengths.tolist()
        self._bin_tokens, self._small_gap = bin_tokens, int(_SMALL_GAP * bin_tokens)
        self._usual_prompt = int(prompts.mean())

        may_leave = (forest.branches >= prompts) & cuts  # or a gap would hold mostly a repeated prompt
        self._wholes = _ByLength(np.arange(len(ends)), forest.lengths.clip(max=bin_tokens + 1))
        self._responses = _ByLength(may_leave.nonzero()[0], alone[may_leave])

    def longest_within(self, tokens: int, sequences: int) -> int:
        """The first response of the longest tree that fits, or else the longest response that does."""
        while found := self._wholes.pop(tokens):
            tree, length = found
            if self._left[tree] and self._lengths[tree] == length:
                if len(self._left[tree]) <= sequences:
                    return self._left[tree][0]
                self._wholes.add(tree, length)
                break
        while tokens > self._small_gap and (found := self._responses.pop(tokens)):
            if self.part_of[found[0]] < 0:
                return found[0]
        return -1

    def take(self, first: int, part: int, tokens: int, sequences: int) -> tuple[int, int]:
        """Make a part of this response and the siblings that best fill the room. Returns the room that is left."""
        tree, branches = self._tree_of[first], self._branches
        left, room = self._left[tree], tokens - self._prompts[tree]
        left.remove(first)
        self.part_of[first], length = part, branches[first]
        siblings = (left if self._lengths[tree] <= tokens else self._best_fit(left, room - length))[: sequences - 1]
        for response in siblings:
            left.remove(response)
            self.part_of[response], length = part, length + branches[response]
        self._lengths[tree] -= length
        if left and self._lengths[tree] <= self._bin_tokens:
            self._wholes.add(tree, self._lengths[tree])
        return room - length, sequences - 1 - len(siblings)

    def _best_fit(self, responses: list[int], tokens: int) -> list[int]:
        """Subset sum, which stops at a small gap so that the short responses remain for later bins."""
        branches = self._branches
        responses = [response for response in responses if branches[response] <= tokens]
        if len(responses) < 2:
            return responses
        gaps, small = [1 << tokens], (2 << self._small_gap) - 1  # bit g of gaps[n]: some of the first n leave g tokens
        for response in responses:
            gaps.append(gaps[-1] | gaps[-1] >> branches[response])
            if gaps[-1] & small:
                break
        best = gaps[-1] & small or gaps[-1]
        gap = least = (best & -best).bit_length() - 1
        chosen = list[int]()
        for n in reversed(range(len(gaps) - 1)):
            if not gaps[n] >> gap & 1:
                chosen.insert(0, responses[n])
                gap += branches[responses[n]]
        # Few responses are short enough for a narrow gap. A wider one is filled exactly, at the price of a prompt.
        return chosen[:-1] if least > max(self._small_gap, self._usual_prompt) else chosen


class _ByLength:
    """A linked list of items for each length. Searching a byte for each is far quicker than keeping a list sorted."""

    def __init__(self, items: np.ndarray, lengths: np.ndarray) -> None:
        order, counts = lengths.argsort(kind="stable"), np.bincount(lengths)
        self._items = items[order].tolist()
        self._next = np.where(np.diff(lengths[order], prepend=-1), -1, np.arange(len(order)) - 1).tolist()
        self._first = np.where(counts, counts.cumsum() - 1, -1).tolist()
        self._has_any = bytearray((counts > 0).tobytes())

    def add(self, item: int, length: int) -> None:
        """No longer than the longest so far."""
        self._next.append(self._first[length])
        self._first[length], self._has_any[length] = len(self._items), True
        self._items.append(item)

    def pop(self, limit: int) -> tuple[int, int] | None:
        """The longest item within the limit, and its length."""
        if (length := self._has_any.rfind(1, 0, limit + 1)) < 0:
            return None
        entry = self._first[length]
        self._first[length] = following = self._next[entry]
        self._has_any[length] = following >= 0
        return self._items[entry], length
