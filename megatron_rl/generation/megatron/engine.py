"""Megatron's engine, with this package's cache keys and metrics, and without its work for features not in use."""

import copy
import itertools
from asyncio import Future
from collections import defaultdict

import torch
from megatron.core.inference.engines.dynamic.requests import RequestEntry, _weight_scoped_salt
from megatron.core.inference.engines.dynamic_engine import DynamicInferenceEngine
from megatron.core.inference.inference_request import DynamicInferenceEventType as Event
from megatron.core.inference.inference_request import DynamicInferenceRequest, Status
from megatron.core.inference.sampling_params import SamplingParams
from megatron.core.parallel_state import get_global_memory_buffer
from megatron.training.config.inference_config import InferenceSetupConfig
from torch import Tensor

from megatron_rl.generation.megatron.controller import Controller
from megatron_rl.generation.megatron.group_context import GroupContext
from megatron_rl.generation.protocol import Request
from megatron_rl.generation.totals import COUNTS


class _Params(SamplingParams):
    """Megatron copies these deeply for each request, though they hold only numbers."""

    def __deepcopy__(self, memo: object) -> "_Params":
        return copy.copy(self)


class Engine(DynamicInferenceEngine):
    def __init__(self, controller: Controller, context: GroupContext) -> None:
        super().__init__(controller=controller, context=context)
        self.captures = 0

    def add(self, requests: list[Request]) -> None:
        """The requests have one prompt. `add_request` would hash it for each, and copy it to the device and back."""
        prompt, hashes = torch.tensor(requests[0].prompt_tokens, dtype=torch.int64), list[int]()
        salt = _weight_scoped_salt(self._weight_epoch, None)
        for request in requests:
            added = DynamicInferenceRequest(
                request_id=request.id,
                uid=str(request.id),
                prompt_tokens=prompt,
                sampling_params=_Params(
                    temperature=request.sampling.temperature,
                    top_k=request.sampling.top_k,
                    top_p=request.sampling.top_p,
                    seed=request.seed,
                    num_tokens_to_generate=request.max_new_tokens,
                ),
                block_size_tokens=self.context.block_size_tokens,
                enable_prefix_caching=self.context.enable_prefix_caching,
                precomputed_block_hashes=hashes,
                block_hash_salt=salt,
            )
            self._admit_request(added)
            hashes, salt = added.precomputed_block_hashes, added.block_hash_salt

    def create_cuda_graphs(self, reset_context: bool = True) -> None:
        super().create_cuda_graphs(reset_context)
        self.captures += self.cuda_graph_impl == "local"
        # Training may replace Megatron's scratch buffers with larger ones, and the graphs still write to these.
        self._captured_buffers = list(get_global_memory_buffer().buffer.values()) if self.captures else []

    def keep_routes(self) -> None:
        """Megatron reads a request's routes from its cache at its end, when other weights may have rewritten it."""
        if self.context.moe_enable_routing_replay:
            for request in (entry.record[-1] for entry in self.requests.values()):
                if request.generated_tokens:
                    request.routing_indices = self._routing_from_blocks(request)

    def _add_request(self, request: DynamicInferenceRequest, **options: object) -> Future[DynamicInferenceRequest]:
        self._salt_with_images(request)
        return super()._add_request(request, **options)

    def _resalt_unprefilled_requests(self) -> None:
        """Resuming adds the waiting ones again, but not one whose first token is still on its way."""
        super()._resalt_unprefilled_requests()
        for request_id in self.requests:
            self._salt_with_images(self.get_request(request_id))

    def _salt_with_images(self, request: DynamicInferenceRequest) -> None:
        """The prefix cache knows a block by its tokens, which are the same for any two images of one size."""
        key = " ".join(image.digest for image in self.context.siblings[request.request_id].images)
        salt = request.block_hash_salt or ""
        if key and not salt.endswith(key):
            request.resalt_block_hashes(f"{salt} {key}")

    def _should_run_async_sched_overlap(self) -> bool:
        # An overlapped step renumbers the cache's rows without that of a half-read prompt, which waits for room.
        return self.context.chunked_prefill_request_id == -1 and super()._should_run_async_sched_overlap()

    def _process_request_outputs(
        self, request_ids: Tensor, finished_request_ids: Tensor, sample: Tensor, *args: object, **kwargs: object
    ) -> tuple[list[int], list[DynamicInferenceRequest], dict[int, object]]:
        """A step calls this for the requests that have finished, and then for the others, which only gain a token."""
        chosen, finished = kwargs["process_request_ids"], set(finished_request_ids.tolist())
        if chosen == finished or self.track_generated_token_events:
            return super()._process_request_outputs(request_ids, finished_request_ids, sample, *args, **kwargs)
        _, _, half_read, *_ = args
        ids, entries = request_ids.tolist(), self.requests
        for request_id, token in zip(ids, sample.tolist(), strict=True):
            if request_id not in finished and request_id != half_read:
                entries[request_id].record.requests[-1].generated_tokens.append(token)
        return [request_id for request_id in ids if request_id not in finished] if finished else ids, [], {}

    def _finalize_request(self, entry: RequestEntry) -> DynamicInferenceRequest:
        """Megatron builds a new request from the parts that evictions left, even if there is only one."""
        if len(entry.record.requests) > 1 or entry.record[0].status != Status.COMPLETED:
            return super()._finalize_request(entry)
        self.finished_request_count += 1
        return entry.record[0]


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
        totals = {name: now - then for name, now, then in zip(COUNTS, self._totals, self._taken, strict=True)}
        self._sums.clear()
        self._taken = self._totals
        return means | totals

    def _add(self, name: str, value: float, section: str = "inference") -> None:
        self._sums[f"{section}/{name}"][0] += value
        self._sums[f"{section}/{name}"][1] += 1
