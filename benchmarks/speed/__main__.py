"""`make bench`: measure this package beside its peers, and print Markdown tables. Linux only, on the CPU."""

import argparse
import dataclasses
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.speed import work
from benchmarks.speed.contest import ROOT, THREADS, Entry, Result, contest, time_to_score
from benchmarks.speed.job import Job
from benchmarks.speed.savings import SAVINGS

OURS = "megatron_rl"
# TRL recomputes activations by default, which this package does not. Without that it is faster, and larger.
TRL_AT_ITS_FASTEST = {"gradient_checkpointing": False}
GOAL, SEEDS = 0.7, (1234, 1, 2)
_SAVINGS_AT_ONCE = 4  # each holds a model and its optimizer


class Bench:
    """Each public method is a part, and yields a table's heading and then its rows."""

    def __init__(self, model: str, questions: list[str], runs: int) -> None:
        self._model, self._questions, self._runs = model, questions, runs

    def step(self) -> Iterator[Sequence[str]]:
        """A GRPO step: 4 GSM8K prompts × 8 × 64 tokens, β = 0.04; TRL without recomputation"""
        yield from self._step(Job(self._model, self._questions[:4], 64), TRL_AT_ITS_FASTEST)

    def defaults(self) -> Iterator[Sequence[str]]:
        """The step of 4 × 8 × 64 tokens; TRL recomputing activations, as by default"""
        yield from self._step(Job(self._model, self._questions[:4], 64), {})

    def long(self) -> Iterator[Sequence[str]]:
        """A GRPO step with 512-token prompts; TRL without recomputation, on micro-batches of 2"""
        prompts = work.lengthened(self._model, self._questions, 4, 512)
        # Two of these sequences have as many tokens as eight short ones.
        yield from self._step(Job(self._model, prompts, 64), TRL_AT_ITS_FASTEST | {"per_device_train_batch_size": 2})

    def sampling(self) -> Iterator[Sequence[str]]:
        """Sampling with log-probs: 8 GSM8K prompts × 8 × 32 tokens"""
        job = Job(self._model, self._questions[:8], 32, beta=0)
        entries = {
            OURS: Entry("ours", _with(job, flags="--rl-rollout-only")),
            "vLLM, eager": Entry("vllm_sampling", _with(job, enforce_eager=True), _python("VLLM")),
            "transformers": Entry("transformers_sampling", job, _python("TRL")),
        }
        results, tokens = self._contest(job, entries), len(job.prompts) * job.group * job.new_tokens
        yield "", "Time", "Tokens/s", "Ours is faster by"
        for name, result in results.items():
            yield name, str(result), f"{tokens / result.median:.0f}", _times(result.median, results[OURS].median)

    def quickstart(self) -> Iterator[Sequence[str]]:
        """From the command's start to a held-out score of 0.7 on the quickstart; TRL without recomputation"""
        example = ROOT / "examples" / "quickstart"
        subprocess.run([sys.executable, example / "make_sums.py"], check=True)
        trl = [_python("TRL"), "-m", "benchmarks.speed.trl_quickstart", work.MODEL, json.dumps(TRL_AT_ITS_FASTEST)]
        commands = {OURS: [example / "train.sh", "--rl-output-dir", ".", "--seed"], "TRL": trl}
        results = {name: Result() for name in commands}
        for seed in SEEDS[: self._runs]:
            for name, command in commands.items():
                with tempfile.TemporaryDirectory() as folder:
                    seconds, step = time_to_score([*command, str(seed)], Path(folder), "eval/sums/pass@1", GOAL)
                print(f"  {name}: {seconds:.1f} s, step {step}", file=sys.stderr)
                results[name].seconds.append(math.inf if step is None else seconds)
                results[name].facts.append({"step": "never" if step is None else step})
        yield "", "Time", "At step, by seed", "Ours is sooner by"
        for name, result in results.items():
            steps = ", ".join(str(facts["step"]) for facts in result.facts)
            yield name, str(result), steps, _times(result.median, results[OURS].median)

    def memory(self) -> Iterator[Sequence[str]]:
        """A training pass over one bin"""
        yield "Tokens", "Added memory", "For each token", "Largest tensor", "Tokens × vocabulary"
        for tokens in (1000, 3000, 10_000):
            entry = Entry("bin_memory", Job(self._model, [], 0, options={"tokens": tokens}))
            (facts,) = contest({f"{tokens} tokens": entry}, runs=1, warm_ups=0).popitem()[1].facts
            assert (facts["rl/bins"], facts["rl/computed_tokens"]) == (1, tokens)
            sizes = f"{facts['largest_tensor'] / 1e6:.0f}M", f"{tokens * work.vocabulary(self._model) / 1e6:.0f}M"
            yield f"{tokens:,}", f"{facts['added_gb']:.2f} GB", f"{facts['added_gb'] * 1e3 / tokens:.2f} MB", *sizes

    def savings(self) -> Iterator[Sequence[str]]:
        """Each saving switched off: 2 GSM8K prompts × 8 × 32 tokens, β = 0, one group with equal rewards"""
        job = Job(self._model, self._questions[:2], 32, beta=0, options={"reward": "scatter_in_one_group"})

        def without(name: str) -> Entry:  # weights that stand still give every contestant the same samples
            return Entry("ours", _with(job, flags=f"--lr 0 {SAVINGS[name].flags}", without=name))

        yield "Without", "Step", "Against all savings", "Added peak memory", "Gradient norm differs by"
        for first in range(0, len(SAVINGS), _SAVINGS_AT_ONCE):
            entries = {name: without(name) for name in list(SAVINGS)[first : first + _SAVINGS_AT_ONCE]}
            results = self._contest(job, {OURS: Entry("ours", _with(job, flags="--lr 0")), **entries})
            whole = results.pop(OURS)
            for name, result in results.items():
                added, ratio = f"{result.peak_gb - whole.peak_gb:+.1f} GB", f"{result.median / whole.median:.2f}×"
                yield name, str(result), ratio, added, _gradient_gap(result, whole)

    def _step(self, job: Job, settings: dict[str, Any]) -> Iterator[Sequence[str]]:
        entries = {OURS: Entry("ours", job), "TRL": Entry("trl_step", _with(job, **settings), _python("TRL"))}
        results = self._contest(job, entries, rate := work.MatrixRate())
        ours = results[OURS]
        assert not any(facts["rl/constant_group_share"] for facts in ours.facts)
        # Sampling, the reference, and training's forward pass, with a backward pass that costs two.
        flops, speed = 5 * work.forward_flops(job), statistics.median(rate.samples)
        yield "", "Step", "Ours is faster by", "Of the limit", "Peak memory"
        for name, result in results.items():
            share = f"{flops / speed / result.median:.0%}"
            yield name, str(result), _times(result.median, ours.median), share, f"{result.peak_gb:.2f} GB"
        yield "ours, generating alone", f"{ours.fact('time/generate'):.1f} s", "", "", ""
        yield f"limit: {flops / 1e12:.2f} TFLOP at {speed / 1e9:.0f} GFLOP/s", f"{flops / speed:.1f} s", "", "", ""

    def _contest(self, job: Job, entries: dict[str, Entry], rate: work.MatrixRate | None = None) -> dict[str, Result]:
        results = contest(entries, self._runs, between=rate.sample if rate else lambda: None)
        lengths = {name: [facts["rl/length_mean"] for facts in result.facts] for name, result in results.items()}
        assert all(length == job.new_tokens for own in lengths.values() for length in own), lengths
        return results


