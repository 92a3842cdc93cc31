"""`megatron-rl plan`: a job's memory and time, and layouts for it."""

import argparse
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from megatron_rl.config.file import CommandLine
from megatron_rl.device.gpu.datasheets import DEFAULT_GPU, GPUS
from megatron_rl.errors import UserError
from megatron_rl.rehearsal.recipes import calls_of
from megatron_rl.runtime.command import Parser, mistakes_exit_2, warn
from megatron_rl.runtime.console import one_line
from megatron_rl.runtime.launch import Launch
from megatron_rl.runtime.log import Log

_MOST_GPUS, _MOST_TOKENS, _MOST_GB = 2**17, 2**24, 10**6


def _up_to[T: (int, float)](kind: Callable[[str], T], most: int) -> Callable[[str], T]:
    def parse(text: str) -> T:
        if not 0 < (number := kind(text)) <= most:
            raise argparse.ArgumentTypeError(f"{text} is not above 0 and at most {most:,}")
        return number

    parse.__name__ = kind.__name__
    return parse


def _parse() -> tuple[argparse.Namespace, list[str]]:
    description = (
        "Show a job's memory on each GPU, its KV cache and a rough step time, from the model's config alone. FLAGS are "
        "train's, --config FILE, or a recipe script with further flags. If they give no layout, the best few are "
        "written as config files."
    )
    usage = "megatron-rl plan FLAGS --gpus N [--gpu NAME] [--json]"
    parser = Parser("megatron-rl plan", usage, description, allow_abbrev=False)
    add, gpus, tokens, gb = (
        parser.add_argument,
        _up_to(int, _MOST_GPUS),
        _up_to(int, _MOST_TOKENS),
        _up_to(float, _MOST_GB),
    )
    add("--gpus", type=gpus, required=True, metavar="N", help="in the whole job, generator ranks included")
    add("--gpu", type=str.lower, choices=GPUS, default=DEFAULT_GPU, help=f"their kind (default: {DEFAULT_GPU})")
    add("--gpu-gb", type=gb, metavar="GB", help="its memory in 10^9 bytes, if that is not the usual")
    add("--gpus-per-node", type=gpus, default=8, metavar="N", help="that NVLink joins (default: 8)")
    add("--host-gb", type=gb, default=1000.0, metavar="GB", help="a node's own memory (default: 1000)")
    add("--prompt-tokens", type=tokens, metavar="N", help="the mean, for the time (default: up to 512)")
    add("--response-tokens", type=tokens, metavar="N", help="the mean, for the time (default: half the limit)")
    add("--output", type=Path, metavar="DIR", help="for the proposed config files (default: plans)")
    add("--json", action="store_true", help="print one JSON object")
    return parser.parse_known_args()


def main() -> None:
    with mistakes_exit_2():
        args, words = _parse()
        if words and not words[0].startswith("-"):
            words = _of_a_recipe(Path(words[0]), words[1:])
        try:
            _plan(args, words)
        except UserError as error:
            raise UserError(CommandLine.read_if_sound(words).with_sources(str(error))) from error


def _of_a_recipe(script: Path, more: list[str]) -> list[str]:
    with tempfile.TemporaryDirectory() as folder, calls_of(script, more, Path(folder)) as calls:
        jobs = [call for call in calls if call.words[:1] == ["train"]]
    if len(jobs) != 1:
        raise UserError(f"{script} runs megatron-rl train {len(jobs)} times; give a script of one job, or its flags")
    os.chdir(jobs[0].folder)  # its paths start from there
    return jobs[0].words[1:]


def _plan(args: argparse.Namespace, words: list[str]) -> None:
    Launch.from_environment()  # for the variables that Megatron checks
    with Log(verbose=False):  # Megatron prints as it checks flags
        from megatron_rl.device.machine import Node
        from megatron_rl.device.patches.startup import without_a_compiler

        with without_a_compiler():
            from megatron_rl.planning import output, search
            from megatron_rl.planning.plan import Planner

        gpu = GPUS[args.gpu]._replace(memory_gb=args.gpu_gb or GPUS[args.gpu].memory_gb)
        node = Node(gpu, args.gpus_per_node, args.host_gb)
        planner = Planner.of(words, args.gpus, node, (args.prompt_tokens, args.response_tokens))
        if proposes := args.gpus > 1 and not search.has_layout(planner.flags):
            plans = search.propose(planner)
        else:
            plans = [planner.plan({})]
            planner.check_with_megatron({})
        remedies = planner.remedies(plans[0])
    for warning in dict.fromkeys([*planner.flags.notices.warnings, *plans[0].job.flags.notices.warnings]):
        warn(warning)
    if args.output and not proposes:
        warn("--output has no effect, as there is no layout to choose")
    proposed = [plan for plan in plans if plan.fits and proposes]
    files = [output.write_proposal(plan, args.output or Path("plans")) for plan in proposed]
    if args.json:
        layouts = [output.as_json(plan) | {"config": str(file)} for plan, file in zip(proposed, files, strict=True)]
        print(json.dumps(output.as_json(plans[0], remedies) | {"layouts": layouts}, indent=2))
        return
    lines = list(output.as_text(plans[0], remedies, str(planner.start)))
    if proposed:
        lines += ["", "proposed layouts, the one above first:", *map(output.proposal_line, proposed, files)]
    elif proposes:
        lines += ["", f"no layout fits {args.gpus} GPUs; the one above comes closest"]
    print(*(one_line(line) if line.startswith("model") else line for line in lines), sep="\n")
