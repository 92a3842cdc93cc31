"""Check and time GRPO on one GPU, in stages of under nine minutes, with no network. Not yet run on a GPU."""

import argparse
import dataclasses
import json
import os
import sys
import tempfile
import time
import zipfile
from pathlib import Path

from benchmarks.stages.plan import ROOT, STAGES, Plan
from benchmarks.stages.results import Results
from benchmarks.stages.supervisor import supervise
from megatron_rl.errors import UserError, suggestion
from megatron_rl.preflight.launching import interrupt_on_signals
from megatron_rl.runtime.command import Parser, mistakes_exit_2, positive

WHEELS = ROOT / ".wheels"
_CHECKS = "defaults,gradients,sampler,learning,graphs,offload,training-graphs,fp8"


def parse(words: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = Parser(
        "python -m benchmarks.stages",
        usage="%(prog)s --output-dir DIR [options] [train's flags for precision and memory]",
        description=__doc__,
        allow_abbrev=False,
    )
    parser.add_argument("--output-dir", type=Path, required=True, metavar="DIR", help="for results.json and the logs")
    parser.add_argument("--stages", default=",".join(STAGES), metavar="A,B", help="default: %(default)s")
    parser.add_argument("--checks", default=_CHECKS, metavar="A,B", help="the preflight's; default: %(default)s")
    parser.add_argument("--stage-seconds", type=positive, default=510, metavar="N", help="default: %(default)s")
    parser.add_argument("--run-seconds", type=positive, default=240, metavar="N", help="default: %(default)s")
    parser.add_argument("--rehearse", action="store_true", help="a tiny model on the CPU, with stand-ins for graphs")
    args, flags = parser.parse_known_args(words)
    args.stages = list(dict.fromkeys(args.stages.split(",")))
    for name in args.stages:
        if name not in STAGES:
            raise UserError(f"unknown stage {name!r}; {suggestion(name, STAGES)}")
    return args, flags


def install(wheels: Path, target: Path) -> None:
    """Unpacking is all that these need, and takes no pip. Without any, this Python must have everything already."""
    for wheel in sorted(wheels.glob("*.whl")):
        try:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(target)
        except zipfile.BadZipFile as error:
            raise UserError(f"cannot unpack {wheel} ({error}); run scripts/pack_wheels.sh again") from None


def _environment(packages: str, rehearses: bool) -> dict[str, str]:
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]  # TRL would take them all
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), packages, os.environ.get("PYTHONPATH")])),
        "CUDA_VISIBLE_DEVICES": "" if rehearses else first_gpu,
        "HF_HUB_OFFLINE": "1",
        "PYTHONDONTWRITEBYTECODE": "",  # or every run would compile Megatron's source again
    }


def stage_command(plan: Plan) -> list[str]:
    return [sys.executable, "-m", "benchmarks.stages.perform", json.dumps(dataclasses.asdict(plan))]


def run(words: list[str]) -> int:
    """Returns the exit status. The time to install counts towards the first stage's."""
    started, (args, flags) = time.time(), parse(words)
    output = args.output_dir.absolute()
    output.mkdir(parents=True, exist_ok=True)
    results = {name: Results(output, name) for name in args.stages}
    with tempfile.TemporaryDirectory(prefix="megatron-rl-packages-") as packages:
        install(WHEELS, Path(packages))
        env = _environment(packages, args.rehearse)
        for name in args.stages:
            with tempfile.TemporaryDirectory(prefix=f"megatron-rl-{name}-") as scratch:
                limits = started + args.stage_seconds, args.run_seconds
                plan = Plan(name, str(output), scratch, *limits, args.checks.split(","), flags, args.rehearse)
                supervise(stage_command(plan), env, plan)
            started = time.time()
    print("", *(each.summary() for each in results.values()), f"the results and logs are in {output}", sep="\n")
    return 0 if all(each.read()["outcome"] == "passed" for each in results.values()) else 1


if __name__ == "__main__":
    interrupt_on_signals()
    try:
        with mistakes_exit_2():
            sys.exit(run(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit("error: interrupted; the results and logs so far are kept")
