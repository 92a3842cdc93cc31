"""Train a tiny model for a few steps with TRL, then here on the same data, and compare each step's gradient norm.

Run it as: scripts/with_trl.sh .venv/bin/python -m benchmarks.parity [CASE ...]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.parity.cases import BASELINE, CASES, COMMON, STEPS, Case
from tests import launcher, tiny

TOLERANCE = 1e-4
ROOT = Path(__file__).resolve().parents[2]
# TRL finds the assistant's tokens by these marks.
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role[0] }}:{% if m.role == 'assistant' %}{% generation %}{{ m.content }}</s>"
    "{% endgeneration %}{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<s>a:{% endif %}"
)


def run_trl(root: Path, names: list[str]) -> None:
    command = [os.environ["TRL_PYTHON"], "-m", "benchmarks.parity.trl_side", root, *names]
    env = os.environ | {"TRL_EXPERIMENTAL_SILENCE": "1", "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"TRL failed:\n{done.stderr[-4000:]}")


def our_norms(case: Case, folder: Path) -> list[float]:
    data = "--rl-replay-rollouts", folder / "rollouts"
    if case.rows:
        entry = {"agent_type": "DatasetAgent", "agent_args": {"dataset": "rows.jsonl", **case.environment}}
        (folder / "env.yaml").write_text(json.dumps([entry]))
        data = "--langrl-env-config", folder / "env.yaml"
    flags = [Path(word.format(teacher=folder.parent / "teacher")) for word in case.flags.split()]
    run = launcher.train(folder / "ours", "--hf-model", folder.parent / "model", *data, COMMON, *flags)
    return [line["grad_norm"] for line in run.steps]


def largest_difference(norms: list[float], expected: list[float]) -> float:
    assert len(expected) == STEPS
    return max(abs(own / other - 1) for own, other in zip(norms, expected, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of: {'; '.join(CASES)} (default: all)")
    names = list(dict.fromkeys([BASELINE, *(parser.parse_args().cases or CASES)]))
    if unknown := [name for name in names if name not in CASES]:
        parser.error(f"there is no case {unknown[0]!r}; see --help")
    if "TRL_PYTHON" not in os.environ:
        parser.error("TRL_PYTHON is not set; run this under scripts/with_trl.sh")
    os.environ["PYTHONWARNINGS"] = "ignore"  # Megatron's, about packages that only a GPU needs
    with tempfile.TemporaryDirectory() as temporary:
        root, failed = Path(temporary), []
        for role, seed in (("model", 0), ("teacher", 1)):
            (tiny.make_model(root / role, seed=seed) / "chat_template.jinja").write_text(TEMPLATE)
        run_trl(root, names)
        results = [json.loads((root / str(number) / "norms.json").read_text()) for number in range(len(names))]
        print(f"TRL {results[0]['version']}, {STEPS} steps. The last column shows that the case's settings matter.\n")
        print("| Case | Last norm in TRL | Here | Largest relative difference | TRL's from its defaults |")
        print("|---|---|---|---|---|")
        for number, name in enumerate(names):
            case, theirs = CASES[name], results[number]["norms"]
            ours = our_norms(case, root / str(number))
            error, effect = largest_difference(ours, theirs), largest_difference(theirs, results[0]["norms"])
            is_variant = number > 0 and case.trainer == CASES[BASELINE].trainer
            cells = name, f"{theirs[-1]:.6f}", f"{ours[-1]:.6f}", f"{error:.0e}", f"{effect:.0e}" if is_variant else ""
            print(f"| {' | '.join(cells)} |", flush=True)
            if not error < TOLERANCE or (is_variant and effect < 10 * TOLERANCE):
                failed.append(name)
    if failed:
        sys.exit(
            f"the norms differ by more than {TOLERANCE:g}, or the settings change nothing, in: {'; '.join(failed)}"
        )


if __name__ == "__main__":
    main()
