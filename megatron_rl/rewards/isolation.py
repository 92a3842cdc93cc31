"""Calling one reward so that a response which breaks it costs the others nothing, and a dead reward costs no hours."""

import asyncio
import itertools
from collections.abc import Callable, Sequence

from megatron_rl.rewards.call import Call, Result
from megatron_rl.rewards.pool import Lost, Pool
from megatron_rl.rewards.reward import Reward
from megatron_rl.rewards.verdict import Failure

AWAITING_CALLS_A_WORKER = 16
_GROUPS_TO_GIVE_UP = 4

type CallFor = Callable[[Sequence[int]], Call]
"""The call about some of a group's responses."""


class Isolation:
    def __init__(self, reward: Reward, pool: Pool) -> None:
        self._reward, self._pool = reward, pool
        # The rest wait here, and not in the pool, where no news of an outage would reach them.
        self._turns = asyncio.Semaphore(pool.size * (AWAITING_CALLS_A_WORKER if reward.is_async else 2))
        self._probes = itertools.count()
        self._last_answered: Call | None = None
        self._is_checking = False
        self._lost_groups: set[CallFor] = set()
        """The groups in which the reward hung or died on a single response, since it last answered."""
        self._outage: Failure | None = None

    async def results(self, call_for: CallFor, count: int) -> list[Result]:
        everyone, outage = range(count), self._outage
        if self._reward.is_for_one_response:
            return await asyncio.gather(*(self._alone(call_for, index, outage) for index in everyone))
        async with self._turns:
            reply = await self._call(call_for, everyone, outage)
            if not isinstance(reply, Failure) or count == 1:
                return _spread(reply, count)
            # One response is tried before any further group, to learn soon whether the function answers at all.
            probe = (0, count - 1, count // 2, count // 4)[next(self._probes) % 4]
            first = _spread(await self._call(call_for, [probe], outage), 1)[0]
        results = await asyncio.gather(*(self._alone(call_for, index, outage) for index in everyone if index != probe))
        results.insert(probe, first)
        sound = [index for index in everyone if not isinstance(results[index].score, Failure)]
        if len(sound) < 2:
            return [Result(reply) if isinstance(each.score, Failure) else each for each in results]
        # A function may compare the responses that it is given, so their scores come from one call.
        async with self._turns:
            together = _spread(await self._call(call_for, sound, outage), len(sound))
        for index, result in zip(sound, together, strict=True):
            results[index] = result
        return results

    async def _alone(self, call_for: CallFor, index: int, known_outage: Failure | None) -> Result:
        async with self._turns:
            return _spread(await self._call(call_for, [index], known_outage), 1)[0]

    async def _call(
        self, call_for: CallFor, indices: Sequence[int], known_outage: Failure | None
    ) -> list[Result] | Failure:
        if self._outage is not None and self._outage is not known_outage:
            return self._outage  # found while this one queued: a long queue must not time out one by one
        reply = await self._ask(call_for(indices))
        if isinstance(reply, Lost) and len(indices) == 1 and not self._reward.is_builtin:  # only a response hangs those
            self._lost_groups.add(call_for)
            if len(self._lost_groups) >= _GROUPS_TO_GIVE_UP and not self._is_checking:
                # Responses that hang gather in the workers, and time out together. That alone is no outage.
                self._is_checking = True
                if self._last_answered is None or isinstance(await self._ask(self._last_answered), Lost):
                    self._outage = reply
                self._is_checking = False
        return reply

    async def _ask(self, call: Call) -> list[Result] | Failure:
        reply = await self._pool.call(call, self._reward.timeout, self._reward.is_async)
        if not isinstance(reply, Lost):
            self._last_answered, self._outage = call, None
            self._lost_groups.clear()
        return reply


def _spread(reply: list[Result] | Failure, count: int) -> list[Result]:
    return [Result(reply)] * count if isinstance(reply, Failure) else reply
