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
from megatron_rl.rollout import FinishReason, Prompt, Rollout

FORMS = ("\\boxed{ANSWER}", "<answer>ANSWER</answer>", "ANSWER", "#### ANSWER")
"""Responses, in which an answer takes the place of that word."""
_ROWS_FOR_A_CLASSIFIER, _TRIED_CHARACTERS = 4, 20_000
_ROWS_FOR_A_PROBE = 8
_WRONG = "-918273645"
_UNANSWERED: tuple[tuple[str, str, FinishReason], ...] = (
    ("an empty response", "", "stop"),
    ("a response with no answer", "I do not know.", "stop"),
    ("a response that was cut off", "Let me think. First we", "length"),
)


@dataclasses.dataclass(frozen=True)
class Trial:
    summary: str
    doubt: str | None = None
    """What is worth a warning."""
    problem: str | None = None
    """What a run would stop for."""
    refused_share: float = 0.0
    """Of the gold answers, for a reward that decides what is correct."""
    has_scores: bool = True
    """False if no response got a score from it."""
    without_an_answer: str | None = None
    """How it fails on a response that has none. A run stops once there are too many."""


def sample_prompts(agent: Agent, trains: bool, limit: int) -> list[Prompt]:
    if not trains:
        return agent.eval_prompts(limit)
    count = min(limit, len(agent.epoch_rows)) if isinstance(agent, DatasetAgent) and agent.training else limit
    return [agent.train_prompt(position, 0) for position in range(count)]


def try_gold_answers(
    agent: Agent, prompts: Sequence[Prompt], scorer: Scorer, forms: Sequence[str] = FORMS
) -> Iterator[Trial]:
    """Try each reward on the dataset's own answers, and wrong ones and none. A judge gets one question, and no row."""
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
            trial = _trial(reward, routed, groups, len(forms))
            if trial.refused_share and not _checks_answers(agent, alone, reward, routed, groups, scorer):
                trial = dataclasses.replace(trial, refused_share=0.0)
            if not (trial.problem or reward.is_builtin):
                found = _failure_without_an_answer(agent, alone, reward, routed, scorer, forms)
                trial = dataclasses.replace(trial, doubt=trial.doubt or found, without_an_answer=found)
            yield trial
        if reward.judge is not None:
            for url in reward.judge.urls:  # it never sees a row for which its rule returns None
                trial = asyncio.run(_try_judge(reward.name, reward.judge, url))
                yield dataclasses.replace(trial, has_scores=reward.path == VERIFIERS["judge"])


def _checks_answers(
    agent: Agent,
    alone: Rubric,
    reward: Reward,
    prompts: Sequence[Prompt],
    groups: Sequence[Sequence[Rollout]],
    scorer: Scorer,
) -> bool:
    """Whether it decides what is correct, and reads the gold answer. One that cannot score without that reads it."""
    rubric = agent.rubric
    if not rubric.decides(reward):
        return False
    if rubric.shows_gold_to(reward):
        return True
    pairs = zip(prompts, groups, strict=True)
    scored = [(prompt, each) for prompt, group in pairs if (each := [r for r in group if r.reward is not None])]
    for prompt, group in scored[:_ROWS_FOR_A_PROBE]:
        columns = {name: v for name, v in prompt.columns.items() if name.strip().casefold() not in rubric.gold_columns}
        blind = dataclasses.replace(prompt, columns=columns, gold=None)
        again = scorer.submit(alone, blind, [_response(agent, each.response or "") for each in group]).result()
        if all(rollout.reward is None for rollout in again):
            return True
    return False


def _failure_without_an_answer(
    agent: Agent, alone: Rubric, reward: Reward, prompts: Sequence[Prompt], scorer: Scorer, forms: Sequence[str]
) -> str | None:
    """A policy writes many such responses. They come in a group with others, which a reward may compare."""
    # A judge scores the finished responses on which its rule fails.
    kinds = [kind for kind in _UNANSWERED if reward.judge is None or kind[2] != "stop"]
    for prompt in prompts[:_ROWS_FOR_A_PROBE]:
        unanswered = [_response(agent, text, reason) for _, text, reason in kinds]
        scorer.submit(alone, prompt, [*_attempts(agent, prompt, forms), *unanswered]).result()
        for (kind, text, _), rollout in zip(kinds, unanswered, strict=True):
            if rollout.failure:
                return f"on {kind} ({text!r}), {rollout.failure}; make it return a score for such a response"
    return None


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
    return [_response(agent, text) for text in texts]


