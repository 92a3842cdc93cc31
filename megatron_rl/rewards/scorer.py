"""Scoring groups in the background, while the caller goes on generating."""

import asyncio
import itertools
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager

from megatron_rl.rewards.builtin import VERIFIERS
from megatron_rl.rewards.call import Call, Result, TrainerState
from megatron_rl.rewards.classifier import Classifiers
from megatron_rl.rewards.judge import JudgeClient
from megatron_rl.rewards.pool import Lost, Pool
from megatron_rl.rewards.reasoning import opening_tag, unfinished_reasoning
from megatron_rl.rewards.reward import Reward
from megatron_rl.rewards.rubric import Rubric
from megatron_rl.rewards.verdict import Failure, Score, Verdict
from megatron_rl.rollout import EPISODE, Messages, Prompt, Rollout

_AWAITING_CALLS_A_WORKER = 16
_GROUPS_TO_GIVE_UP = 4

type CallFor = Callable[[Sequence[int]], Call]
"""The call about some of a group's responses."""


class Scorer(AbstractContextManager["Scorer"]):
    def __init__(self, workers: int | None = None, own_gpu: str | None = None) -> None:
        """`own_gpu`, such as "cuda:3", is where classifiers run unless they name a device."""
        self._pool, self._classifiers = Pool(workers or min(8, os.cpu_count() or 1)), Classifiers(own_gpu)
        self.state = TrainerState()
        """How far the run is, for the groups that are submitted from now on."""
        self._isolations: dict[tuple[str, str, str, float], _Isolation] = {}
        self._clients: dict[str, JudgeClient] = {}
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="scorer", daemon=True)
        self._thread.start()

    def load(self, rubric: Rubric) -> None:
        """Wait until its classifiers are loaded, and raise what is wrong with one. A first use loads them too."""
        for classifier in rubric.classifiers:
            asyncio.run_coroutine_threadsafe(self._classifiers.load(classifier), self._loop).result()

    def submit(
        self, rubric: Rubric, prompt: Prompt, rollouts: Sequence[Rollout], own: Sequence[Score | Failure] | None = None
    ) -> Future[Sequence[Rollout]]:
        """Return at once. The future gives the rollouts, with their rewards. `own` are the episodes' own scores."""
        return asyncio.run_coroutine_threadsafe(self._score(rubric, prompt, rollouts, own, self.state), self._loop)

    def close(self) -> None:
        asyncio.run_coroutine_threadsafe(self._close(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def _score(
        self,
        rubric: Rubric,
        prompt: Prompt,
        rollouts: Sequence[Rollout],
        own: Sequence[Score | Failure] | None,
        state: TrainerState,
    ) -> Sequence[Rollout]:
        table: list[dict[str, Score | Failure]] = [
            {} if score is None else {EPISODE: score} for score in own or [None] * len(rollouts)
        ]
        played = [index for index, row in enumerate(table) if not isinstance(row.get(EPISODE), Failure)]
        rewards = rubric.route(prompt.source) if played else []
        columns = await asyncio.gather(
            *(self._apply(each, prompt, [rollouts[i] for i in played], state) for each in rewards)
        )
        for reward, column in zip(rewards, columns, strict=True):
            for index, score in zip(played, column, strict=True):
                table[index][reward.name] = score
        for rollout, scores in zip(rollouts, table, strict=True):
            rubric.combine(rollout, scores)
        return rollouts

    async def _apply(
        self, reward: Reward, prompt: Prompt, rollouts: list[Rollout], state: TrainerState
    ) -> list[Score | Failure]:
        def call_for(indices: Sequence[int]) -> Call:
            return _call(reward, prompt, [rollouts[index] for index in indices], state)

        if reward.classifier is not None:
            return [*await self._classifiers.score(reward.classifier, prompt, rollouts)]
        key = reward.name, reward.path, str(reward.folder), reward.timeout
        if key not in self._isolations:
            self._isolations[key] = _Isolation(reward, self._pool)
        results = await self._isolations[key].results(call_for, len(rollouts))
        return await asyncio.gather(
            *(self._appeal(reward, prompt, *pair) for pair in zip(rollouts, results, strict=True))
        )

    async def _appeal(self, reward: Reward, prompt: Prompt, rollout: Rollout, result: Result) -> Score | Failure:
        """The rule comes first. The judge sees finished responses that it rejected or failed on."""
        score, judge = result.score, reward.judge
        rollout.logged.update(result.logged)
        if judge is None or reward.accepts(score) or score is None or rollout.finish_reason != "stop":
            return score
        if prompt.gold is None and judge.needs_gold:
            return None if reward.path == VERIFIERS["judge"] else score
        if repr(judge) not in self._clients:
            self._clients[repr(judge)] = JudgeClient(judge)
        client = self._clients[repr(judge)]
        verdict = await client.agrees(_question(prompt.content), prompt.gold, _last_turn(rollout), prompt.columns)
        if isinstance(verdict, Failure):
            return verdict
        return Verdict(1.0, True) if verdict else 0.0 if isinstance(score, Failure) else score

    async def _close(self) -> None:
        unfinished = asyncio.all_tasks() - {asyncio.current_task()}
        for task in unfinished:
            task.cancel()
        await asyncio.gather(*unfinished, return_exceptions=True)
        clients = (client.close() for client in self._clients.values())
        await asyncio.gather(self._pool.close(), self._classifiers.close(), *clients)


class _Isolation:
    """Calls one reward so that a response which breaks it costs the others nothing, and a dead one costs no hours."""

    def __init__(self, reward: Reward, pool: Pool) -> None:
        self._reward, self._pool = reward, pool
        # The rest wait here, and not in the pool, where no news of an outage would reach them.
        self._turns = asyncio.Semaphore(pool.size * (_AWAITING_CALLS_A_WORKER if reward.is_async else 2))
        self._probes = itertools.count()
        self._last_answered: Call | None = None
        self._is_checking = False
        self._lost_groups: set[CallFor] = set()
        """The groups in which the reward hung or died on a single response, since it last answered."""
        self._outage: Failure | None = None

    async def results(self, call_for: CallFor, count: int) -> list[Result]:
        everyone, outage = range(count), self._outage
        if self._reward.is_builtin or not self._reward.returns_a_list:  # these are called for each response apart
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


def failure_report(failures: Iterable[str | None]) -> tuple[float, str]:
    """From each response's failure or None: the share that failed, and a line with the commonest cause."""
    causes = Counter(failures)
    total, failed = causes.total(), causes.total() - causes.pop(None, 0)
    if not failed:
        return 0.0, ""
    cause, count = causes.most_common(1)[0]
    some = "" if count == failed else f"for {count} of them, "
    return failed / total, f"{failed} of {total} responses could not be scored: {some}{cause}"


def _call(reward: Reward, prompt: Prompt, rollouts: Sequence[Rollout], state: TrainerState) -> Call:
    arguments = (
        _verls_arguments(reward, prompt, rollouts) if reward.verl_arguments else _trls_arguments(prompt, rollouts)
    )
    helpers = [name for name in reward.helpers if name not in arguments]
    arguments = reward.select(arguments) | reward.options
    if "trainer_state" in helpers:
        arguments["trainer_state"] = state
    loggers = [name for name in helpers if name != "trainer_state"]
    return Call(reward.path, str(reward.folder), arguments, len(rollouts), reward.returns_a_list, loggers)


def _trls_arguments(prompt: Prompt, rollouts: Sequence[Rollout]) -> dict[str, object]:
    def completion(rollout: Rollout) -> str | Messages:
        """As in TRL, it has its prompt's form: text for text, messages for messages."""
        if isinstance(prompt.content, str):
            return _completion_text(prompt, rollout)
        return rollout.turns or [{"role": "assistant", "content": rollout.response}]

    shared = prompt.columns | {"prompts": prompt.content, "gold_answers": prompt.gold}
    return {
        **{name: [value] * len(rollouts) for name, value in shared.items()},
        "completions": [completion(rollout) for rollout in rollouts],
        "completion_ids": [rollout.response_tokens for rollout in rollouts],
        "finish_reasons": [rollout.finish_reason for rollout in rollouts],
        "final_turns": [_last_turn(rollout) for rollout in rollouts],
    }


def _verls_arguments(reward: Reward, prompt: Prompt, rollouts: Sequence[Rollout]) -> dict[str, object]:
    """The ground truth is as the dataset holds it, since the function may expect a structure."""
    stored = prompt.columns.get("reward_model")
    truth = stored.get("ground_truth", prompt.gold) if isinstance(stored, dict) else prompt.gold
    source, solution, ground_truth, extra_info = reward.verl_arguments
    own = {source: prompt.source, ground_truth: truth, extra_info: prompt.columns.get("extra_info") or {}}
    shared = reward.named_columns(prompt.columns) | own
    texts = [_completion_text(prompt, rollout) for rollout in rollouts]
    if not reward.returns_a_list:
        return {**shared, solution: texts[0]}
    return {**{name: [value] * len(texts) for name, value in shared.items()}, solution: texts}


def _completion_text(prompt: Prompt, rollout: Rollout) -> str:
    """What follows a text prompt. If that text itself opens the turn, its rewards are written to expect so."""
    is_in_the_prompt = isinstance(prompt.content, str) and prompt.content.endswith(prompt.opening)
    return (rollout.response or "").removeprefix(prompt.opening if is_in_the_prompt else "")


def _last_turn(rollout: Rollout) -> str:
    """What the model said last, with the opening tag if it was still reasoning when it went on."""
    backwards = (rollout.turns or [])[-2::-1]
    earlier = itertools.takewhile(lambda turn: turn["role"] == "assistant" or "inline" in turn, backwards)
    before = "".join(reversed([str(turn["content"]) for turn in earlier]))
    return opening_tag(unfinished_reasoning(before)) + rollout.final_turn


def _question(content: str | Messages) -> str:
    return (
        content if isinstance(content, str) else "\n\n".join(str(m["content"]) for m in content if m["role"] == "user")
    )
