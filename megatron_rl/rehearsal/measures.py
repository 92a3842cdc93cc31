"""What a rehearsal's runs wrote, held against transformers and against one another."""

import math
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

from megatron_rl.jsonl import JsonObject, read_jsonl
from megatron_rl.models.model_files import ADAPTER_CONFIG
from megatron_rl.preflight import reference
from megatron_rl.preflight.checks import Skipped, mismatch
from megatron_rl.preflight.measures import TOLERANCES, Measure
from megatron_rl.preflight.reference import DESCENT_STEP, Tensors
from megatron_rl.preflight.runs import Run, RunFailed
from megatron_rl.rehearsal import recorded

TOLERANCE = TOLERANCES["fp32"]
_ROUNDING = 1e-5
"""A tensor whose gradient is less than this share of the whole has only rounding errors, as a key's bias may."""


def lines_of(run: Run) -> list[JsonObject]:
    return [line for _, line in read_jsonl(run.folder / "metrics.jsonl")]


def _rollout_file(run: Run, done: int) -> Path:
    return run.folder / "rollouts" / f"{run.export(done + 1).name}.jsonl"


def rollouts_after(run: Run, done: int) -> list[JsonObject]:
    """Of the rollout batch that began once so many steps were done."""
    if not (rollouts := recorded.read(_rollout_file(run, done))):
        raise RunFailed(f"no rollout in {_rollout_file(run, done)} has a token to train on")
    return rollouts


def _load(export: Path, start: Path, rollouts: list[JsonObject]) -> transformers.PreTrainedModel:
    if not (export / ADAPTER_CONFIG).exists():
        return recorded.load_for(export, rollouts)
    from peft import PeftModel

    return PeftModel.from_pretrained(recorded.load_for(start, rollouts), export, is_trainable=True).get_base_model()


def sampler(run: Run, start: Path, temperature: float) -> Iterator[Measure]:
    """The first rollout batch comes from the starting weights."""
    rollouts = rollouts_after(run, 0)
    gaps = reference.logprob_gaps(recorded.load_for(start, rollouts), rollouts, temperature)
    yield from _gaps(gaps, "between the sampler and transformers")


def _gaps(gaps: torch.Tensor, between: str) -> Iterator[Measure]:
    yield Measure(f"mean log-prob gap {between}", float(gaps.mean()), at_most=TOLERANCE.logprob_mean)
    yield Measure(f"max log-prob gap {between}", float(gaps.max()), at_most=TOLERANCE.logprob_max)


def export(run: Run, start: Path, done: int, temperature: float) -> Iterator[Measure]:
    """An export gives the log-probs of the rollouts that were sampled from its weights, and the first weights do not.

    Where nothing was sampled from an export's weights, it must load, and differ from the first.
    """
    rollouts = rollouts_after(run, done)
    by_version = dict[int, list[JsonObject]]()
    for rollout in rollouts:
        if len(versions := {version for _, version in rollout["policy_versions"]}) == 1:
            by_version.setdefault(versions.pop(), []).append(rollout)
    version = max((version for version in by_version if run.export(version).exists()), default=None)
    folder = run.export(done if version is None else version)
    rollouts = recorded.shortened(rollouts, keeps_sets=False) if version is None else by_version[version]
    exported, first = _load(folder, start, rollouts), recorded.load_for(start, rollouts)
    if (start / "tokenizer.json").exists():
        transformers.AutoTokenizer.from_pretrained(folder)
    with torch.no_grad():
        now, then = (
            torch.cat([reference.logprobs(each, r, temperature) for r in rollouts]) for each in (exported, first)
        )
    if version is not None:
        gaps = reference.logprob_gaps(exported, rollouts, temperature)
        yield from _gaps(gaps, f"between the sampler and the export of step {version}")
    if any(line.get("grad_norm") for line in lines_of(run) if line["iteration"] <= (version or done)):
        change = float((now - then).abs().mean())  # or stale weights could have passed
        yield Measure(
            "mean log-prob gap between the export and the first weights", change, 1.5 * TOLERANCE.logprob_mean
        )
    elif version is None:
        raise Skipped("transformers loads it, but no step before it had a gradient")


