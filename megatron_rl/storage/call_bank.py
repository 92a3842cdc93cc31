"""The bank's record of model calls. After a restart, an episode that asks the same again gets the recorded answer."""

import dataclasses
import json
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from megatron_rl.digests import digest
from megatron_rl.rollout import Completion
from megatron_rl.rollout_json import decode_completion, encode_completion
from megatron_rl.storage.journal import GroupKey, Journal, Place

type CallContents = dict[GroupKey, list[Place]]


@dataclass(frozen=True)
class _Record:
    """One line."""

    group: int
    episode: int
    question: str
    """A digest of the dataset's row, the prompt's tokens and the stop words."""
    seed: int
    completion: Completion
    name: str
    routes_from: tuple[str, int] | None = None
    """The name of an earlier record, and how many of its routes come before those here. Each call has its whole
    prompt's routes, so a long episode would otherwise store the first ones at every turn."""

    def encode(self) -> str:
        return json.dumps(vars(self) | {"completion": encode_completion(self.completion)}) + "\n"

    @classmethod
    def decode(cls, line: bytes) -> "_Record":
        fields = dict(json.loads(line))
        record = cls(completion=decode_completion(fields.pop("completion")), **fields)
        base, rows = record.routes_from or ("", 0)
        numbers, texts = (record.group, record.episode, record.seed, rows), (record.question, record.name, base)
        if not (all(type(each) is int for each in numbers) and all(type(each) is str for each in texts)):
            raise TypeError(line)
        return record


class CallBank:
    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self.contents: CallContents = {}
        """What earlier attempts left. One rank scans for it, and tells the others."""

    def scan(self, start: int) -> CallContents:
        contents: CallContents = defaultdict(list)
        for key, place in self.journal.scan(start, _describe):
            contents[key].append(place)
        return dict(contents)

    def open(self, key: GroupKey, row: tuple[str, int], fits: Callable[[list[int]], bool]) -> "GroupCalls":
        """`fits` says whether this run could have sampled the group's tokens with these versions of the policy."""
        records: dict[str, _Record] = {}
        for record in (_Record.decode(self.journal.read(place)) for place in self.contents.pop(key, ())):
            if (whole := _with_all_routes(record, records)) is not None:
                records[record.name] = whole
        return GroupCalls(self.journal, key, row, [each for each in records.values() if fits(each.completion.versions)])


@dataclass(eq=False)
class GroupCalls:
    journal: Journal
    key: GroupKey
    row: tuple[str, int]
    """The environment, and the row in its dataset."""
    records: list[_Record]
    restored: int = 0
    """The calls that were answered from the record."""

    def of(self, episode: int) -> "EpisodeCalls":
        own = [record for record in self.records if record.episode == episode]
        self.records = [record for record in self.records if record.episode != episode]
        return EpisodeCalls(self, episode, own)


class EpisodeCalls:
    def __init__(self, group: GroupCalls, episode: int, records: list[_Record]) -> None:
        self._group, self._episode, self._records = group, episode, records
        self._draws: set[tuple[str, int]] = set()
        self._last: tuple[str, np.ndarray] | None = None

    def question(self, tokens: Sequence[int], stop: Sequence[str]) -> str:
        return digest([*self._group.row, digest(np.asarray(tokens, "<i4").tobytes()), *stop])

    def take(self, question: str, max_new_tokens: int, seed: int) -> Completion | None:
        """Each record answers once. Of several to one question, that with the same seed comes first."""
        fitting = [each for each in self._records if each.question == question and _fits(each, max_new_tokens)]
        if not fitting:
            return None
        record = min(fitting, key=lambda each: each.seed != seed)
        self._records = [each for each in self._records if each is not record]
        self._draws.add((question, record.seed))
        self._group.restored += 1
        return record.completion

    def unused_seed(self, question: str, seed: int) -> int:
        """Calls that ran at once may come in another order now, and two of them must not get the same sample."""
        while (question, seed) in self._draws:
            seed = int(np.random.default_rng([seed, len(self._draws)]).integers(2**63))
        return seed

    def add(self, question: str, seed: int, completion: Completion) -> None:
        (iteration, index), name, routes_from = self._group.key, os.urandom(6).hex(), None
        if (routes := completion.routes) is not None:
            if self._last is not None and (shared := _shared_rows(self._last[1], routes)):
                routes_from, completion = (
                    (self._last[0], shared),
                    dataclasses.replace(completion, routes=routes[shared:]),
                )
            self._last = name, routes
        record = _Record(index, self._episode, question, seed, completion, name, routes_from)
        self._group.journal.append(iteration, record.encode(), syncs=False)


def _describe(line: bytes) -> tuple[int, int]:
    record = _Record.decode(line)
    return record.group, max(record.completion.versions)


def _fits(record: _Record, max_new_tokens: int) -> bool:
    """Whether a call with this limit could have ended so."""
    length = len(record.completion.tokens)
    return length == max_new_tokens or (length < max_new_tokens and record.completion.finish_reason == "stop")


def _shared_rows(earlier: np.ndarray, later: np.ndarray) -> int:
    rows = min(len(earlier), len(later))
    differing = np.flatnonzero((earlier[:rows] != later[:rows]).any(axis=(1, 2)))
    return int(differing[0]) if len(differing) else rows


def _with_all_routes(record: _Record, earlier: dict[str, _Record]) -> _Record | None:
    """None if the record that has the first ones was damaged."""
    if record.routes_from is None:
        return record
    name, rows = record.routes_from
    if name not in earlier or (first := earlier[name].completion.routes) is None or record.completion.routes is None:
        return None
    routes = np.concatenate([first[:rows], record.completion.routes])
    return dataclasses.replace(record, completion=dataclasses.replace(record.completion, routes=routes))