def _response(agent: Agent, text: str, finish_reason: FinishReason = "stop") -> Rollout:
    tokenizer = agent.prompting.tokenizer
    tokens = tokenizer.encode_piece(text, special=False) if tokenizer else list(text.encode())
    only_a_stop = [min(tokenizer.stop_tokens, default=0) if tokenizer else 0]  # no sampled response has no token
    return Rollout([], tokens or only_a_stop, finish_reason=finish_reason, response=text)


def _idle_program() -> Rollout:
    return Rollout([], [], finish_reason="stop", response="pass")


def _trial(reward: Reward, prompts: Sequence[Prompt], groups: Sequence[Sequence[Rollout]], wrong: int) -> Trial:
    """The last `wrong` responses of each group are wrong."""
    name = reward.name
    if not groups:
        return Trial(f"{name} has none of these rows routed to it", has_scores=False)
    share, report = failure_report(rollout.failure for group in groups for rollout in group)
    if share > 0.5:
        return Trial(f"{name} fails", problem=report)
    scores = [rollout.reward for group in groups for rollout in group if rollout.reward is not None]
    if not scores:
        doubt = f"reward {name} returned None for every row"
        return Trial(f"{name} applies to none of {len(groups)} rows", doubt, has_scores=False)
    tried = [(prompt, group) for prompt, group in zip(prompts, groups, strict=True) if prompt.gold is not None]
    if reward.runs_code:  # its gold answers are tests, and no program to try
        tests = sum(len(read_tests(prompt.gold)) for prompt, _ in tried)
        idle = [prompt for prompt, group in tried if group[0].correct]
        doubt = f"a program that does nothing passes the tests of row {idle[0].row + 1}" if idle else report
        found = f"{name} has a sandbox, and {tests:,} tests in {len(tried)} rows"
        return Trial(f"{found}; a program that does nothing passes {len(idle)} rows", doubt or None)
    if reward.role == "shaping" or not tried:
        why = "it judges no answer" if tried or reward.role == "shaping" else "there is no gold answer to try"
        return Trial(f"{name} runs, with a mean of {fmean(scores):.3g} on made-up responses; {why}", report or None)
    refused = [(prompt, group) for prompt, group in tried if not any(r.correct for r in group[:-wrong])]
    fooled = sum(any(r.correct for r in group[-wrong:]) for _, group in tried)
    summary = f"{name} accepts {len(tried) - len(refused)} of {len(tried)} gold answers, and {fooled} wrong ones"
    if unranked := [prompt for prompt, group in refused if not _prefers_gold(reward, group, wrong)]:
        doubt = f"reward {name} refuses the gold answer {unranked[0].gold!r:.80} of row {unranked[0].row + 1}"
        return Trial(summary, doubt, refused_share=len(unranked) / len(tried))
    if refused:
        turn = "negate it and its weight, and " if reward.weight < 0 else ""
        return Trial(
            summary,
            f"reward {name} prefers the gold answer of row {refused[0][0].row + 1} to a wrong one, but its score does "
            f"not count as correct; {turn}set its correct_above, now {reward.correct_above:g}, between the two scores",
        )
    if fooled and not report:
        report = f"reward {name} takes {_WRONG} for a right answer; set its correct_above, or verifier: false"
    return Trial(summary, report or None)


def _prefers_gold(reward: Reward, group: Sequence[Rollout], wrong: int) -> bool:
    """Whether only its threshold is amiss. A verdict has none."""
    sign = -1 if reward.weight < 0 else 1
    golds, wrongs = (
        [sign * each.reward for each in part if each.reward is not None] for part in (group[:-wrong], group[-wrong:])
    )
    return bool(golds and wrongs) and max(golds) > max(wrongs) and not reward.may_give_verdicts
