"""`megatron-rl check`: what an environment file will give a run, without starting Megatron."""

import argparse
import asyncio
import dataclasses
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean

import numpy as np

from megatron_rl.calls import calls_of
from megatron_rl.config import algorithm
from megatron_rl.config.options import IMAGE_SETTINGS, IMAGES, add_table
from megatron_rl.envs import Agent, DatasetAgent, SFTAgent
from megatron_rl.envs.agent import Context
from megatron_rl.envs.config import open_environments, read_environments
from megatron_rl.envs.images import MARK
from megatron_rl.envs.layouts import value_at
from megatron_rl.envs.prompting import Tokenizer
from megatron_rl.envs.reasoning_gym import ReasoningGymAgent
from megatron_rl.errors import UserError
from megatron_rl.rewards.builtin import VERIFIERS
from megatron_rl.rewards.code_tests import read_tests
from megatron_rl.rewards.judge import Judge, JudgeClient
from megatron_rl.rewards.reward import Reward
from megatron_rl.rewards.rubric import Rubric
from megatron_rl.rewards.scorer import Scorer, failure_report
from megatron_rl.rewards.verdict import Failure
from megatron_rl.rollout import Prompt, Rollout
from megatron_rl.runtime.command import Parser, load_tokenizer, mistakes_exit_2, positive, warn
from megatron_rl.runtime.console import one_line

_ROWS_FOR_LENGTHS, _ROWS_FOR_A_CLASSIFIER, _SHOWN_TURNS = 2000, 4, 10
_SHOWN_CHARACTERS, _TRIED_CHARACTERS = 2000, 20_000
_FORMS = ("\\boxed{%s}", "<answer>%s</answer>", "%s", "#### %s")
_WRONG = "-918273645"


@dataclasses.dataclass(frozen=True)
class Trial:
    summary: str
    doubt: str | None = None
    """What is worth a warning."""
    problem: str | None = None
    """What a run would stop for."""


def _parse() -> argparse.Namespace:
    parser = Parser("megatron-rl check", description="Check an environment file, its data and its rewards.")
    parser.add_argument("environment", type=Path, help="the environment file")
    parser.add_argument("--hf-model", metavar="M", help="its tokenizer renders the prompts and counts their tokens")
    parser.add_argument("--seq-length", type=positive, metavar="N", help="prompt and response together (default: 2560)")
    parser.add_argument(
        "--rl-algorithm",
        default=algorithm.DEFAULT,
        metavar="NAME",
        help="as in training; sft and distill need no rewards",
    )
    parser.add_argument("--rl-model-family", metavar="FILE.py:CLASS", help="as in training")
    parser.add_argument("--rl-skip-bos-token", action="store_true", help="as in training")
    parser.add_argument("--rows", type=positive, default=200, metavar="N", help="gold answers to try (default: 200)")
    add_table(parser, IMAGES)
    return parser.parse_args()


def main() -> None:
    with mistakes_exit_2():
        args = _parse()
        if not args.hf_model and (args.seq_length or args.rl_skip_bos_token):
            warn("--seq-length and --rl-skip-bos-token have no effect without --hf-model")
        tokenizer = load_tokenizer(args.hf_model, args.rl_skip_bos_token, vars(args)) if args.hf_model else None
        if not (tokenizer and tokenizer.vision) and any(getattr(args, name) is not None for name in IMAGE_SETTINGS):
            warn("the --rl-image-* flags have no effect without an --hf-model that sees images")
        for name in tokenizer.vision.unused_settings if tokenizer and tokenizer.vision else ():
            if getattr(args, name) is not None:
                warn(f"--{name.replace('_', '-')} has no effect on this model's images")
        entries = read_environments(args.environment, algorithm.load(args.rl_algorithm).kind.learns_from)
        entries = open_environments(args.environment, entries, Context(tokenizer, args.seq_length or 2560, warn), False)
        total, problems = sum(entry.weight for entry in entries), _model_problems(args)
        with Scorer() as scorer:
            for entry in entries:
                agent = entry.agent
                use = f"{entry.weight / total:.0%} of the training prompts" if entry.weight else "evaluation only"
                print(one_line(f"{agent.env_id}: {type(agent).__name__}, {use}"))
                is_slow = isinstance(agent, ReasoningGymAgent)  # some tasks search for each puzzle
                prompts = _sample(agent, entry.weight > 0, args.rows if is_slow else max(args.rows, _ROWS_FOR_LENGTHS))
                _show_data(agent, prompts, tokenizer)
                if agent.rubric.rewards:
                    _show("correct", agent.rubric.describe_verifiers())
                for trial in _try_gold_answers(agent, prompts[: args.rows], scorer):
                    _show("reward", trial.summary)
                    if trial.problem:
                        problems.append(f"{agent.env_id}: {trial.problem}")
                    if trial.doubt:
                        warn(f"{agent.env_id}: {trial.doubt}")
        if problems:
            raise UserError(problems[0])


