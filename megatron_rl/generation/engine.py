"""Megatron's dynamic inference engine as a Generator."""

import contextlib
import dataclasses
import itertools
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core.inference.config import KVCacheManagementMode
from megatron.core.inference.engines.dynamic_engine import DynamicInferenceEngine
from megatron.core.inference.inference_request import Status
from megatron.core.inference.sampling_params import SamplingParams
from megatron.core.inference.text_generation_controllers.text_generation_controller import (
    TextGenerationController,
)
from megatron.core.parallel_state import get_global_memory_buffer
from megatron.core.transformer.cuda_graphs import delete_cuda_graphs
from megatron.core.transformer.moe.router_replay import RouterReplay
from megatron.core.utils import unwrap_model

from megatron_rl.device.machine import current_device
from megatron_rl.device.offload import unified_pool
from megatron_rl.envs.images import required
from megatron_rl.envs.prompting import Tokenizer, stop_word_in, stop_word_reach
from megatron_rl.generation.graphs import Graphs
from megatron_rl.generation.group_context import GroupContext
from megatron_rl.generation.image_wrapper import ImageWrapper
from megatron_rl.generation.protocol import Request
from megatron_rl.generation.sampler import Sampler
from megatron_rl.generation.statistics import EngineStatistics
from megatron_rl.models.quantised import prepare_for_generation
from megatron_rl.rollout import Completion, Image


@dataclass(frozen=True)
class EngineSettings:
    setup: Any
    """Megatron's `InferenceSetupConfig`: the `--inference-*` flags."""
    vocab_size: int
    tokenizer: Tokenizer
    least_cache_gb: float | None = None
    """If set, the cache may shrink to this, to fit the free memory."""
    offloads_cache: bool = False
    """To plain host memory, which Megatron's flags allow only with the fixed addresses that graphs need."""
    graphs: Graphs | None = None

    @property
    def cache_stays(self) -> bool:
        return self.setup.kv_cache_management_mode == "persist" and not self.offloads_cache

    def fitted_to(self, room_gb: float) -> "EngineSettings":
        if self.least_cache_gb is None:
            return self
        room_gb -= self.setup.inference_dynamic_batching_prefix_caching_mamba_gb or 0
        size = max(self.least_cache_gb, min(room_gb, self.setup.inference_dynamic_batching_buffer_size_gb))
        return dataclasses.replace(
            self, setup=dataclasses.replace(self.setup, inference_dynamic_batching_buffer_size_gb=size)
        )

    @property
    def has_raw_logprobs(self) -> bool:
        return self.setup.inference_dynamic_batching_logprobs_mode == "raw_logprobs"


class _Controller(TextGenerationController):
    def __init__(self, wrapped_model: Any, settings: EngineSettings) -> None:
        # The engine sees no text. All it asks of a tokenizer is which tokens end a response.
        stops = sorted(settings.tokenizer.stop_tokens)
        tokenizer = SimpleNamespace(eod=stops[0] if stops else -1, generation_config={"eos_token_id": stops})
        super().__init__(wrapped_model, tokenizer)
        self._sampling = Sampler(settings.vocab_size, settings.has_raw_logprobs)


class _Engine(DynamicInferenceEngine):
    """Megatron looks for one tokenisation of each stop word, and misses it in "</answer>\\n". This reads the text."""

    def __init__(self, controller: Any, context: Any, tokenizer: Tokenizer) -> None:
        self.image_keys: dict[int, str] = {}
        super().__init__(controller=controller, context=context)
        self.stop_words: dict[int, tuple[str, ...]] = {}
        self._tokenizer = tokenizer
        self.captures = 0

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

    def _add_request(self, request: Any, **options: Any) -> Any:
        self._salt_with_images(request)
        return super()._add_request(request, **options)

    def _resalt_unprefilled_requests(self) -> None:
        """Resuming adds the waiting ones again, but not one whose first token is still on its way."""
        super()._resalt_unprefilled_requests()
        for request_id in self.requests:
            self._salt_with_images(self.get_request(request_id))

    def _salt_with_images(self, request: Any) -> None:
        """The prefix cache knows a block by its tokens, which are the same for any two images of one size."""
        key, salt = self.image_keys.get(request.request_id), request.block_hash_salt or ""
        if key and not salt.endswith(key):
            request.resalt_block_hashes(f"{salt} {key}")

    def _should_run_async_sched_overlap(self) -> bool:
        # An overlapped step renumbers the cache's rows without that of a half-read prompt, which waits for room.
        return self.context.chunked_prefill_request_id == -1 and super()._should_run_async_sched_overlap()

    def _check_stop_words_for_request_post_append(
        self, request: Any, *, record: Any, num_new_tokens: int
    ) -> tuple[bool, int, int]:
        if not num_new_tokens or not (words := self.stop_words[request.request_id]):
            return False, 0, 0
        count = stop_word_reach(words)
        tail = [token for part in record.requests for token in part.generated_tokens[-count:]][-count:]
        return stop_word_in(tail, words, self._tokenizer) is not None, 0, 0


