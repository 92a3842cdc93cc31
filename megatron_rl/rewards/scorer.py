"""Scoring groups in the background, while the caller goes on generating."""

import asyncio
import os
import threading
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import Any, Self

from megatron_rl.rewards.judge import Judge, JudgeClient
from megatron_rl.rewards.pool import Pool
from megatron_rl.rewards.reward import Reward
from megatron_rl.rewards.rubric import EPISODE, Rubric
from megatron_rl.rewards.verdict import Failure, Score, Verdict
from megatron_rl.rollout import Messages, Prompt, Rollout


def default_workers() -> int:
    return min(8, os.cpu_count() or 1)


class Scorer:
    def __init__(self, workers: int | None = None) -> None:
        self._pool = Pool(workers or default_workers())
        self._clients: dict[str, JudgeClient] = {}
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="scorer", daemon=True)
        self._thread.start()

    def submit(
        self, rubric: Rubric, prompt: Prompt, rollouts: Sequence[Rollout], own: Sequence[Score | Failure] | None = None
    ) -> Future[Sequence[Rollout]]:
        """Return at once. The future gives the rollouts, with their rewards. `own` are the episodes' own scores."""
        return asyncio.run_coroutine_threadsafe(self._score(rubric, prompt, rollouts, own), self._loop)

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
        self, rubric: Rubric, prompt: Prompt, rollouts: Sequence[Rollout], own: Sequence[Score | Failure] | None
    ) -> Sequence[Rollout]:
        table: list[dict[str, Score | Failure]] = [
            {} if score is None else {EPISODE: score} for score in own or [None] * len(rollouts)
        ]
        played = [index for index, row in enumerate(table) if not isinstance(row.get(EPISODE), Failure)]
        rewards = rubric.route(prompt.source) if played else []
        columns = await asyncio.gather(*(self._apply(each, prompt, [rollouts[i] for i in played]) for each in rewards))
        for reward, column in zip(rewards, columns, strict=True):
            for index, score in zip(played, column, strict=True):
                table[index][reward.name] = score
        for rollout, scores in zip(rollouts, table, strict=True):
            rubric.combine(rollout, scores)
        return rollouts

    async def _apply(self, reward: Reward, prompt: Prompt, rollouts: list[Rollout]) -> list[Score | Failure]:
        if reward.is_builtin and len(rollouts) > 1:
            singles = await asyncio.gather(*(self._apply(reward, prompt, [rollout]) for rollout in rollouts))
            return [score for (score,) in singles]
        arguments = reward.select(_arguments(prompt, rollouts)) | reward.options
        reply = await self._pool.call(reward, arguments, len(rollouts))
        scores: Sequence[Score | Failure] = [reply] * len(rollouts) if isinstance(reply, Failure) else reply
        return await asyncio.gather(
            *(self._appeal(reward, prompt, *pair) for pair in zip(rollouts, scores, strict=True))
        )

    async def _appeal(
        self, reward: Reward, prompt: Prompt, rollout: Rollout, score: Score | Failure
    ) -> Score | Failure:
        """The rule comes first. The judge sees finished responses that it rejected or failed on."""
        accepted = score.correct if isinstance(score, Verdict) else isinstance(score, float) and score > 0
        if reward.judge is None or accepted or score is None or prompt.gold is None or rollout.finish_reason != "stop":
            return score
        verdict = await self._ask(reward.judge, _question(prompt.content), str(prompt.gold), rollout.final_turn)
        if isinstance(verdict, Failure):
            return verdict
        return Verdict(1.0, True) if verdict else 0.0 if isinstance(score, Failure) else score

    async def _ask(self, judge: Judge, question: str, gold: str, response: str) -> bool | Failure:
        if repr(judge) not in self._clients:
            self._clients[repr(judge)] = JudgeClient(judge)
        return await self._clients[repr(judge)].agrees(question, gold, response)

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


def _arguments(prompt: Prompt, rollouts: Sequence[Rollout]) -> dict[str, list[Any]]:
    def completion(rollout: Rollout) -> str | Messages | None:
        """As in TRL, it has its prompt's form: text for text, messages for messages."""
        if isinstance(prompt.content, str):
            return rollout.response
        return rollout.turns or [{"role": "assistant", "content": rollout.response}]

    shared = prompt.columns | {"prompts": prompt.content, "gold_answers": prompt.gold}
    return {
        **{name: [value] * len(rollouts) for name, value in shared.items()},
        "completions": [completion(rollout) for rollout in rollouts],
        "completion_ids": [rollout.response_tokens for rollout in rollouts],
        "finish_reasons": [rollout.finish_reason for rollout in rollouts],
        "final_turns": [rollout.final_turn for rollout in rollouts],
    }


def _question(content: str | Messages) -> str:
    return (
        content if isinstance(content, str) else "\n\n".join(str(m["content"]) for m in content if m["role"] == "user")
    )
