"""Trees into bins. Every choice follows from lengths and from the order given, so all ranks make the same."""

import heapq
from typing import NamedTuple

import numpy as np

from megatron_rl.packing.shapes import Forest

_SMALL_GAP = 0.01  # of a bin: not worth a repeated prompt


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
    """A bin starts with the tree of the longest response left, which is the hardest to place, and then takes the
    longest trees that fit. With `cuts`, a gap that no tree fits takes part of one, and so repeats its prompt."""
    trees, count, small_gap = _Unplaced(forest, cuts), 0, _SMALL_GAP * capacity.tokens
    bin_of, lengths, sizes = trees.bin_of, trees.lengths, trees.sizes
    for tree in trees.hardest_first:
        if bin_of[tree] >= 0:
            continue
        tokens, sequences = capacity
        while tree >= 0:
            bin_of[tree] = count
            tokens, sequences = tokens - lengths[tree], sequences - sizes[tree]
            tree = trees.longest_within(tokens, sequences)
            if tree < 0 and sequences and tokens > small_gap:
                tree = trees.cut_off(tokens, sequences)
        count += 1
    return Filling(Forest(forest.shapes, trees.tree_of()), np.array(bin_of), count)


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
    """The trees while `fill_tightly` places and cuts them. -1 stands for no tree, and for no bin.

    Responses are numbered tree by tree, longest first. An index keeps entries that are out of date until it meets them.
    """

    def __init__(self, forest: Forest, cuts: bool) -> None:
        self._order = np.lexsort((-forest.branches, forest.tree_of))
        tree_of, branches = forest.tree_of[self._order], forest.branches[self._order]
        starts, prompts = np.append(0, forest.sizes.cumsum()), forest.prompts[tree_of]
        self.hardest_first: list[int] = np.argsort(-(prompts + branches)[starts[:-1]], kind="stable").tolist()
        self.lengths, self.sizes, self.bin_of = forest.lengths.tolist(), forest.sizes.tolist(), [-1] * len(forest.sizes)
        self._tree_of, self._branches, self._starts = tree_of.tolist(), branches.tolist(), starts.tolist()

        may_leave = (branches >= prompts) & cuts  # or a gap would hold mostly a repeated prompt
        may_leave[starts[:-1]] = False
        self._wholes = _ByLength(np.arange(len(forest.sizes)), forest.lengths)
        self._responses = _ByLength(may_leave.nonzero()[0], (prompts + branches)[may_leave])

    def longest_within(self, tokens: int, sequences: int) -> int:
        while found := self._wholes.pop(tokens):
            tree, length = found
            if self.bin_of[tree] < 0 and self.lengths[tree] == length:
                if self.sizes[tree] <= sequences:
                    return tree
                self._wholes.add(tree, length)
                break
        return -1

    def cut_off(self, tokens: int, sequences: int) -> int:
        """A new tree: the longest response that fits, and those of its shorter siblings that do too."""
        tree_of, branches, part = self._tree_of, self._branches, len(self.bin_of)
        while found := self._responses.pop(tokens):
            first, length = found
            if self.bin_of[tree := tree_of[first]] >= 0:
                continue
            prompt = length = length - branches[first]
            size = 0
            for response in range(first, self._starts[tree + 1]):
                if tree_of[response] == tree and length + branches[response] <= tokens and size < sequences:
                    tree_of[response], length, size = part, length + branches[response], size + 1
            self.lengths[tree] -= length - prompt
            self.sizes[tree] -= size
            self._wholes.add(tree, self.lengths[tree])
            self.lengths.append(length)
            self.sizes.append(size)
            self.bin_of.append(-1)
            return part
        return -1

    def tree_of(self) -> np.ndarray:
        return np.array(self._tree_of)[self._order.argsort()]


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
