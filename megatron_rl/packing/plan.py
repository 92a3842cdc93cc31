"""Which responses go in which bin, and which bin to which rank. Lengths only: no tokens are needed."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

type Distribution = Literal["balanced", "fifo", "round-robin"]


@dataclass(frozen=True, slots=True)
class Shape:
    """All that every rank learns about one rollout."""

    group: int
    member: int
    prompt: int
    """Equal for the members of a group that have the same prompt tokens and images."""
    prompt_length: int
    response_length: int
    loss_tokens: int
    has_gradient: bool
    correct: bool = False
    holder: int = 0
    """The rank that has its group."""

    @property
    def branch_length(self) -> int:
        """The last response token is predicted but never read, so it takes no place."""
        return self.response_length - 1


@dataclass(slots=True)
class Tree:
    """A prompt, computed once, and the responses that continue it."""

    shapes: list[Shape]
    length: int

    @classmethod
    def of(cls, shapes: list[Shape]) -> "Tree":
        return cls(shapes, shapes[0].prompt_length + sum(shape.branch_length for shape in shapes))

    @property
    def attention_pairs(self) -> int:
        prompt = self.shapes[0].prompt_length
        branches = [shape.branch_length for shape in self.shapes]
        return prompt * prompt // 2 + sum(prompt * length + length * length // 2 for length in branches)


@dataclass(slots=True)
class PlannedBin:
    """A bin with no trees is a filler, which keeps its rank in step with the others."""

    trees: list[Tree] = field(default_factory=list)
    length: int = 0
    sequences: int = 0

    def add(self, tree: Tree) -> None:
        self.trees.append(tree)
        self.length += tree.length
        self.sequences += len(tree.shapes)


@dataclass(frozen=True)
class Packer:
    max_tokens: int
    max_sequences: int
    share_prompts: bool = True
    distribution: Distribution = "balanced"
    ranks: int = 1
    bins_multiple: int = 1
    """Each rank's number of bins is a multiple of this."""
    pair_cost: float = 0.0
    """What one query-key pair costs, as a share of all the other work on one token."""

    def plan(self, shapes: Sequence[Shape]) -> list[list[PlannedBin]]:
        """Each data-parallel rank's bins: equally many, and at least one."""
        bins = self._fill(self._trees(shapes))
        if self.distribution == "round-robin":
            return [bins[rank :: self.ranks] for rank in range(self.ranks)]
        if self.distribution == "fifo":
            each = len(bins) // self.ranks
            return [bins[rank * each : (rank + 1) * each] for rank in range(self.ranks)]
        costs = [b.length + self.pair_cost * sum(tree.attention_pairs for tree in b.trees) for b in bins]
        return [[bins[index] for index in hand] for hand in deal_evenly(costs, self.ranks)]

    def _trees(self, shapes: Sequence[Shape]) -> list[Tree]:
        if not self.share_prompts:
            return [Tree.of([shape]) for shape in shapes]
        by_prompt: dict[tuple[int, int], list[Tree]] = {}
        for shape in sorted(shapes, key=lambda shape: -shape.response_length):
            siblings = by_prompt.setdefault((shape.group, shape.prompt), [])
            for tree in siblings:
                if tree.length + shape.branch_length <= self.max_tokens and len(tree.shapes) < self.max_sequences:
                    tree.shapes.append(shape)
                    tree.length += shape.branch_length
                    break
            else:
                siblings.append(Tree.of([shape]))
        trees = [tree for siblings in by_prompt.values() for tree in siblings]
        # Repeating a prompt is cheaper than leaving a rank idle.
        while len(trees) < min(self.ranks, len(shapes)):
            largest = max((tree for tree in trees if len(tree.shapes) > 1), key=lambda tree: tree.length)
            trees.remove(largest)
            trees += [Tree.of(largest.shapes[::2]), Tree.of(largest.shapes[1::2])]
        return trees

    def _fill(self, trees: list[Tree]) -> list[PlannedBin]:
        """Put each tree, longest first, in the emptiest bin. Nothing is padded, so even bins beat full ones."""
        batch = self.ranks * self.bins_multiple
        fewest = max(
            1,
            -(-sum(tree.length for tree in trees) // self.max_tokens),
            -(-sum(len(tree.shapes) for tree in trees) // self.max_sequences),
        )
        bins = [PlannedBin() for _ in range(-(-fewest // batch) * batch)]
        emptiest = [(0, index) for index in range(len(bins))]
        for tree in sorted(trees, key=lambda tree: -tree.length):
            passed_over = []
            while emptiest and bins[emptiest[0][1]].sequences + len(tree.shapes) > self.max_sequences:
                passed_over.append(heapq.heappop(emptiest))
            if not emptiest or emptiest[0][0] + tree.length > self.max_tokens:
                for _ in range(batch):
                    heapq.heappush(emptiest, (0, len(bins)))
                    bins.append(PlannedBin())
            _, index = heapq.heappop(emptiest)
            bins[index].add(tree)
            for entry in (*passed_over, (bins[index].length, index)):
                if bins[entry[1]].sequences < self.max_sequences:
                    heapq.heappush(emptiest, entry)
        return bins


def deal_evenly(costs: Sequence[float], hands: int) -> list[list[int]]:
    """Deal indices into equally large hands of similar cost: each round's dearest to the lightest hand."""
    dearest_first = sorted(range(len(costs)), key=lambda index: -costs[index])
    dealt: list[list[int]] = [[] for _ in range(hands)]
    loads = [0.0] * hands
    for start in range(0, len(costs), hands):
        lightest_first = sorted(range(hands), key=loads.__getitem__)
        for hand, index in zip(lightest_first, dearest_first[start : start + hands], strict=True):
            dealt[hand].append(index)
            loads[hand] += costs[index]
    return dealt
