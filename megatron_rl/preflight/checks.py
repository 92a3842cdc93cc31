"""The checks. Each gives its measures, or raises `Skipped`."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from megatron_rl.device import machine
from megatron_rl.device.gpu import transformer_engine
from megatron_rl.preflight import reference, workload
from megatron_rl.preflight.families import FAMILIES
from megatron_rl.preflight.layout import FP8, GENERATION, GRAPHS, SEPARATE_MODEL, Layout
from megatron_rl.preflight.measures import TOLERANCES, TOLERANCES_WITH_EXPERTS, Measure, Tolerance
from megatron_rl.preflight.reference import DESCENT, DESCENT_STEP, Tensors, compare
from megatron_rl.preflight.runs import Run, Runs

STEPS = 5
_COMMON = "--lr-decay-style constant --weight-decay 0 --grpo-iterations 1 --distributed-timeout-minutes 5"
_FP8 = Layout.of("--fp8-format hybrid --fp8-recipe tensorwise --fp8-param-gather --use-distributed-optimizer")
_GRAPHS = Layout.of("--cuda-graph-impl local")
_EAGER = Layout.of("--cuda-graph-impl none")
_OFFLOAD = Layout.of(
    "--rl-kv-cache-management-mode offload --rl-offload-optimizer-during-inference --rl-offload-inference-model-weights"
)
_LEAST_FP8_ERROR = 0.02


class Skipped(Exception):
    pass


@dataclass(frozen=True)
class Machine:
    """What the checks may ask of it. Each lack is a reason to skip, or None."""

    has_gpu: bool
    graphs_lack: str | None
    transformer_engine_lack: str | None
    fp8_lack: Callable[[str], str | None]
    """For a recipe."""

    @classmethod
    def here(cls) -> "Machine":
        lacks = _reason(machine.gpu_lack()), _reason(transformer_engine.lack())
        return cls(machine.has_gpu(), *lacks, lambda recipe: _reason(transformer_engine.fp8_lack(recipe)))


def _reason(lack: str | None) -> str | None:
    """The user has typed no flag to remove."""
    return lack and lack.removesuffix("; remove it")


class Inputs:
    """What all runs share. Each is written when it is first needed."""

    def __init__(self, folder: Path, size: workload.Size, ranks: int) -> None:
        self._folder, self.size, self.ranks = folder, size, ranks
        self.prompts = -(-8 // ranks) * ranks

    @functools.cached_property
    def model(self) -> Path:
        return workload.write_model(self._folder / "model", self.size)

    @functools.cached_property
    def task(self) -> Path:
        return workload.write_task(self._folder, self.size)

    @functools.cached_property
    def rollouts(self) -> Path:
        lengths = workload.uneven_lengths(self.size, self.prompts)
        return workload.write_rollouts(self._folder / "rollouts", self.size, lengths, rollout_batches=3)


@dataclass
class Checks:
    inputs: Inputs
    runs: Runs
    machine: Machine
    layout: Layout
    """With `--transformer-impl`."""
    fp8_with_graphs: bool

    def defaults(self) -> Iterator[Measure]:
        """The one run that says nothing about graphs, so that `train` chooses as it would for a user."""
        run = self._live("defaults", self._plain.without(GRAPHS))
        yield from self._agreement(run, self._tolerance())
        yield _learned(run)

    def gradients(self) -> Iterator[Measure]:
        run = self._descent("gradients", self._plain)
        expected = reference.gradient(reference.load(self.inputs.model), run.rollouts(1))
        yield from compare(self._gradient_of(run), expected, "transformers", self._tolerance())

    def sampler(self) -> Iterator[Measure]:
        yield from self._agreement(self._live("eager", self._plain), self._tolerance())

    def learning(self) -> Iterator[Measure]:
        yield _learned(self._live("eager", self._plain))

    def refit(self) -> Iterator[Measure]:
        run = self._live("refit", self._separate | Layout({"--rl-verify-model-weights-swap": []}))
        yield Measure("separate models", "refit verified" in run.output, at_least=1)
        yield from self._agreement(run, self._tolerance())

    def graphs(self) -> Iterator[Measure]:
        run, tolerance = self._live("graphs", self._plain | self._graphs), self._tolerance()
        yield from self._replayed(run)
        yield from self._agreement(run, tolerance)
        # The two runs sample other tokens, so each engine is held against the trainer on its own.
        gaps = [_largest(each, "rl/logprob_mismatch_mean") for each in (run, self._live("eager", self._plain))]
        ratio = gaps[0] / max(gaps[1], TOLERANCES["fp32"].logprob_mean)
        yield Measure("mean gap to the trainer, over the eager engine's", ratio, at_most=3)

    def training_graphs(self) -> Iterator[Measure]:
        run = self._live("training-graphs", self._plain | self._graphs | Layout.of("--rl-training-cuda-graphs"))
        yield from self._replayed(run)
        yield from self._agreement(run, self._tolerance())
        yield _learned(run)

    def offload(self) -> Iterator[Measure]:
        run = self._live("offload", self._separate | _OFFLOAD)
        yield from self._agreement(run, self._tolerance())
        yield _learned(run)

    def fp8(self) -> Iterator[Measure]:
        layout, tolerance = self._fp8, self._tolerance("fp8")
        # Delayed scaling casts new weights by the old ones' scale, which would clip so large a step.
        is_delayed = layout.value("--fp8-recipe", "delayed") == "delayed"
        quantised = self._descent("fp8-gradients", layout.without("fp8-param-gather") if is_delayed else layout)
        gradients = map(self._gradient_of, (quantised, self._descent("gradients", self._plain)))
        yield from compare(next(gradients), next(gradients), self._precision, tolerance, at_least=_LEAST_FP8_ERROR)
        has_graphs = self.fp8_with_graphs and not self.machine.graphs_lack
        run = self._live("fp8", layout | self._graphs if has_graphs else layout)
        if has_graphs:
            yield from self._replayed(run)
        yield from self._agreement(run, tolerance)
        yield _learned(run)

    def resume(self) -> Iterator[Measure]:
        """The third step is taken twice: straight on, and from the second step's checkpoint."""
        is_fp8 = bool(self.layout.only(FP8))
        flags = (*self._replaying(self._fp8 if is_fp8 else self._plain), f"--train-iters 3 --lr {self._lr}")
        whole = self.runs.train("whole", *flags, "--save-interval 2 --rl-export-hf-interval 2")
        resumed = self.runs.train("resumed", *flags, "--ckpt-step 2 --load", whole.folder / "checkpoints")
        yield Measure("steps after the checkpoint", len(resumed.metric("grad_norm")), at_least=1, at_most=1)
        end = reference.weights(whole.export(3))
        step = reference.norm(reference.minus(end, reference.weights(whole.export(2))))
        error = reference.norm(reference.minus(reference.weights(resumed.export(3)), end))
        limit = self._tolerance("fp8" if is_fp8 else None).resume
        yield Measure("difference in that step, relative to it", error / step if step else float("nan"), at_most=limit)

    @property
    def _plain(self) -> Layout:
        if self._has_transformer_engine and (lack := self.machine.transformer_engine_lack):
            raise Skipped(f"Transformer Engine {lack}")
        return self.layout.without(FP8, GRAPHS) | _EAGER

    @property
    def _has_transformer_engine(self) -> bool:
        return self.layout.value("--transformer-impl", "") == "transformer_engine"

    @property
    def _graphs(self) -> Layout:
        if self.machine.graphs_lack:
            raise Skipped(f"--cuda-graph-impl {self.machine.graphs_lack}")
        return _GRAPHS | self.layout.only(GRAPHS)

    @property
    def _fp8(self) -> Layout:
        own = self.layout.only(FP8)
        flags = _FP8.only("format") | own if own else _FP8
        if lack := self.machine.fp8_lack(flags.value("--fp8-recipe", "delayed")):
            raise Skipped(f"FP8 {lack}")
        if not self._has_transformer_engine:
            raise Skipped("FP8 needs --transformer-impl transformer_engine")
        return self._plain | flags

    @property
    def _separate(self) -> Layout:
        """The user's layout for generation, or else one that cuts the weights otherwise than training's if it can."""
        if self.layout.only(SEPARATE_MODEL):
            return self._plain
        tensor, stages = (self.layout.count(f"--{kind}-model-parallel-size") for kind in ("tensor", "pipeline"))
        can_cut = tensor == 1 and self.inputs.ranks % (2 * stages) == 0 and not self.inputs.size.experts
        return self._plain | Layout.of(f"--rl-inference-tensor-model-parallel-size {2 if can_cut else 1}")

    @property
    def _precision(self) -> str:
        return "bf16" if self.machine.has_gpu or "--bf16" in self.layout.flags else "fp32"

    @property
    def _lr(self) -> float:
        """Adam moves every weight by about this, so its effect grows with the hidden size and the depth."""
        size = self.inputs.size
        return 0.1 * FAMILIES[size.family].rate / (size.hidden * size.layers**0.5)

    def _tolerance(self, precision: str | None = None) -> Tolerance:
        return (TOLERANCES_WITH_EXPERTS if self.inputs.size.experts else TOLERANCES)[precision or self._precision]

    def _flags(self, layout: Layout) -> tuple[str | Path | list[str], ...]:
        """A bin is too small for the largest group, and its size suits any context-parallel size."""
        unit = 2 * layout.count("--context-parallel-size")
        length = -(-3 * self.inputs.size.longest // unit) * unit
        return "--hf-model", self.inputs.model, f"--seq-length {length}", _COMMON, layout.words()

    def _replaying(self, layout: Layout) -> tuple[str | Path | list[str], ...]:
        return *self._flags(layout.without(GENERATION)), "--grpo-kl-beta 0 --rl-replay-rollouts", self.inputs.rollouts

    def _descent(self, name: str, layout: Layout) -> Run:
        return self.runs.train(name, *self._replaying(layout), DESCENT)

    def _gradient_of(self, run: Run) -> Tensors:
        return reference.minus(reference.weights(self.inputs.model), reference.weights(run.export(1)), DESCENT_STEP)

    def _live(self, name: str, layout: Layout) -> Run:
        """The KL term has the trainer score every token, even once a group's rewards are all the same."""
        inputs = self.inputs
        return self.runs.train(
            name,
            *self._flags(layout),
            f"--train-iters {STEPS} --lr {self._lr} --grpo-kl-beta 0.001 --rl-export-hf-interval {STEPS - 1}",
            f"--grpo-prompts-per-step {inputs.prompts} --rl-max-new-tokens {inputs.size.new_tokens}",
            "--grpo-group-size 8 --rl-reward-workers 1 --no-save-optim --langrl-env-config",
            inputs.task,
        )

    def _replayed(self, run: Run) -> Iterator[Measure]:
        """Steps that read a prompt may run eagerly."""
        share = float(np.min(run.metric("inference/graph_step_share")))
        yield Measure("least share of engine steps on graphs", share, at_least=0.5)
        first, *_, last = run.metric("inference/graph_captures")
        yield Measure("captures in the first step", first, at_least=1)
        stays = self.layout.only("kv-cache-management-mode").words()[1:] in ([], ["persist"])
        if stays and "the KV cache is freed" not in run.output:  # a small GPU's default; a moved cache ends them
            yield Measure("captures after it", last - first, at_most=0)

    def _agreement(self, run: Run, tolerance: Tolerance) -> Iterator[Measure]:
        """The sampler's log-probs of its own tokens: the trainer's at every step, and transformers' at the last."""
        yield from mismatch(run, "to the trainer", tolerance)
        rollouts = run.rollouts(STEPS)
        rollouts = rollouts[:: len(rollouts) // 16]
        now, stale = (
            float(reference.logprob_gaps(reference.load(folder), rollouts).mean())
            for folder in (run.export(STEPS - 1), self.inputs.model)
        )
        yield Measure("mean gap to transformers on the updated weights", now, at_most=tolerance.logprob_mean)
        # Or stale weights could have passed.
        yield Measure("mean gap to transformers on the first weights", stale, at_least=1.5 * tolerance.logprob_mean)


def mismatch(run: Run, between: str, tolerance: Tolerance) -> Iterator[Measure]:
    """How far the trainer's log-probs were from those that came with the rollouts, in the worst step."""
    for name, limit in (("mean", tolerance.logprob_mean), ("max", tolerance.logprob_max)):
        yield Measure(f"{name} log-prob gap {between}", _largest(run, f"rl/logprob_mismatch_{name}"), at_most=limit)


def _largest(run: Run, metric: str) -> float:
    return float(np.max(run.metric(metric)))  # Python's `max` can pass over a NaN


def _learned(run: Run) -> Measure:
    first, *_, last = run.metric("rl/reward_mean")
    share = (last - first) / max(1 - first, 1e-9)
    return Measure(f"reward from {first:.2f} to {last:.2f}, as a share of the way to 1", share, at_least=0.5)


CHECKS: dict[str, Callable[[Checks], Iterator[Measure]]] = {
    "defaults": Checks.defaults,
    "gradients": Checks.gradients,
    "sampler": Checks.sampler,
    "learning": Checks.learning,
    "refit": Checks.refit,
    "graphs": Checks.graphs,
    "fp8": Checks.fp8,
    "resume": Checks.resume,
    "offload": Checks.offload,
    "training-graphs": Checks.training_graphs,
}
