"""Things of unequal cost into equally large hands: bins to ranks, and a bin's chunks to context-parallel shards."""

from collections.abc import Sequence

import numpy as np

_EVEN_ENOUGH = 1.01  # the dearest hand over the cheapest
_SWAPS_PER_HAND = 4
_PARTNERS = 16  # tried for the dearest hand, and for the cheapest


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


def level(hands: list[list[int]], costs: Sequence[float]) -> list[list[int]]:
    """Swap between dear hands and cheap ones, which makes up for a cost that one round of dealing cannot."""
    dealt, prices = np.array(hands), np.array(costs)
    loads = np.array([sum(costs[index] for index in hand) for hand in hands])

    def swap(dear: int, cheap: int) -> bool:
        gap, moved = loads[dear] - loads[cheap], prices[dealt[dear], None] - prices[dealt[cheap]]
        give, get = np.unravel_index(abs(gap - 2 * moved).argmin(), moved.shape)
        if not 1 <= moved[give, get] <= gap - 1:  # it would gain less than a token
            return False
        dealt[dear, give], dealt[cheap, get] = dealt[cheap, get], dealt[dear, give]
        loads[dear] -= moved[give, get]
        loads[cheap] += moved[give, get]
        return True

    for _ in range(_SWAPS_PER_HAND * len(hands)):
        order = loads.argsort(kind="stable").tolist()
        if loads[order[-1]] <= _EVEN_ENOUGH * loads[order[0]]:
            break
        partners = range(min(_PARTNERS, len(hands) - 1))
        if not any(swap(order[-1], order[n]) or swap(order[-1 - n], order[0]) for n in partners):
            break
    return dealt.tolist()