def _model_problems(args: argparse.Namespace) -> list[str]:
    """A folder with a tokenizer alone says nothing of the model."""
    if not args.hf_model:
        return []
    from megatron_rl.models.huggingface import HuggingFaceModel
    from megatron_rl.models.model_files import CONFIG, ModelFiles

    try:
        if ModelFiles(args.hf_model).base.path(CONFIG):
            HuggingFaceModel(args.hf_model, args.rl_model_family)
    except UserError as error:
        return [str(error)]
    return []


def _sample(agent: Agent, trains: bool, limit: int) -> list[Prompt]:
    if not trains:
        return agent.eval_prompts(limit)
    count = min(limit, len(agent.epoch_rows)) if isinstance(agent, DatasetAgent) and agent.training else limit
    return [agent.train_prompt(position, 0) for position in range(count)]


def _show_data(agent: Agent, prompts: Sequence[Prompt], tokenizer: Tokenizer | None) -> None:
    for name, text in agent.facts().items():
        _show(name, text)
    lengths = [len(prompt.tokens if tokenizer else agent.prompting.text(prompt.content)) for prompt in prompts]
    points = np.percentile(lengths, [0, 50, 90, 99, 100], method="inverted_cdf")
    spread = ", ".join(
        f"{name} {point}" for name, point in zip(("min", "p50", "p90", "p99", "max"), points, strict=True)
    )
    _show("lengths", f"{spread} {'tokens' if tokenizer else 'characters'}, over {len(prompts):,} prompts")
    first = min(prompts, key=lambda prompt: prompt.row)
    text = tokenizer.decode(first.tokens, special=True) if tokenizer else agent.prompting.text(first.content)
    if counts := [len(prompt.images) for prompt in prompts if prompt.images]:
        _show("images", f"{sum(counts):,} in {len(counts):,} of those prompts")
        text = re.sub(f"(?:{MARK}){{2,}}", lambda run: f"{MARK}×{run[0].count(MARK)}" if tokenizer else run[0], text)
    _show("prompt", f"of row {first.row + 1}" + ("" if tokenizer else "; pass --hf-model to see it in the template"))
    for line in (text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}…").split("\n"):
        _show("", f"| {line}")
    if isinstance(agent, SFTAgent) and tokenizer:
        for call in calls_of(agent.demonstration(first))[:_SHOWN_TURNS]:
            _show("trained", repr(tokenizer.decode(call.response_tokens, special=True)[:_SHOWN_CHARACTERS]))
    if first.gold is not None and not isinstance(agent, SFTAgent):
        _show("gold", f"{first.gold!s:.200}")


def _try_gold_answers(agent: Agent, prompts: Sequence[Prompt], scorer: Scorer) -> Iterator[Trial]:
    """Try each reward on the dataset's own answers, and on wrong ones. A judge gets one question, and no row."""
    for reward in agent.rubric.rewards.values():
        alone = Rubric({reward.name: dataclasses.replace(reward, judge=None, weight=1.0)}, {})
        routed = [prompt for prompt in prompts if reward in agent.rubric.route(prompt.source)]
        if reward.classifier is not None:
            scorer.load(alone)
            routed = routed[:_ROWS_FOR_A_CLASSIFIER]
        attempts = ([_idle_program()] if reward.runs_code else _attempts(agent, prompt) for prompt in routed)
        futures = [scorer.submit(alone, *pair) for pair in zip(routed, attempts, strict=True)]
        groups = [future.result() for future in futures]
        if reward.path != VERIFIERS["judge"]:
            yield _trial(reward, routed, groups)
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


def _attempts(agent: Agent, prompt: Prompt) -> list[Rollout]:
    """The gold answer in each usual form and as the dataset has it; then a wrong answer in each form."""
    split = agent.training or agent.held_out if isinstance(agent, DatasetAgent) else None
    as_stored = value_at(prompt.columns, split.layout.answer) if split else None
    gold = _WRONG if prompt.gold is None else prompt.gold
    texts = [*(form % (gold,) for form in _FORMS), str(gold if as_stored is None else as_stored)]
    texts = [text[-_TRIED_CHARACTERS:] for text in texts]  # a program's tests may take megabytes
    texts += [form % _WRONG for form in _FORMS]
    tokenizer = agent.prompting.tokenizer
    ids = [tokenizer.encode_piece(text, special=False) if tokenizer else list(text.encode()) for text in texts]
    return [Rollout([], tokens, finish_reason="stop", response=text) for text, tokens in zip(texts, ids, strict=True)]


def _idle_program() -> Rollout:
    return Rollout([], [], finish_reason="stop", response="pass")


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
    if reward.runs_code:  # its gold answers are tests, and no program to try
        tests = sum(len(read_tests(prompt.gold)) for prompt, _ in tried)
        idle = [prompt for prompt, group in tried if group[0].correct]
        doubt = f"a program that does nothing passes the tests of row {idle[0].row + 1}" if idle else report or None
        found = f"{name} has a sandbox, and {tests:,} tests in {len(tried)} rows"
        return Trial(f"{found}; a program that does nothing passes {len(idle)} rows", doubt)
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


def _show(name: str, text: str) -> None:
    print(f"  {name:9}{one_line(text)}", flush=True)
