"""Which responses go in which bin, and which bin to which rank. Lengths only: no tokens are needed."""

import dataclasses
import itertools
from dataclasses import dataclass
from typing import Literal

import numpy as np

from megatron_rl.packing.balancing import partition, rebalance
from megatron_rl.packing.filling import Capacity, Filling, fill_evenly, fill_tightly, spread
from megatron_rl.packing.shapes import SHAPE, Forest, Shape, Tree
from megatron_rl.packing.stems import prompt_names

type Distribution = Literal["balanced", "fifo", "round-robin"]

_MOST_REPEATED = 0.03  # of the tokens: what cutting trees may add, in return for fewer bins on every rank


@dataclass(frozen=True)
class Plan:
    forest: Forest
    replicas: np.ndarray  # [responses]: the data-parallel rank that computes each
    bins: np.ndarray  # [responses]: and in which of its bins
    bins_each: int

    def bins_of(self, replica: int) -> list[list[Tree]]:
        """Trees, and their responses, come longest first. A bin with none keeps its rank in step with the others."""
        forest, own = self.forest, (self.replicas == replica).nonzero()[0]
        trees = forest.tree_of[own]
        own = own[np.lexsort((-forest.branches[own], trees, -forest.lengths[trees]))]
        bins: list[list[Tree]] = [[] for _ in range(self.bins_each)]
        for (bin, _), members in itertools.groupby(own, lambda each: (self.bins[each], forest.tree_of[each])):
            bins[bin].append([Shape(*forest.shapes[each].item()) for each in members])
        return bins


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

    def place(self, shapes: np.ndarray) -> Plan:
        """From a table of `SHAPE`. Each data-parallel rank gets equally many bins, and at least one."""
        trees = Forest(shapes, self._trees(shapes) if self.share_prompts else np.arange(len(shapes)))
        filling = self._fill(trees)
        forest, each = filling.forest, filling.bins // self.ranks
        places = self._assign_to_ranks(filling).flatten().argsort()[filling.bin_of[forest.tree_of]]
        plan = Plan(forest, places // each, places % each, each)
        if self.share_prompts and shapes["stem_length"].any():
            return min(plan, self._place_on_stems(trees), key=lambda choice: choice.bins_each)
        return plan

    def _place_on_stems(self, trees: Forest) -> Plan:
        """The same problem one level up: a stem stands for a prompt, and the trees that begin with it for responses."""
        members = trees.shapes[np.unique(trees.tree_of, return_index=True)[1]]
        has_stem, upper = members["stem_length"] > 0, np.zeros(len(members), SHAPE)
        upper["group"] = np.where(has_stem, len(members) + members["stem"], np.arange(len(members)))
        upper["prompt_length"] = np.where(has_stem, members["stem_length"], trees.prompts)
        upper["response_length"] = trees.lengths - upper["prompt_length"] + 1
        plan = dataclasses.replace(self, max_sequences=self.max_sequences // int(trees.sizes.max())).place(upper)
        return Plan(trees, plan.replicas[trees.tree_of], plan.bins[trees.tree_of], plan.bins_each)

    def _trees(self, shapes: np.ndarray) -> np.ndarray:
        """Each response's tree. Longest first, it joins the first of its prompt's trees that has room."""
        order = np.lexsort((-shapes["response_length"], shapes["prompt"], shapes["group"]))
        shapes, lengths, sizes, chosen, first = shapes[order], list[int](), list[int](), [], 0
        is_new = np.diff(shapes["group"], prepend=-1) | np.diff(shapes["prompt"], prepend=-1)
        columns = is_new, shapes["prompt_length"], shapes["response_length"] - 1
        for has_new_prompt, prompt, branch in zip(*(column.tolist() for column in columns), strict=True):
            first, limit = len(lengths) if has_new_prompt else first, self.max_tokens - branch
            for tree in range(first, len(lengths)):
                if lengths[tree] <= limit and sizes[tree] < self.max_sequences:
                    lengths[tree] += branch
                    sizes[tree] += 1
                    break
            else:
                tree = len(lengths)
                lengths.append(prompt + branch)
                sizes.append(1)
            chosen.append(tree)
        tree_of = np.array(chosen, np.int64)
        for new in range(len(lengths), min(self.ranks, len(shapes))):  # a repeated prompt beats an idle rank
            forest = Forest(shapes, tree_of)
            largest = np.where(forest.sizes > 1, forest.lengths, 0).argmax()
            tree_of[(tree_of == largest).nonzero()[0][1::2]] = new
        return tree_of[order.argsort()]

    def _fill(self, forest: Forest) -> Filling:
        """The fewest bins a rank come first. Among equals, whole trees beat cut ones, and even bins beat full ones."""
        capacity, unit = Capacity(self.max_tokens, self.max_sequences), self.ranks * self.bins_multiple

        def rounded(count: int) -> int:
            return -(-count // unit) * unit

        tokens = int(forest.lengths.sum())
        fewest = rounded(max(1, -(-tokens // capacity.tokens), -(-len(forest.shapes) // capacity.sequences)))
        even = fill_evenly(forest, capacity, fewest, unit)
        if even.bins == fewest:
            return even
        choices = [even]
        if self.share_prompts:
            prompts = np.unique(prompt_names(forest.shapes), return_inverse=True)[1]
            cut = fill_tightly(Forest(forest.shapes, prompts), capacity, cuts=True)
            if int(cut.forest.lengths.sum()) - tokens <= _MOST_REPEATED * tokens:
                choices.append(cut)
        over_half = (2 * forest.lengths > capacity.tokens).sum()  # no two of these share a bin
        if over_half <= min(rounded(filling.bins) for filling in choices):
            choices.insert(1, fill_tightly(forest, capacity, cuts=False))
        best = min(choices, key=lambda filling: rounded(filling.bins))
        return spread(best, capacity, rounded(best.bins))

    def _assign_to_ranks(self, filling: Filling) -> np.ndarray:
        """[ranks, bins of each]"""
        if self.distribution == "round-robin":
            return np.arange(filling.bins).reshape(-1, self.ranks).T
        if self.distribution == "fifo":
            return np.arange(filling.bins).reshape(self.ranks, -1)
        work = filling.forest.lengths + self.pair_cost * filling.forest.attention_pairs
        costs = np.bincount(filling.bin_of, work, filling.bins).tolist()
        return np.array(rebalance(partition(costs, self.ranks), costs))