PARTS = [name for name in vars(Bench) if not name.startswith("_")]


def _with(job: Job, **options: object) -> Job:
    return dataclasses.replace(job, options=job.options | options)


def _python(peer: str) -> str:
    return os.environ.get(f"{peer}_PYTHON") or sys.exit(f"error: {peer}_PYTHON is not set; run `make bench`")


def _times(theirs: float, ours: float) -> str:
    return "" if theirs == ours else f"{theirs / ours:.2f}×"


def _gradient_gap(one: Result, other: Result) -> str:
    """Over the steps with equal samples: rounding that differs in generation may change a token."""
    steps = [(a, b) for a, b in zip(one.facts, other.facts, strict=True) if a["samples"] == b["samples"]]
    return f"{max(abs(a['grad_norm'] / b['grad_norm'] - 1) for a, b in steps):.0e}" if steps else "other samples"


def _table(rows: Iterable[Sequence[str]]) -> str:
    heading, *lines = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([heading, "|---" * (heading.count("|") - 1) + "|", *lines])


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--runs", type=int, default=3, help="timed turns, after one to warm up")
    parser.add_argument("--gsm8k", type=Path, help="its train.jsonl; by default it comes from the Hugging Face hub")
    args = parser.parse_args()
    print(f"{work.MODEL}, float32, {THREADS} threads", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(work.model_that_never_stops(Path(folder, "model")), work.gsm8k(args.gsm8k), args.runs)
        for part in (getattr(bench, name) for name in args.parts):
            print(f"\n## {part.__doc__}\n", flush=True)
            print(_table(part()), flush=True)


if __name__ == "__main__":
    main()