def trainer(step: Run, other: str) -> Iterator[Measure]:
    """That run's rollouts came with the other's log-probs."""
    yield from mismatch(step, f"between the trainer and {other}", TOLERANCE)


def gradient(descent: Run, start: Path, replayed: Path, is_grpo: bool, temperature: float) -> Iterator[Measure]:
    """That run's one step is plain descent, so its export holds the gradient."""
    rollouts = recorded.read(next(replayed.iterdir()))
    after = _load(descent.export(1), start, rollouts)
    ends = {name: weight.detach().clone() for name, weight in after.named_parameters()}
    if (descent.export(1) / ADAPTER_CONFIG).exists():
        # An adapter's second factor starts at 0. Its first then has no gradient, and so is still what it was.
        model, ends = after, {name: weight for name, weight in ends.items() if "lora_B" in name}
        for name in ends:
            model.get_parameter(name).data.zero_()
    else:
        model = recorded.load_for(start, rollouts)
    model.get_input_embeddings().padding_idx = None  # transformers would keep that row's gradient at 0
    if is_grpo:
        expected = reference.gradient(model, rollouts, temperature)
    else:
        expected = reference.weighted_gradient(model, rollouts, [1.0] * len(rollouts), temperature)
    actual = reference.minus({name: model.get_parameter(name).detach() for name in ends}, ends, DESCENT_STEP)
    if not (whole := reference.norm(expected)):
        raise Skipped("the responses in each group are all the same, so the gradient is 0")
    least = _ROUNDING * whole
    # The vision tower is frozen.
    frozen = {name for name in expected if any(part in name for part in ("visual", "vision", "connector"))}
    expected = {
        name: each for name, each in expected.items() if name in actual and name not in frozen and each.norm() > least
    }
    yield from reference.compare(actual, expected, "transformers", TOLERANCE, at_least=-math.inf)


def gradient_norms(descent: Run, alone: Run) -> Iterator[Measure]:
    (own,), (expected,) = descent.metric("grad_norm"), alone.metric("grad_norm")
    error = abs(own / expected - 1) if expected else math.nan
    yield Measure("error in the gradient's norm, against one rank's", error, at_most=TOLERANCE.gradient_norm)


def same_rollouts(whole: Run, resumed: Run, done: int, fields: tuple[str, ...]) -> bool:
    first, second = ([[line[name] for name in fields] for line in run.rollouts(done + 1)] for run in (whole, resumed))
    return first == second


def resumption(whole: Run, resumed: Run, done: int, total: int, limit: float) -> Iterator[Measure]:
    """Both took the steps from `done` to `total`: the first straight on, and the second from the checkpoint."""
    if whole.export(total).exists():
        for root in sorted(whole.folder.glob("hf*")):
            before, end = (_tensors(root / whole.export(step).name) for step in (done, total))
            again = _tensors(resumed.folder / root.name / whole.export(total).name)
            step, error = (reference.norm(reference.minus(each, end)) for each in (before, again))
            whose = root.name.removeprefix("hf").strip("_").replace("_", " ") or "policy"
            name = f"the {whose}'s difference from the unbroken run, relative to those steps"
            yield Measure(name, error / step if step else math.inf if error else 0.0, at_most=limit)
    elif "grad_norm" in lines_of(whole)[-1]:
        expected, own = (run.metric("grad_norm")[-1] for run in (whole, resumed))
        error = abs(own - expected) / (expected or 1)
        yield Measure("the last gradient norm's relative difference from the unbroken run's", error, at_most=limit)


def _tensors(folder: Path) -> Tensors:
    return {name: each for file in folder.glob("*.safetensors") for name, each in load_file(file).items()}
