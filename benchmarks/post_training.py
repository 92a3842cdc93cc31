"""An SFT step beside TRL's, and the memory of the two forms of distillation.

scripts/with_trl.sh .venv/bin/python -m benchmarks.post_training --gsm8k gsm8k_train.jsonl
"""

import argparse
import itertools
import json
import os
import statistics
from pathlib import Path

from benchmarks.speed.contest import Entry, contest
from benchmarks.speed.job import Job

MODEL, TEACHER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
TURNS = [1, 1, 3, 1, 2, 1, 2, 1]
TRL = {
    "TRL, its defaults": {},
    "TRL, without recomputation or padding": {"gradient_checkpointing": False, "per_device_train_batch_size": 1},
}


def sft(rows: list[dict[str, str]], runs: int) -> None:
    """Each conversation asks one to three of the problems in turn."""
    pairs = (
        [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}] for row in rows
    )
    options = {"conversations": [list(itertools.chain(*itertools.islice(pairs, count))) for count in TURNS]}
    for name, settings in TRL.items():  # two at a time, since padded batches take most of a laptop's memory
        theirs = Entry("trl_sft", Job(MODEL, [], 0, options=options | {"settings": settings}), os.environ["TRL_PYTHON"])
        results = contest({"ours": Entry("ours_sft", Job(MODEL, [], 0, options=options)), name: theirs}, runs)
        assert results["ours"].fact("rl/turns_mean") == statistics.mean(TURNS), "a conversation is too long for a bin"
        for who, result in results.items():
            print(f"{who}: {result}, {result.peak_gb:.1f} GB, loss {result.fact('sft/loss'):.4f}")
        print(f"ours computes {results['ours'].fact('rl/computed_tokens'):.0f} tokens")
        print(f"{results[name].median / results['ours'].median:.2f} times as fast as {name}", flush=True)


def distillation(rows: list[dict[str, str]], runs: int) -> None:
    prompts, peaks = [row["question"] for row in rows[:16]], {}
    for form in ("sampled", "full"):
        flags = f"--rl-algorithm distill --rl-teacher-model {TEACHER} --rl-distill-loss {form}"
        job = Job(MODEL, prompts, new_tokens=128, group=1, beta=0, options={"flags": flags})
        result = contest({form: Entry("ours", job)}, runs)[form]
        peaks[form] = result.fact("memory/peak_gb")
        print(f"{form}: {result}, peak of the training process {peaks[form]:.2f} GB", flush=True)
    print(f"the whole vocabulary takes {peaks['full'] / peaks['sampled']:.2f} times the memory")


def main() -> None:
    parts = {"sft": sft, "distillation": distillation}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gsm8k", type=Path, required=True, help="JSON Lines with question and answer")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    rows = [json.loads(line) for line in args.gsm8k.read_text().splitlines()]
    for name in args.parts:
        parts[name](rows, args.runs)


if __name__ == "__main__":
    main()
