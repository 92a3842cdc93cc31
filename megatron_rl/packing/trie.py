"""Sequences merged into a tree, so that what they begin with in common takes its rows of a bin once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np


@dataclass(eq=False)
class Node:
    """Tokens with no fork between them."""

    keys: np.ndarray
    parent: "Node | None" = None
    children: dict[int, "Node"] = field(default_factory=dict)
    """By their first key."""
    rows: range = range(0)
    end: int = 0
    """The row after its last descendant's."""


class Trie:
    """Rows are numbered depth first, so a node's descendants directly follow it."""

    def __init__(self, sequences: Sequence[np.ndarray], first_row: int = 0) -> None:
        self._root = Node(np.empty(0))
        self._lasts = [self._insert(keys) for keys in sequences]
        self.nodes: list[Node] = []
        waiting = [*reversed(self._root.children.values())]
        while waiting:
            self.nodes.append(node := waiting.pop())
            node.rows = range(first_row, first_row := first_row + len(node.keys))
            waiting += reversed(node.children.values())
        for node in reversed(self.nodes):
            node.end = max((child.end for child in node.children.values()), default=node.rows.stop)

    def rows_by_sequence(self) -> Iterator[np.ndarray]:
        for node in self._lasts:
            parts = []
            while node.parent is not None:
                parts.append(np.arange(node.rows.start, node.rows.stop))
                node = node.parent
            yield np.concatenate(parts[::-1])

    def _insert(self, keys: np.ndarray) -> Node:
        """Returns the node with which the sequence ends."""
        node = self._root
        while len(keys):
            if (child := node.children.get(first := int(keys[0]))) is None:
                child = node.children[first] = Node(keys, node)
            length = min(len(keys), len(child.keys))
            differences = np.flatnonzero(keys[:length] != child.keys[:length])
            common = int(differences[0]) if len(differences) else length
            if common < len(child.keys):  # the child keeps its end, at which earlier sequences may stop
                upper = node.children[first] = Node(child.keys[:common], node, {int(child.keys[common]): child})
                child.keys, child.parent = child.keys[common:], upper
                child = upper
            node, keys = child, keys[common:]
        return node
