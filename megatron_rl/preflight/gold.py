"""Trying an environment's rewards on its own gold answers, and on wrong ones."""

import asyncio
import dataclasses
from collections.abc import Iterator, Sequence
from statistics import fmean

from megatron_rl.envs import Agent, DatasetAgent
from megatron_rl.envs.layouts import value_at
from megatron_rl.rewards.builtin import VERIFIERS
from megatron_rl.rewards.code_tests import read_tests
from megatron_rl.rewards.judge import Judge, JudgeClient
from megatron_rl.rewards.reward import Reward
from megatron_rl.rewards.rubric import Rubric
from megatron_rl.rewards.scorer import Scorer, failure_report
from megatron_rl.rewards.verdict import Failure
from megatron_rl.rollout import Prompt, Rollout

FORMS = ("\\boxed{ANSWER}", "<answer>ANSWER</answer>", "ANSWER", "#### ANSWER")
"""Responses, in which an answer takes the place of that word."""
_ROWS_FOR_A_CLASSIFIER, _TRIED_CHARACTERS = 4, 20_000
_WRONG = "-918273645"


@dataclasses.dataclass(frozen=True)
class Trial:
    summary: str
    doubt: str | None = None
    """What is worth a warning."""
    problem: str | None = None
    """What a run would stop for."""
    refused_share: float = 0.0
    """Of the gold answers, for a reward that decides what is correct."""


def sample_prompts(agent: Agent, trains: bool, limit: int) -> list[Prompt]:
    if not trains:
        return agent.eval_prompts(limit)
    count = min(limit, len(agent.epoch_rows)) if isinstance(agent, DatasetAgent) and agent.training else limit
    return [agent.train_prompt(position, 0) for position in range(count)]


def try_gold_answers(
    agent: Agent, prompts: Sequence[Prompt], scorer: Scorer, forms: Sequence[str] = FORMS
) -> Iterator[Trial]:
    """Try each reward on the dataset's own answers, and on wrong ones. A judge gets one question, and no row."""
    for reward in agent.rubric.rewards.values():
        alone = Rubric({reward.name: dataclasses.replace(reward, judge=None, weight=1.0)}, {})
        routed = [prompt for prompt in prompts if reward in agent.rubric.route(prompt.source)]
        if reward.classifier is not None:
            scorer.load(alone)
            routed = routed[:_ROWS_FOR_A_CLASSIFIER]
        attempts = ([_idle_program()] if reward.runs_code else _attempts(agent, prompt, forms) for prompt in routed)
        futures = [scorer.submit(alone, *pair) for pair in zip(routed, attempts, strict=True)]
        groups = [future.result() for future in futures]
        if reward.path != VERIFIERS["judge"]:
            yield _trial(reward, routed, groups, len(forms), agent.rubric.checks_answers(reward))
        if reward.judge is not None:
            yield from (asyncio.run(_try_judge(reward.name, reward.judge, url)) for url in reward.judge.urls)


async def _try_judge(name: str, judge: Judge, url: str) -> Trial:
    client = JudgeClient(dataclasses.replace(judge, urls=[url], attempts=1, prompt=None))
    verdict = await client.agrees("What is 2 + 2?", "4", "Four.")
    await client.close()
    if verdict is True:
        return Trial(f"{name}: the judge at {url} answers")
    cause = verdict.cause if isinstance(verdict, Failure) else f'has a judge at {url} which denies that "Four." is 4'
    return Trial(f"{name}: the judge at {url} is not usable", f"reward {name} {cause}")


def _attempts(agent: Agent, prompt: Prompt, forms: Sequence[str]) -> list[Rollout]:
    """The gold answer in each form and as the dataset has it; then a wrong answer in each form."""
    split = agent.training or agent.held_out if isinstance(agent, DatasetAgent) else None
    as_stored = value_at(prompt.columns, split.layout.answer) if split else None
    gold = _WRONG if prompt.gold is None else prompt.gold
    texts = [*(form.replace("ANSWER", str(gold)) for form in forms), str(gold if as_stored is None else as_stored)]
    texts = [text[-_TRIED_CHARACTERS:] for text in texts]  # a program's tests may take megabytes
    texts += [form.replace("ANSWER", _WRONG) for form in forms]
    tokenizer = agent.prompting.tokenizer
    ids = [tokenizer.encode_piece(text, special=False) if tokenizer else list(text.encode()) for text in texts]
    return [Rollout([], tokens, finish_reason="stop", response=text) for text, tokens in zip(texts, ids, strict=True)]


def _idle_program() -> Rollout:
    return Rollout([], [], finish_reason="stop", response="pass")


def _trial(
    reward: Reward, prompts: Sequence[Prompt], groups: Sequence[Sequence[Rollout]], wrong: int, checks_answers: bool
) -> Trial:
    """The last `wrong` responses of each group are wrong."""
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
    if reward.runs_code:  # its gold answers are tests, and no program to try
        tests = sum(len(read_tests(prompt.gold)) for prompt, _ in tried)
        idle = [prompt for prompt, group in tried if group[0].correct]
        doubt = f"a program that does nothing passes the tests of row {idle[0].row + 1}" if idle else report or None
        found = f"{name} has a sandbox, and {tests:,} tests in {len(tried)} rows"
        return Trial(f"{found}; a program that does nothing passes {len(idle)} rows", doubt)
    if reward.role == "shaping" or not tried:
        why = "it judges no answer" if tried or reward.role == "shaping" else "there is no gold answer to try"
        return Trial(f"{name} runs, with a mean of {fmean(scores):.3g} on made-up responses; {why}", report or None)
    refused = [prompt for prompt, group in tried if not any(r.correct for r in group[:-wrong])]
    fooled = sum(any(r.correct for r in group[-wrong:]) for _, group in tried)
    summary = f"{name} accepts {len(tried) - len(refused)} of {len(tried)} gold answers, and {fooled} wrong ones"
    if refused:
        doubt = f"reward {name} refuses the gold answer {refused[0].gold!r:.80} of row {refused[0].row + 1}"
        return Trial(summary, doubt, refused_share=len(refused) / len(tried) if checks_answers else 0.0)
    if fooled and not report:
        report = f"reward {name} takes {_WRONG} for a right answer; set its correct_above, or verifier: false"
    return Trial(summary, report or None)
