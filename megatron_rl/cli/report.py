"""`megatron-rl report`: runs, as one HTML page."""

import argparse
import re
from pathlib import Path

from megatron_rl.errors import UserError
from megatron_rl.report.groups import Limits
from megatron_rl.report.page import describe_run, render, run_names
from megatron_rl.runtime.command import Parser, mistakes_exit_2, positive
from megatron_rl.runtime.console import one_line
from megatron_rl.storage.files import write_atomically
from megatron_rl.storage.lines import ALL_STEPS

_LIMITS = {
    "points": "points on a curve; beyond that, neighbouring steps merge",
    "files": "rollout batches of each run, and as many evaluations, evenly spaced",
    "groups": "groups from each of those",
    "responses": "responses of each group",
    "characters": "characters of each prompt and response",
}


def _steps(text: str) -> range:
    if found := re.fullmatch(r"(\d+)|(\d*):(\d*)", text):
        first, last = found[1] or found[2], found[1] or found[3]
        if steps := ALL_STEPS[int(first or 0) : int(last) + 1 if last else None]:
            return steps
    raise argparse.ArgumentTypeError(f"{text!r} is not a step or a range such as 100:200, 100: or :200")


def _parse() -> argparse.Namespace:
    description = "Write one self-contained HTML page: curves, time, groups and the usual failures."
    parser = Parser("megatron-rl report", description=description)
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="a run's --rl-output-dir; it may be running")
    parser.add_argument("--output", type=Path, default="report.html", metavar="FILE", help="(default: report.html)")
    parser.add_argument("--steps", type=_steps, default=ALL_STEPS, metavar="FIRST:LAST", help="only these steps")
    for name, text in _LIMITS.items():
        default = getattr(Limits, name)
        parser.add_argument(
            f"--{name}", type=positive, default=default, metavar="N", help=f"{text} (default: {default})"
        )
    return parser.parse_args()


def main() -> None:
    with mistakes_exit_2():
        args = _parse()
        if args.output.suffix.lower() not in (".html", ".htm"):  # or a slip could replace one of a run's files
            raise UserError(f"--output {args.output} is not an HTML file; give a name that ends in .html")
        limits = Limits(args.steps, **{name: getattr(args, name) for name in _LIMITS})
        runs = [describe_run(*run, limits) for run in zip(args.runs, run_names(args.runs), strict=True)]
        page = render(runs).encode()
        try:
            write_atomically(args.output, page)
        except OSError as error:
            raise UserError(f"cannot write {args.output}: {error.strerror}; choose another --output") from None
        for run in runs:
            for finding in run["findings"]:
                print(one_line(f"{run['name']}: {finding['message']}"))
        print(one_line(f"wrote {args.output} ({len(page) / 1e6:.1f} MB)"))