class EngineGenerator:
    def __init__(self, model: Any, settings: EngineSettings) -> None:
        self.tokens_sampled = 0
        self.statistics = EngineStatistics(settings.setup)
        self._model, self._vision = model, settings.tokenizer.vision
        self._groups = groups = unwrap_model(model).pg_collection
        # Replicas that share experts must enter every layer together, even with nothing to do.
        self._lockstep = None
        if model.config.num_moe_experts and groups.tp.size() % groups.tp_ep.size():
            self._lockstep = dist.group.WORLD if groups.tp_ep.size() % groups.tp.size() else groups.tp_ep
        # The engine records from every router in Megatron's registry, which lists other models' too.
        routers = (getattr(module, "router_replay", None) for module in model.modules())
        RouterReplay.global_router_replay_instances[:] = filter(None, routers)
        prepare_for_generation(model)
        config = dataclasses.replace(
            settings.setup.to_inference_config(model, verbose=False),
            max_sequence_length=settings.setup.inference_max_seq_length,
            logprobs_mode="processed_logprobs",  # that is, the sampler's own
            start_suspended=True,
        )
        if settings.offloads_cache:
            config.kv_cache_management_mode = KVCacheManagementMode.OFFLOAD
        if config.unified_memory_level:
            unified_pool()
        self._graphs = settings.graphs
        with self._with_graphs():
            self._context = GroupContext(model.config, config)
            self._wrapper = ImageWrapper(model, self._context)
            controller = _Controller(self._wrapper, settings)
            self._engine = _Engine(controller, self._context, settings.tokenizer)
        self._queued: deque[list[Request]] = deque()  # groups that the engine has not seen
        self._prefilling: list[list[Request]] = []  # groups of which it has only the first request
        self._finished: list[Completion] = []  # while other replicas were waited for
        self._versions: dict[int, dict[int, int]] = {}  # by request, and by the token at which each begins
        if self._graphs is not None:
            with self.serving(0):  # captures them, which Megatron allows only until it has captured training's
                pass

    @contextlib.contextmanager
    def serving(self, policy_version: int, exactly: bool = False) -> Iterator[None]:
        self._note_version(policy_version)
        was_training = self._model.training
        RouterReplay.clear_global_router_replay_action()  # training leaves it on, and a dummy pass has no routes
        with self._with_graphs():
            self._model.eval()
            # Resuming also salts the prefix cache's keys, so no new request reuses what older weights computed.
            self._engine.resume()
            yield
            while self._any_busy(False):
                if self._engine.requests:  # a dummy pass would clear their cache
                    self._finished += self._advance()
                else:
                    self._engine.controller.dummy_forward()
            self._engine.keep_routes()
            self._engine.suspend()
            self._model.train(was_training)

    def close(self) -> None:
        """Graphs that hold NCCL's kernels would block the end of its process group."""
        if self._graphs is not None:
            delete_cuda_graphs()

    def _with_graphs(self) -> contextlib.AbstractContextManager[None]:
        return self._graphs.generating(self._model) if self._graphs else contextlib.nullcontext()

    def prepare(self, image: Image) -> Image:
        return required(self._vision).encode(image)

    def submit(self, request: Request) -> None:
        last = self._queued[-1][0] if self._queued else None
        if last and (last.prompt_tokens, last.images) == (request.prompt_tokens, request.images):
            self._queued[-1].append(request)
        else:
            self._queued.append([request])

    def step(self) -> list[Completion]:
        if self._finished:
            finished, self._finished = self._finished, []
            return finished
        self._admit()
        self._any_busy(True)
        return self._advance()

    def _advance(self) -> list[Completion]:
        result = self._engine.step_modern()
        sampled = len(result["active_request_ids"]) + len(result["finished_requests"])
        self.tokens_sampled += sampled
        self.statistics.after_step(self._engine, sampled)
        return [self._completion(request) for request in result["finished_requests"]]

    def _note_version(self, version: int) -> None:
        """For each unfinished request, the first token that these weights will sample."""
        self._policy_version, context = version, self._context
        # With asynchronous scheduling, the next logits of the running requests are computed already.
        is_ahead = self._engine.requests and self._engine.controller._async_sched_forward.is_valid
        ahead = set(context.request_ids[: context.total_request_count].tolist()) if is_ahead else set()
        for request_id, entry in self._engine.requests.items():
            count = sum(len(part.generated_tokens) for part in entry.record.requests)
            self._versions[request_id][count + (request_id in ahead)] = version
            context.siblings[request_id][1].discard(request_id)  # no new request may copy what older weights wrote

    def _any_busy(self, busy: bool) -> bool:
        if self._lockstep is None:
            return busy
        flag = torch.tensor(int(busy), device=current_device())
        dist.all_reduce(flag, dist.ReduceOp.MAX, group=self._lockstep)
        return bool(flag)

    def _admit(self) -> None:
        """Send a group's first request ahead, and the rest once its prompt is in the cache."""
        groups, self._prefilling = self._prefilling, []
        for first, *rest in groups:
            if first.id not in self._engine.requests:  # it stopped at once, and its cache went with it
                self._send_ahead(rest)
            elif self._engine.get_request(first.id).generated_tokens:
                for request in rest:
                    self._add(request)
            else:
                self._prefilling.append([first, *rest])
        taken = len(self._engine.requests) + sum(len(group) - 1 for group in self._prefilling)
        while self._queued and taken < self._context.max_requests:
            taken += len(self._queued[0])
            self._send_ahead(self._queued.popleft())

    def _send_ahead(self, group: list[Request]) -> None:
        ids = {request.id for request in group}
        self._context.siblings |= dict.fromkeys(ids, (len(group[0].prompt_tokens), ids))
        self._add(group[0])
        if len(group) > 1:
            self._prefilling.append(group)

    def _add(self, request: Request) -> None:
        params = SamplingParams(
            **dataclasses.asdict(request.sampling),
            seed=request.seed,
            num_tokens_to_generate=request.max_new_tokens,
            return_log_probs=True,
            skip_prompt_log_probs=True,
            detokenize_stop_sequence=True,  # keeps the stop token
            detokenize_generations=False,
        )
        self._engine.stop_words[request.id], self._versions[request.id] = request.stop, {0: self._policy_version}
        self._engine.image_keys[request.id] = " ".join(image.digest for image in request.images)
        self._wrapper.show(request)
        self._engine.add_request(request.id, request.prompt_tokens, params)

    def _completion(self, request: Any) -> Completion:
        del self._context.siblings[request.request_id], self._engine.stop_words[request.request_id]
        del self._engine.image_keys[request.request_id]
        self._wrapper.forget(request.request_id)
        if request.status != Status.COMPLETED:
            raise RuntimeError(f"the inference engine refused a request: {request.events}")
        if not all(map(math.isfinite, request.generated_log_probs)):
            raise RuntimeError("the policy's logits are NaN or infinite, so its weights are damaged or diverged")
        self.statistics.after_request(request)
        tokens, logprobs = request.generated_tokens, request.generated_log_probs
        reason, routes = request.finish_reason, self._routes(request)
        runs = [run for run in self._versions.pop(request.request_id).items() if run[0] < len(tokens)]
        (_, first), *later = (next(same) for _, same in itertools.groupby(runs, key=lambda run: run[1]))
        return Completion(request.request_id, tokens, logprobs, reason, first, routes, tuple(later))

    def _routes(self, request: Any) -> np.ndarray | None:
        """Each pipeline stage has recorded its own layers."""
        if not self._model.config.moe_enable_routing_replay:
            return None
        stages: list[Any] = [None] * self._groups.pp.size()
        dist.all_gather_object(stages, request.routing_indices, group=self._groups.pp)
        return np.concatenate([stage for stage in stages if stage is not None], axis=1)
