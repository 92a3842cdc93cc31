"""`megatron-rl check`: what an environment file will give a run, without starting Megatron."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from megatron_rl.calls import calls_of
from megatron_rl.config import algorithm
from megatron_rl.config.options import IMAGE_SETTINGS, IMAGES, add_table
from megatron_rl.envs import Agent, SFTAgent
from megatron_rl.envs.agent import Context
from megatron_rl.envs.config import open_environments, read_environments
from megatron_rl.envs.images import MARK
from megatron_rl.envs.prompting import Tokenizer
from megatron_rl.envs.reasoning_gym import ReasoningGymAgent
from megatron_rl.errors import UserError
from megatron_rl.preflight.gold import sample_prompts, try_gold_answers
from megatron_rl.rewards.scorer import Scorer
from megatron_rl.rollout import Prompt
from megatron_rl.runtime.command import Parser, load_tokenizer, mistakes_exit_2, positive, warn
from megatron_rl.runtime.console import one_line

_ROWS_FOR_LENGTHS, _SHOWN_TURNS, _SHOWN_CHARACTERS = 2000, 10, 2000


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
                rows = args.rows if is_slow else max(args.rows, _ROWS_FOR_LENGTHS)
                prompts = sample_prompts(agent, entry.weight > 0, rows)
                _show_data(agent, prompts, tokenizer)
                if agent.rubric.rewards:
                    _show("correct", agent.rubric.describe_verifiers())
                for trial in try_gold_answers(agent, prompts[: args.rows], scorer):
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


def _show(name: str, text: str) -> None:
    print(f"  {name:9}{one_line(text)}", flush=True)
