"""`megatron-rl score`: an environment's rewards, applied to completions in a file."""

import argparse
import contextlib
import itertools
import json
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TextIO

from megatron_rl.envs import Agent, DatasetAgent
from megatron_rl.envs.config import read_environments
from megatron_rl.envs.harmony import read_written
from megatron_rl.envs.layouts import Layout, as_text, find_field, value_at
from megatron_rl.envs.prompting import Tokenizer
from megatron_rl.errors import UserError, located, suggestion
from megatron_rl.jsonl import MAX_ROW_CHARACTERS, JsonObject, read_jsonl
from megatron_rl.rewards.reward import RESERVED_ARGUMENTS
from megatron_rl.rewards.scorer import Scorer, failure_report
from megatron_rl.rollout import Prompt, Rollout
from megatron_rl.runtime.command import Parser, load_tokenizer, mistakes_exit_2, positive, warn

_OWN_FIELDS = ("completion", "finish_reason", "env_id", *RESERVED_ARGUMENTS)
_GROUPS_IN_FLIGHT, _LARGEST_GROUP = 256, 16


def _parse() -> argparse.Namespace:
    parser = Parser("megatron-rl score", description='Print one {"reward": …} line for each row, in order.')
    parser.add_argument("environment", type=Path, help="the environment file; its datasets are not opened")
    parser.add_argument("rows", type=Path, help="JSON Lines: completion, and the columns that the rewards read")
    parser.add_argument("--env-id", help="which of several environments scores the rows that have no env_id")
    parser.add_argument("--hf-model", metavar="M", help="its tokenizer gives completion_ids to rows that lack them")
    parser.add_argument("--details", action="store_true", help="also print correct, each score and any failure")
    parser.add_argument("--rl-reward-workers", type=positive, metavar="N", help="processes that run rewards")
    return parser.parse_args()


def main() -> None:
    with mistakes_exit_2():
        args, out = _parse(), sys.stdout
        with contextlib.redirect_stdout(sys.stderr):  # a reward's file may print as it is imported
            _score(args, out)


def _score(args: argparse.Namespace, out: TextIO) -> None:
    agents = {entry.agent.env_id: entry.agent for entry in read_environments(args.environment, "teacher")}
    if not any(map(Agent.can_be_scored, agents.values())):
        raise UserError(f"{args.environment}: rewards is missing; list one or more, such as [math]")
    if args.env_id is not None and args.env_id not in agents:
        raise UserError(f"{args.environment} has no environment {args.env_id!r}; {suggestion(args.env_id, agents)}")
    for env_id, agent in agents.items():
        if args.details and (doubt := agent.rubric.doubt()):
            warn(f"{env_id}: {doubt}")
    tokenizer = load_tokenizer(args.hf_model) if args.hf_model else None

    def rows() -> Iterator[tuple[Prompt, Rollout]]:
        for line, row in read_jsonl(args.rows, MAX_ROW_CHARACTERS):
            with located(f"{args.rows} line {line}"):
                pair = _prompt(_agent(agents, row, args.env_id), _without_routes(row)), _rollout(row, tokenizer)
            yield pair

    if args.rows.is_file():  # a broken row is found before anything is printed, or any judge is paid
        deque(rows(), maxlen=0)
    failures: list[str | None] = []
    unscored: list[bool] = []

    def finish(future: Future[Sequence[Rollout]]) -> None:
        for rollout in future.result():
            fields: tuple[str, ...] = ("reward", "correct", "rewards", "failure") if args.details else ("reward",)
            fields += ("logged",) if args.details and rollout.logged else ()
            print(json.dumps({name: getattr(rollout, name) for name in fields}), file=out)
            failures.append(rollout.failure)
            unscored.append(rollout.reward is None and rollout.failure is None)

    with Scorer(args.rl_reward_workers) as scorer:
        futures: deque[Future[Sequence[Rollout]]] = deque()
        loaded: set[str] = set()
        for prompt, group in itertools.groupby(rows(), key=lambda pair: pair[0]):
            rubric = agents[prompt.env_id].rubric
            if prompt.env_id not in loaded:
                scorer.load(rubric)
                loaded.add(prompt.env_id)
            for rollouts in itertools.batched((rollout for _, rollout in group), _LARGEST_GROUP):
                futures.append(scorer.submit(rubric, prompt, rollouts))
            while len(futures) > _GROUPS_IN_FLIGHT:
                finish(futures.popleft())
        while futures:
            finish(futures.popleft())
    out.flush()
    if any(unscored):
        warn(f"no reward applied to {sum(unscored)} of {len(unscored)} rows: see their gold answers and data_source")
    share, report = failure_report(failures)
    if share > 0.5:
        raise UserError(report)
    if share:
        warn(report)


