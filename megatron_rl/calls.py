"""A rollout as a list of model calls, and as the tree of tokens that stores them.

A call whose prompt goes on from an earlier call adds only its new tokens. One that changes the history, as compaction,
dropped reasoning and sub-agents do, forks at the last token that it has in common with any earlier call.
"""

import bisect
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from megatron_rl.rollout import Rollout, SamplingMask


@dataclass(frozen=True)
class Call:
    """What the model read, and what it then sampled."""

    prompt_tokens: list[int]
    response_tokens: list[int]
    logprobs: list[float] | None = None
    loss_mask: list[int] | None = None
    sampling_mask: SamplingMask | None = None


class Run(NamedTuple):
    """Places from `start` to `stop`, each of which follows the one before."""

    start: int
    stop: int
    parent: int
    """The place that `start` follows, or -1."""
    depth: int
    """The position of `start` in its sequence."""


class TokenTree:
    """A view of a rollout's tokens. Only the last run can grow."""

    def __init__(self, rollout: Rollout) -> None:
        self._rollout, prompt = rollout, len(rollout.prompt_tokens)
        self._starts = [0, *(prompt + index for index, _ in rollout.forks)]
        stops = [*self._starts[1:], prompt + len(rollout.response_tokens)]
        self.runs = [Run(0, stops[0], -1, 0)]
        for start, stop, (_, parent) in zip(self._starts[1:], stops[1:], rollout.forks, strict=True):
            self.runs.append(Run(start, stop, parent, self.position(parent) + 1))

    def run_at(self, place: int) -> int:
        return bisect.bisect_right(self._starts, place) - 1

    def position(self, place: int) -> int:
        if place < 0:
            return -1
        run = self.runs[self.run_at(place)]
        return run.depth + place - run.start

    @property
    def longest(self) -> int:
        """The tokens in its longest sequence."""
        return max(run.depth + run.stop - run.start for run in self.runs)

    def path(self, place: int) -> list[range]:
        """The places of the sequence that ends at `place`, run by run."""
        ranges = []
        while place >= 0:
            run = self.runs[self.run_at(place)]
            ranges.append(range(run.start, place + 1))
            place = run.parent
        return ranges[::-1]

    def sequence(self, place: int) -> list[int]:
        """The tokens of the sequence that ends at `place`."""
        return list(itertools.chain.from_iterable(self._tokens(each.start, each.stop) for each in self.path(place)))

    def longest_match(self, tokens: Sequence[int]) -> int:
        """The place at which the longest stored beginning of `tokens` ends, or -1. Among equals, the latest."""
        best, best_length, reached = -1, 0, list[int]()
        for run in self.runs:
            count = 0
            if run.parent < 0 or run.parent < reached[self.run_at(run.parent)]:
                count = common_length(self._tokens(run.start, run.stop), tokens[run.depth :])
            reached.append(run.start + count)
            if count and run.depth + count >= best_length:
                best, best_length = run.start + count - 1, run.depth + count
        return best

    def _tokens(self, start: int, stop: int) -> list[int]:
        prompt, response = self._rollout.prompt_tokens, self._rollout.response_tokens
        return prompt[start:stop] + response[max(0, start - len(prompt)) : max(0, stop - len(prompt))]


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    length = min(len(first), len(second))
    if first[:length] == second[:length]:
        return length
    return next(place for place in range(length) if first[place] != second[place])


