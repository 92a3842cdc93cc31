"""`megatron-rl preflight`. torch is imported late, so that a missing package can be named."""

import argparse
import importlib.util
import os
import sys
import time
from pathlib import Path

from megatron_rl.errors import UserError
from megatron_rl.preflight.families import FAMILIES
from megatron_rl.preflight.launching import RUN_SECONDS, Processes, interrupt_on_signals
from megatron_rl.runtime.command import Parser, mistakes_exit_2, positive
from megatron_rl.runtime.launch import check_megatron_version

_CHECKS = "gradients,sampler,learning,refit,graphs,fp8,resume"
# The toy task needs none of the packages for maths or for the Hub's datasets.
_MODULES = "megatron torch transformers einops filelock httpx numpy pyarrow pydantic safetensors tensorboard yaml"
_PACKAGES = {"megatron": "megatron-core", "yaml": "pyyaml"}


def check_packages() -> None:
    if missing := [_PACKAGES.get(name, name) for name in _MODULES.split() if importlib.util.find_spec(name) is None]:
        raise UserError(f"{sys.executable} lacks {', '.join(missing)}; install them, or put them on PYTHONPATH")
    check_megatron_version()


def new_folder(name: str) -> Path:
    return Path(f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")


def _parse() -> tuple[argparse.Namespace, list[str]]:
    parser = Parser(
        "megatron-rl preflight",
        usage="%(prog)s [options] [train's flags for layout, precision and memory]",
        description="Train a random model in this launch's layout, and hold the results against transformers.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--checks",
        default=_CHECKS,
        metavar="A,B",
        help=f"default: {_CHECKS}; there are also defaults, offload and training-graphs",
    )
    parser.add_argument("--allow-skips", action="store_true", help="what the machine lacks is no failure")
    parser.add_argument("--both-layers", action="store_true", help="check Transformer Engine's and the local layers")
    parser.add_argument("--family", choices=FAMILIES, default="qwen3", help="whose kinds of layer the model has")
    parser.add_argument("--size", choices=["0.6b", "narrow", "tiny"], default="0.6b", help="the last two suit a CPU")
    parser.add_argument("--output-dir", type=Path, metavar="DIR", help="shared by all nodes (default: new, in runs/)")
    parser.add_argument(
        "--run-seconds", type=positive, default=RUN_SECONDS, metavar="N", help="a run that takes longer is killed"
    )
    return parser.parse_known_args()


def main() -> None:
    with mistakes_exit_2():
        args, flags = _parse()
        check_packages()
        interrupt_on_signals()
        processes = Processes(args.run_seconds)
        if processes.rank > 0:
            sys.exit(processes.follow())
    status = 1
    try:
        with mistakes_exit_2():
            status = _lead(args, flags, processes)
    except SystemExit:
        status = 2
    finally:
        processes.dismiss(status)
    sys.exit(status)


def _lead(args: argparse.Namespace, flags: list[str], processes: Processes) -> int:
    from megatron_rl.device.machine import describe
    from megatron_rl.preflight.checks import Machine
    from megatron_rl.preflight.report import Plan, make_checks, report

    folder = (args.output_dir or new_folder("preflight")).absolute()
    plan = Plan(folder, args.checks.split(","), args.size, flags, args.both_layers, args.family)
    print(f"{processes.ranks} × {describe()}; the runs are in {folder}", flush=True)
    return report(make_checks(plan, Machine.here(), processes.launch, processes.ranks), args.allow_skips)