def _agent(agents: dict[str, Agent], row: JsonObject, default: str | None) -> Agent:
    name = str(row.get("env_id") or default or (next(iter(agents)) if len(agents) == 1 else ""))
    if name not in agents:
        problem = f"there is no environment {name!r}" if name else "it needs an env_id, or pass --env-id"
        raise UserError(f"{problem}; {suggestion(name, agents)}")
    if not agents[name].rubric.rewards:
        raise UserError(f"environment {name} has no rewards, and its episode cannot run without a model")
    return agents[name]


def _without_routes(row: JsonObject) -> JsonObject:
    """A row made from a rollout file may bring the experts of every token. Any other row's `routes` is a column."""
    if "response_tokens" in row:
        return {name: value for name, value in row.items() if name != "routes"}
    calls = row.get("calls")
    if isinstance(calls, list) and all(isinstance(call, dict) and "response_tokens" in call for call in calls):
        return row | {"calls": list(map(_without_routes, calls))}
    return row


def _prompt(agent: Agent, row: JsonObject) -> Prompt:
    """The prompt itself may be left out, unless a classifier reads it."""
    columns = {name: value for name, value in row.items() if name.strip().casefold() not in _OWN_FIELDS}
    layout = Layout.of([columns])
    if isinstance(agent, DatasetAgent):
        prompt = find_field([columns], agent.prompt_column) if agent.prompt_column else layout.prompt
        answer = find_field([columns], agent.answer_column) if agent.answer_column else layout.answer
        layout = Layout(prompt, answer, layout.source, layout.images if agent.image_column else None)
    content = "" if value_at(columns, layout.prompt) in (None, "") else layout.content(columns)
    gold, source = layout.gold(columns), layout.data_source(columns)
    columns = {name: columns[name] for name in layout.columns(columns)}
    for reward in agent.rubric.route(source):
        reward.check_columns(columns)
        if reward.needs_gold and layout.answer is None:
            raise UserError(f"it has no gold answer, which reward {reward.name} needs; add the dataset's column for it")
        if reward.classifier is not None and not content:
            raise UserError(f"it has no prompt, which reward {reward.name} reads; add the dataset's column for it")
        reward.check_gold(gold)
    return Prompt(agent.env_id, 0, content, [], columns, gold, source)


def _rollout(row: JsonObject, tokenizer: Tokenizer | None) -> Rollout:
    completion = as_text(value_at(row, find_field([row], "completion")))
    turns: Any = None
    if isinstance(completion, list) and completion:
        turns = list(Layout(("completion",), None, None).content({"completion": completion}))
        while turns and turns[-1]["role"] != "assistant":  # what a tool said last is no answer
            turns.pop()
        for turn in (turn for turn in turns if turn["role"] == "assistant" and isinstance(turn["content"], str)):
            turn["content"] = read_written(turn["content"])
        completion = "\n".join(str(turn["content"] or "") for turn in turns)
    if not isinstance(completion, str):
        raise UserError("it has no completion; give text, or a list of messages")
    reason: Any = value_at(row, find_field([row], "finish_reason")) or "stop"
    if reason not in ("stop", "length"):
        raise UserError(f"finish_reason is {reason!r:.40}; it must be stop or length")
    tokens: Any = row.get("completion_ids")
    if tokens is None and tokenizer is not None:
        tokens = tokenizer.encode_piece(completion, special=False)
        if reason == "stop":
            tokens += sorted(tokenizer.stop_tokens)[:1]
    return Rollout([], tokens, finish_reason=reason, response=read_written(completion), turns=turns)
