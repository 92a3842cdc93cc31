"""Trying each reward on the dataset's own answers, and on wrong ones."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from megatron_rl.envs.agent import Agent
from megatron_rl.envs.dataset import DatasetAgent
from megatron_rl.envs.layouts import value_at
from megatron_rl.rewards.builtin import VERIFIERS
from megatron_rl.rewards.judge import Judge
from megatron_rl.rewards.reward import Reward
from megatron_rl.rewards.rubric import Rubric
from megatron_rl.rewards.scorer import Scorer, failure_report
from megatron_rl.rewards.verdict import Failure
from megatron_rl.rollout import Prompt, Rollout

_FORMS = ("\\boxed{%s}", "<answer>%s</answer>", "%s", "#### %s")
_WRONG = "-918273645"


@dataclass(frozen=True)
class Trial:
    summary: str
    doubt: str | None = None
    """What is worth a warning."""
    problem: str | None = None
    """What a run would stop for."""


def try_gold_answers(agent: Agent, prompts: Sequence[Prompt], scorer: Scorer) -> Iterator[Trial]:
    """A judge is asked one question, to see that it is there. It is not shown the rows."""
    for reward in agent.rubric.rewards.values():
        alone = Rubric({reward.name: dataclasses.replace(reward, judge=None, weight=1.0)}, {})
        routed = [prompt for prompt in prompts if reward in agent.rubric.route(prompt.source)]
        futures = [scorer.submit(alone, prompt, _attempts(agent, prompt)) for prompt in routed]
        groups = [future.result() for future in futures]
        if reward.path != VERIFIERS["judge"]:
            yield _trial(reward, routed, groups)
        if reward.judge is not None:
            yield from (_try_judge(reward.name, reward.judge, url, scorer) for url in reward.judge.urls)


def _try_judge(name: str, judge: Judge, url: str, scorer: Scorer) -> Trial:
    verdict = scorer.ask(
        dataclasses.replace(judge, urls=[url], attempts=1, prompt=None), "What is 2 + 2?", "4", "Four."
    ).result()
    if verdict is True:
        return Trial(f"{name}: the judge at {url} answers")
    cause = verdict.cause if isinstance(verdict, Failure) else f'has a judge at {url} which denies that "Four." is 4'
    return Trial(f"{name}: the judge at {url} is not usable", f"reward {name} {cause}")


def _attempts(agent: Agent, prompt: Prompt) -> list[Rollout]:
    """The gold answer in each usual form and as the dataset has it; then a wrong answer in each form."""
    split = agent.training or agent.held_out if isinstance(agent, DatasetAgent) else None
    as_stored = value_at(prompt.columns, split.reading.layout.answer) if split else None
    gold = _WRONG if prompt.gold is None else prompt.gold
    texts = [*(form % (gold,) for form in _FORMS), str(gold if as_stored is None else as_stored)]
    texts += [form % _WRONG for form in _FORMS]
    tokenizer = agent.prompting.tokenizer
    ids = [tokenizer.encode_piece(text, special=False) if tokenizer else list(text.encode()) for text in texts]
    return [Rollout([], tokens, finish_reason="stop", response=text) for text, tokens in zip(texts, ids, strict=True)]


def _trial(reward: Reward, prompts: Sequence[Prompt], groups: Sequence[Sequence[Rollout]]) -> Trial:
    name = reward.name
    if not groups:
        return Trial(f"{name} has none of these rows routed to it")
    share, report = failure_report(rollout.failure for group in groups for rollout in group)
    if share > 0.5:
        return Trial(f"{name} fails", problem=report)
    scores = [rollout.reward for group in groups for rollout in group if rollout.reward is not None]
    if not scores:
        return Trial(f"{name} applies to none of {len(groups)} rows", f"reward {name} returned None for every row")
    tried = [(prompt, group) for prompt, group in zip(prompts, groups, strict=True) if prompt.gold is not None]
    if reward.role == "shaping" or not tried:
        why = "it judges no answer" if tried or reward.role == "shaping" else "there is no gold answer to try"
        return Trial(f"{name} runs, with a mean of {fmean(scores):.3g} on made-up responses; {why}", report or None)
    refused = [prompt for prompt, group in tried if not any(r.correct for r in group[: -len(_FORMS)])]
    fooled = sum(any(r.correct for r in group[-len(_FORMS) :]) for _, group in tried)
    summary = f"{name} accepts {len(tried) - len(refused)} of {len(tried)} gold answers, and {fooled} wrong ones"
    if refused:
        return Trial(
            summary, f"reward {name} refuses the gold answer {refused[0].gold!r:.80} of row {refused[0].row + 1}"
        )
    if fooled and not report:
        report = f"reward {name} takes {_WRONG} for a right answer; set its correct_above, or verifier: false"
    return Trial(summary, report or None)