class RolloutBuilder:
    """Adds calls to a rollout that has none yet. The first call's prompt becomes the rollout's."""

    def __init__(self, rollout: Rollout) -> None:
        self.rollout = rollout
        self.spans: list[tuple[int, int]] = []
        self.loss_mask: list[int] = []
        self.last_parent = -1
        """The place of the last stored token that the latest call read."""
        self._logprobs: list[float] = []
        self._sampling_masks: list[SamplingMask] = []
        self._unread: set[int] = set()
        """Places that end a sequence. The model has chosen no experts for those."""

    def add(self, call: Call, routes: np.ndarray | None = None) -> None:
        """`routes` are those of the call's own sequence."""
        rollout, sampled = self.rollout, len(call.response_tokens)
        if not self.spans:
            rollout.prompt_tokens = call.prompt_tokens
        last, tree = len(rollout.prompt_tokens) + len(rollout.response_tokens) - 1, TokenTree(rollout)
        parent = self.last_parent = tree.longest_match(call.prompt_tokens) if self.spans else last
        known = tree.position(parent) + 1
        given = call.prompt_tokens[known:]
        if routes is not None:
            self._add_routes(routes, tree, parent, known)
        if parent != last and (given or sampled):
            rollout.forks.append((len(rollout.response_tokens), parent))
        rollout.response_tokens += given + call.response_tokens
        self.spans.append((len(rollout.response_tokens) - sampled, len(rollout.response_tokens)))
        self.loss_mask += [0] * len(given) + (call.loss_mask or [1] * sampled)
        self._logprobs += [0.0] * len(given) + (call.logprobs or [math.nan] * sampled)
        self._sampling_masks += [SamplingMask.absent(len(given)), call.sampling_mask or SamplingMask.absent(sampled)]
        self._unread.add(len(rollout.prompt_tokens) + len(rollout.response_tokens) - 1)

    def sequence(self, call: int) -> list[int]:
        """A call's prompt and response."""
        return TokenTree(self.rollout).sequence(len(self.rollout.prompt_tokens) + self.spans[call][1] - 1)

    def finish(self) -> Rollout:
        rollout = self.rollout
        rollout.loss_mask = self.loss_mask
        rollout.logprobs = None if np.isnan(self._logprobs).any() else self._logprobs
        if any(len(part.ids) for part in self._sampling_masks):
            rollout.sampling_mask = SamplingMask.joined(self._sampling_masks)
            self._sampling_masks = [rollout.sampling_mask]
        rollout.call_spans = self.spans if len(self.spans) > 1 else []
        return rollout

    def _add_routes(self, routes: np.ndarray, tree: TokenTree, parent: int, known: int) -> None:
        """Earlier tokens keep the experts that they were first read with."""
        if self.rollout.routes is None:
            self.rollout.routes = routes
            return
        # The row between stands for the last token so far, until a call reads it.
        joined = np.concatenate([self.rollout.routes, np.zeros_like(routes[:1]), routes[known:]])
        path = tree.path(parent)
        for place in [place for place in self._unread if any(place in each for each in path)]:
            joined[place] = routes[tree.position(place)]
            self._unread.remove(place)
        self.rollout.routes = joined


def rollout_of(calls: Iterable[Call]) -> Rollout:
    builder = RolloutBuilder(Rollout([], []))
    for call in calls:
        builder.add(call)
    return builder.finish()


def spans_of(rollout: Rollout) -> list[tuple[int, int]]:
    """`call_spans`, also for a rollout of one call."""
    return rollout.call_spans or [(0, len(rollout.response_tokens))]


def calls_of(rollout: Rollout) -> list[Call]:
    """Each call with its whole prompt, in the order in which they ended."""
    tree, calls = TokenTree(rollout), []
    for start, stop in spans_of(rollout):
        tokens = tree.sequence(len(rollout.prompt_tokens) + stop - 1)
        cut = len(tokens) - (stop - start)
        logprobs = rollout.logprobs[start:stop] if rollout.logprobs else None
        mask = rollout.loss_mask[start:stop] if rollout.loss_mask else None
        sets = rollout.sampling_mask.between(start, stop) if rollout.sampling_mask else None
        calls.append(Call(tokens[:cut], tokens[cut:], logprobs, mask, sets))
    return calls


def raw_tokens(rollout: Rollout) -> int:
    """The tokens of all calls, each counted with its whole prompt."""
    tree = TokenTree(rollout)
    return sum(tree.position(len(rollout.prompt_tokens) + stop - 1) + 1 for _, stop in spans_of(rollout))


def leaves(rollout: Rollout) -> int:
    """The sequences that no call goes on from. Calls of several agents may take turns without adding to them."""
    return len(leaf_places(rollout))


def leaf_places(rollout: Rollout) -> set[int]:
    """The places that no token follows, and that the model therefore never read."""
    ends = {run.stop - 1 for run in TokenTree(rollout).runs}
    return ends - {parent for _, parent in rollout.forks}


class Branch(NamedTuple):
    """A sequence that ends with a loss token. Each loss token of the rollout belongs to exactly one."""

    path: list[range]
    owned: list[range]
    """The places on the path whose loss tokens are this branch's."""

    def places(self) -> np.ndarray:
        return np.concatenate([np.arange(run.start, run.stop) for run in self.path])


def branches_of(rollout: Rollout) -> list[Branch]:
    """The fewest sequences that reach all loss tokens, in the order of their ends."""
    tree, prompt, mask = TokenTree(rollout), len(rollout.prompt_tokens), rollout.loss_mask
    free = [max(run.start, prompt) for run in tree.runs]  # the first place in each run that no branch owns
    branches = []
    for number, run in reversed(list(enumerate(tree.runs))):
        backwards = range(run.stop - 1, free[number] - 1, -1)
        if (last := next((place for place in backwards if mask is None or mask[place - prompt]), None)) is None:
            continue
        branches.append(Branch(tree.path(last), []))
        for places in branches[-1].path:
            crossed = tree.run_at(places.start)
            if places.stop > free[crossed]:
                branches[-1].owned.append(range(free[crossed], places.stop))
                free[crossed] = places.stop
    return branches[::-1]
