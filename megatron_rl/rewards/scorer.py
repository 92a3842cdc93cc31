"""Scoring groups in the background, while the caller goes on generating."""

import asyncio
import itertools
import os
import threading
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import Self

from megatron_rl.rewards.builtin import VERIFIERS
from megatron_rl.rewards.call import Call, Result, TrainerState
from megatron_rl.rewards.isolation import Isolation
from megatron_rl.rewards.judge import Judge, JudgeClient
from megatron_rl.rewards.pool import Pool
from megatron_rl.rewards.reasoning import opening_tag, unfinished_reasoning
from megatron_rl.rewards.reward import Reward
from megatron_rl.rewards.rubric import EPISODE, Rubric
from megatron_rl.rewards.verdict import Failure, Score, Verdict
from megatron_rl.rollout import Messages, Prompt, Rollout, Row


def default_workers() -> int:
    return min(8, os.cpu_count() or 1)


class Scorer:
    def __init__(self, workers: int | None = None) -> None:
        self._pool = Pool(workers or default_workers())
        self.state = TrainerState()
        """How far the run is, for the groups that are submitted from now on."""
        self._isolations: dict[tuple[str, str, str, float], Isolation] = {}
        self._clients: dict[str, JudgeClient] = {}
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="scorer", daemon=True)
        self._thread.start()

    def submit(
        self, rubric: Rubric, prompt: Prompt, rollouts: Sequence[Rollout], own: Sequence[Score | Failure] | None = None
    ) -> Future[Sequence[Rollout]]:
        """Return at once. The future gives the rollouts, with their rewards. `own` are the episodes' own scores."""
        return asyncio.run_coroutine_threadsafe(self._score(rubric, prompt, rollouts, own, self.state), self._loop)

    def ask(self, judge: Judge, question: str, gold: str, response: str) -> Future[bool | Failure]:
        return asyncio.run_coroutine_threadsafe(self._ask(judge, question, gold, response), self._loop)

    def close(self) -> None:
        asyncio.run_coroutine_threadsafe(self._close(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def __enter__(self) -> Self:
        return self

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

        key = reward.name, reward.path, str(reward.folder), reward.timeout
        if key not in self._isolations:
            self._isolations[key] = Isolation(reward, self._pool)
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
        verdict = await self._ask(judge, _question(prompt.content), prompt.gold, _last_turn(rollout), prompt.columns)
        if isinstance(verdict, Failure):
            return verdict
        return Verdict(1.0, True) if verdict else 0.0 if isinstance(score, Failure) else score

    async def _ask(
        self, judge: Judge, question: str, gold: object, response: str, columns: Row | None = None
    ) -> bool | Failure:
        if repr(judge) not in self._clients:
            self._clients[repr(judge)] = JudgeClient(judge)
        return await self._clients[repr(judge)].agrees(question, gold, response, columns)

    async def _close(self) -> None:
        unfinished = asyncio.all_tasks() - {asyncio.current_task()}
        for task in unfinished:
            task.cancel()
        await asyncio.gather(*unfinished, return_exceptions=True)
        await asyncio.gather(self._pool.close(), *(client.close() for client in self._clients.values()))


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
