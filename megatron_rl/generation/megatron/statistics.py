"""How full the engine is, and what its tracking and logging flags measure, over a rollout batch."""

import itertools
from collections import defaultdict

from megatron.core.inference.inference_request import DynamicInferenceEventType as Event
from megatron.core.inference.inference_request import DynamicInferenceRequest
from megatron.training.config.inference_config import InferenceSetupConfig

from megatron_rl.generation.megatron.engine import Engine

TOTALS = ("inference/evictions", "inference/tokens_read_again")
"""These are sums over a rollout batch and its replicas. All others are means."""


class EngineStatistics:
    """Megatron would send each engine step to W&B as a step of its own, after which W&B drops training's."""

    def __init__(self, setup: InferenceSetupConfig) -> None:
        self._setup = setup
        self._sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0])
        self._totals = self._taken = (0, 0)

    def after_step(self, engine: Engine, sampled: int) -> None:
        self._add("engine_utilisation", sampled / engine.context.max_requests, "throughput")
        self._totals = engine.evicted_request_count, engine.context.tokens_read_again
        if engine.captures:
            self._add("graph_step_share", engine.context.using_cuda_graph_this_step())
            self._sums["inference/graph_captures"] = [engine.captures, 1]
        interval = self._setup.inference_logging_step_interval or 1
        if self._setup.inference_wandb_logging and engine.context.step_count % interval == 0:
            self._add("waiting_queue_len", len(engine.waiting_request_ids))
            for name, value in engine.context.get_kvcache_utilization_stats().items():
                self._add(name, value * (100 if "utilization" in name else 1))  # in percent, as Megatron logs it

    def after_request(self, request: DynamicInferenceRequest) -> None:
        if self._setup.inference_dynamic_batching_track_paused_request_events:
            self._add("pauses_per_request", sum(event.type == Event.PAUSE for event in request.events))
        if self._setup.inference_dynamic_batching_track_generated_token_events:
            times = [event.timestamp for event in request.events if event.type == Event.GENERATED_TOKEN]
            if times:
                self._add("time_to_first_token_s", times[0] - request.events[0].timestamp)
            for before, after in itertools.pairwise(times):
                self._add("time_per_token_s", after - before)

    def take(self) -> dict[str, float]:
        means = {name: total / count for name, (total, count) in self._sums.items()}
        if utilisation := self._sums.get("throughput/engine_utilisation"):
            means["throughput/engine_steps"] = utilisation[1]
        totals = {name: now - then for name, now, then in zip(TOTALS, self._totals, self._taken, strict=True)}
        self._sums.clear()
        self._taken = self._totals
        return means | totals

    def _add(self, name: str, value: float, section: str = "inference") -> None:
        self._sums[f"{section}/{name}"][0] += value
        self._sums[f"{section}/{name}"][1] += 1
