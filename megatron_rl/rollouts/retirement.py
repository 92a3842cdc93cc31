"""Retiring solved prompts (ScaleRL, arXiv 2510.13786): a row whose group passed often enough is not drawn again.

A *turn* is the `PromptId` that the mix gives a group, and the backlog counts turns. Each turn is given the next *place*
in its environment's order whose row is not retired. With no row retired, the two are equal.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from megatron_rl.envs import Agent
from megatron_rl.envs.mix import Mix, has_fixed_rows
from megatron_rl.errors import UserError
from megatron_rl.metrics.progress import NothingToTrainOn
from megatron_rl.rollout import Group, Prompt
from megatron_rl.storage.state import Backlog, PromptId, Retired

_MOST_ROWS = 10**8
_ROWS_AT_ONCE = 4096


class _Rows:
    """One environment's rows. A row is open until it retires."""

    def __init__(self, agent: Agent, mix: Mix, retired: bytes) -> None:
        self._env_id, self._mix = agent.env_id, mix
        self._order = functools.lru_cache(2)(
            lambda epoch, round: np.asarray(agent.epoch_order(epoch, mix.seed_of(round)))
        )
        rows: NDArray[np.int64] = self._order(0, 0)
        if rows.ndim != 1 or rows.dtype.kind not in "iu" or rows.min() < 0 or rows.max() >= _MOST_ROWS:
            raise UserError(f"{self._env_id}: epoch_order must give one or more whole numbers below {_MOST_ROWS:,}")
        self._epoch_length = len(rows)
        self.is_retired = np.zeros(rows.max() + 1, dtype=bool)
        saved = np.unpackbits(np.frombuffer(retired, np.uint8))[: len(self.is_retired)]
        self.is_retired[: len(saved)] = saved
        # These two only save building prompts again, so ranks need not agree on them.
        self._too_long: set[int] = set()
        self._fitting_row: int | None = None

    def open_places(self, start: int, round: int) -> Iterator[int]:
        """Endless, so some row must be open."""
        for epoch in itertools.count(start // self._epoch_length):
            first = epoch * self._epoch_length
            yield from (first + offset for offset in self._open_offsets(epoch, round, max(0, start - first)))

    def has_a_prompt_left(self) -> bool:
        """A row that is too long is never sampled, and so stays open."""
        if self._fitting_row is None or self.is_retired[self._fitting_row]:
            prompt = self._first_that_fits(0, 0)
            self._fitting_row = prompt.row if prompt else None
        return self._fitting_row is not None

    def prompt(self, place: int, round: int) -> Prompt:
        """A row that is too long gives its place to a random one. If that is retired, an open one stands in."""
        prompt = self._checked_prompt(place, round)
        if not (prompt.skipped and self.is_retired[prompt.row]):
            return prompt
        start = int(np.random.default_rng([place, prompt.row]).integers(self._epoch_length))
        stand_in = self._first_that_fits(place - place % self._epoch_length + start, round)
        return dataclasses.replace(stand_in, skipped=prompt.skipped) if stand_in else prompt

    def _first_that_fits(self, start: int, round: int) -> Prompt | None:
        """Among the open rows, going once round the epoch that `start` lies in."""
        epoch, middle = divmod(start, self._epoch_length)
        before = itertools.takewhile(lambda offset: offset < middle, self._open_offsets(epoch, round, 0))
        for offset in itertools.chain(self._open_offsets(epoch, round, middle), before):
            if (row := int(self._order(epoch, round)[offset])) not in self._too_long:
                if not (prompt := self._checked_prompt(start - middle + offset, round)).skipped:
                    return prompt
                self._too_long.add(row)
        return None

    def _open_offsets(self, epoch: int, round: int, start: int) -> Iterator[int]:
        order = self._order(epoch, round)
        for first in range(start, len(order), _ROWS_AT_ONCE):
            yield from (first + np.flatnonzero(~self.is_retired[order[first : first + _ROWS_AT_ONCE]])).tolist()

    def _checked_prompt(self, place: int, round: int) -> Prompt:
        """If the agent's two methods disagreed, the wrong rows would retire unnoticed."""
        epoch, offset = divmod(place, self._epoch_length)
        prompt, row = self._mix.prompt((self._env_id, place), round), self._order(epoch, round)[offset]
        if not prompt.skipped and prompt.row != row:
            raise UserError(
                f"{self._env_id}: train_prompt gives row {prompt.row} where epoch_order has {row}; make them agree"
            )
        return prompt


class Retirement:
    """Every rank makes the same draws and retires the same rows. Only `prompt` is for the rank that plays the turn."""

    def __init__(self, mix: Mix, pass_rate: float, number: int, backlog: Backlog, warn: Callable[[str], None]) -> None:
        """Before rollout batch `number`. A `pass_rate` of 0 brings the rows back, and keeps the place in the data."""
        self._mix, self._pass_rate, self._warn = mix, pass_rate, warn
        turns = mix.drawn_before(number)
        saved = {env_id: backlog.retired.get(env_id) or Retired(b"", turns[env_id], ()) for env_id in mix.shares}
        self._rows = {
            env_id: _Rows(mix.agents[env_id], mix, own.rows)
            for env_id, own in saved.items()
            if pass_rate and has_fixed_rows(mix.agents[env_id])
        }
        self._next_place = {env_id: own.next_place for env_id, own in saved.items()}
        self._places: dict[PromptId, PromptId] = {
            (env_id, turn): (source, place) for env_id, own in saved.items() for turn, source, place in own.drawn
        }
        """Of the turns that are drawn, and not yet trained on."""
        self._places_in_round: dict[PromptId, PromptId] = {}
        self._batch_start: dict[str, int] = {}
        self._shares = dict(mix.shares)
        """Of the environments that have prompts left."""

    def begin_round(self, round: int) -> bool:
        """Whether any prompt is left. If none is at the start of a rollout batch, the run ends."""
        rows = self._rows
        used_up = [env_id for env_id in self._shares if env_id in rows and not rows[env_id].has_a_prompt_left()]
        self._shares = {env_id: share for env_id, share in self._shares.items() if env_id not in used_up}
        if self._shares:
            for env_id in used_up:
                self._warn(f"every prompt of {env_id} is retired; the other environments take over its share")
        elif not round:
            raise NothingToTrainOn(
                f"nothing to train on: all {self.metrics()['rl/retired_rows']:,} prompts are retired, as each reached "
                f"a pass rate of {self._pass_rate:g}; to sample them again, pass --rl-retire-at 0"
            )
        return bool(self._shares)

    def draw(self, number: int) -> None:
        """Give places to a rollout batch's turns. Those that had theirs at the checkpoint keep them."""
        turns = [turn for turn in self._mix.prompt_ids(number) if turn not in self._places]
        self._places |= self._drawn(turns, self._next_place, 0)

    def draw_replacements(self, number: int, round: int) -> None:
        """A later round reads a shuffle of its own from where the batch began, and uses up none of the epoch."""
        self._places_in_round = self._drawn(self._mix.prompt_ids(number), dict(self._batch_start), round)

    def prompt(self, turn: PromptId, round: int) -> Prompt:
        # A turn that is owed from before the run retired anything is its own place.
        env_id, place = self._places_in_round[turn] if round else self._places.get(turn, turn)
        rows = self._rows.get(env_id)
        return rows.prompt(place, round) if rows else self._mix.prompt((env_id, place), round)

    def solved(self, groups: Iterable[Group]) -> list[tuple[str, int]]:
        """The (env_id, row) of those that retire. A response without a reward has not passed."""
        return [
            (first.env_id, first.row)
            for group in groups
            if (first := group.rollouts[0]).env_id in self._rows
            and first.row is not None
            and sum(bool(rollout.correct) for rollout in group.rollouts) / len(group.rollouts) >= self._pass_rate
        ]

    def after_round(self, number: int, round: int, solved: Iterable[tuple[str, int]], backlog: Backlog) -> Backlog:
        """Retire all ranks' solved rows. Returns `backlog` with what a run needs to go on after this rollout batch."""
        for env_id, row in solved:
            self._rows[env_id].is_retired[row] = True
        if not round:
            places = [self._places[turn] for turn in self._mix.prompt_ids(number)]
            self._batch_start = self._next_place | dict(sorted(places, reverse=True))
            to_come, owed = self._mix.drawn_before(number + 1), set(backlog.owed)
            self._places = {
                turn: at for turn, at in self._places.items() if turn[1] >= to_come[turn[0]] or turn in owed
            }
        return dataclasses.replace(backlog, retired={env_id: self._state(env_id) for env_id in self._mix.shares})

    def metrics(self) -> dict[str, float]:
        counts = {env_id: int(np.count_nonzero(rows.is_retired)) for env_id, rows in self._rows.items()}
        metrics: dict[str, float] = {f"env/{env_id}/retired_rows": count for env_id, count in counts.items()}
        return {"rl/retired_rows": sum(counts.values()), **metrics} if counts else {}

    def _drawn(self, turns: list[PromptId], next_place: dict[str, int], round: int) -> dict[PromptId, PromptId]:
        """Moves `next_place` on. The turns of a used-up environment go to the others, in proportion to their shares."""
        heirs = [env_id for env_id, share in self._shares.items() for _ in range(share)]
        open_places = {
            env_id: self._rows[env_id].open_places(start, round) if env_id in self._rows else itertools.count(start)
            for env_id, start in next_place.items()
        }
        places = {}
        for env_id, turn in turns:
            source = env_id if env_id in self._shares else heirs[turn % len(heirs)]
            place = next(open_places[source])
            places[env_id, turn], next_place[source] = (source, place), place + 1
        return places

    def _state(self, env_id: str) -> Retired:
        rows = np.packbits(self._rows[env_id].is_retired).tobytes() if env_id in self._rows else b""
        drawn = sorted((turn, *place) for (owner, turn), place in self._places.items() if owner == env_id)
        return Retired(rows, self._next_place[env_id], tuple(drawn))
