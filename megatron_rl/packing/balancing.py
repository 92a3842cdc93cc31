"""Load balancing into parts of equally many items: bins to ranks, and a bin's chunks to context-parallel shards."""

from collections.abc import Sequence

import numpy as np

_EVEN_ENOUGH = 1.01  # the heaviest part over the lightest
_SWAPS_PER_PART = 4
_PARTNERS = 16  # tried for the heaviest part, and for the lightest


def partition(costs: Sequence[float], count: int) -> list[list[int]]:
    """Indices in `count` equally large parts of similar cost: each round's heaviest goes to the lightest part."""
    heaviest_first = sorted(range(len(costs)), key=lambda index: -costs[index])
    assigned: list[list[int]] = [[] for _ in range(count)]
    loads = [0.0] * count
    for start in range(0, len(costs), count):
        lightest_first = sorted(range(count), key=loads.__getitem__)
        for part, index in zip(lightest_first, heaviest_first[start : start + count], strict=True):
            assigned[part].append(index)
            loads[part] += costs[index]
    return assigned


def rebalance(parts: list[list[int]], costs: Sequence[float]) -> list[list[int]]:
    """Swap between heavy parts and light ones, which makes up for a cost that one round of `partition` cannot."""
    assigned, item_costs = np.array(parts), np.array(costs)
    loads = np.array([sum(costs[index] for index in part) for part in parts])

    def swap(heavy: int, light: int) -> bool:
        gap, moved = loads[heavy] - loads[light], item_costs[assigned[heavy], None] - item_costs[assigned[light]]
        give, get = np.unravel_index(abs(gap - 2 * moved).argmin(), moved.shape)
        if not 1 <= moved[give, get] <= gap - 1:  # it would gain less than a token
            return False
        assigned[heavy, give], assigned[light, get] = assigned[light, get], assigned[heavy, give]
        loads[heavy] -= moved[give, get]
        loads[light] += moved[give, get]
        return True

    for _ in range(_SWAPS_PER_PART * len(parts)):
        order = loads.argsort(kind="stable").tolist()
        if loads[order[-1]] <= _EVEN_ENOUGH * loads[order[0]]:
            break
        partners = range(min(_PARTNERS, len(parts) - 1))
        if not any(swap(order[-1], order[n]) or swap(order[-1 - n], order[0]) for n in partners):
            break
    return assigned.tolist()
