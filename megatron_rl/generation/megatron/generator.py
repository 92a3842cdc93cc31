"""Megatron's dynamic inference engine as a Generator."""

import contextlib
import dataclasses
import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch.distributed as dist
from megatron.core.inference.config import KVCacheManagementMode
from megatron.core.inference.inference_request import DynamicInferenceRequest, Status
from megatron.core.inference.model_inference_wrappers.gpt.gpt_inference_wrapper import GPTInferenceWrapper
from megatron.core.transformer import MegatronModule
from megatron.core.transformer.cuda_graphs import delete_cuda_graphs
from megatron.core.transformer.moe.router_replay import RouterReplay
from megatron.core.utils import unwrap_model
from megatron.training.config.inference_config import InferenceSetupConfig

from megatron_rl.device.offload import unified_pool
from megatron_rl.device.patches.fp8 import prepare_for_generation
from megatron_rl.device.patches.generation import WholeSequences, record_routes_only_of
from megatron_rl.envs.images import required
from megatron_rl.envs.prompting import Tokenizer
from megatron_rl.generation.megatron.controller import Controller, ImageWrapper
from megatron_rl.generation.megatron.engine import Engine, EngineStatistics
from megatron_rl.generation.megatron.graphs import Graphs
from megatron_rl.generation.megatron.group_context import GroupContext, Siblings
from megatron_rl.generation.megatron.host_groups import Lockstep, StepSizes, on_host
from megatron_rl.generation.megatron.recurrent_states import PromptState, state_config
from megatron_rl.generation.protocol import Request
from megatron_rl.rollout import Completion, Image, image_places


@dataclass(frozen=True)
class EngineSettings:
    setup: InferenceSetupConfig
    """The `--inference-*` flags."""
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


class EngineGenerator:
    def __init__(self, model: MegatronModule, settings: EngineSettings) -> None:
        self._statistics = EngineStatistics(settings.setup)
        self._model, self._vision = model, settings.tokenizer.vision
        groups, has_experts = unwrap_model(model).pg_collection, bool(model.config.num_moe_experts)
        self._lockstep = Lockstep(groups, has_experts)
        self._stages = on_host(groups.pp) if model.config.moe_enable_routing_replay else None
        record_routes_only_of(model)
        prepare_for_generation(model)
        config = dataclasses.replace(
            settings.setup.to_inference_config(model, verbose=False),
            max_sequence_length=settings.setup.inference_max_seq_length,
            start_suspended=True,
        )
        if model.config.linear_attention_freq:
            config.mamba_inference_state_config = state_config(unwrap_model(model), settings.setup)
        if settings.offloads_cache:
            config.kv_cache_management_mode = KVCacheManagementMode.OFFLOAD
        if config.unified_memory_level:
            unified_pool()
        self._graphs, self._whole_sequences = settings.graphs, WholeSequences(model)
        is_raw = settings.setup.inference_dynamic_batching_logprobs_mode == "raw_logprobs"
        with self._set_for_generation():
            self._context = GroupContext(model.config, config)
            wrapper = ImageWrapper(model, self._context) if self._vision else GPTInferenceWrapper(model, self._context)
            self._controller = Controller(wrapper, settings.tokenizer, settings.vocab_size, is_raw)
            self._engine = Engine(self._controller, self._context)
        if has_experts and self._graphs is not None:
            self._context.set_ep_zmq_communicator(StepSizes(on_host(groups.ep)))
        self._queued: deque[list[Request]] = deque()  # groups that the engine has not seen
        self._prefilling: list[list[Request]] = []  # groups of which it has only the first request
        self._finished: list[Completion] = []  # while other replicas were waited for
        if self._graphs is not None:
            with self.serving(0):  # captures them, which Megatron allows only until it has captured training's
                pass

    @property
    def tokens_sampled(self) -> int:
        return self._controller.tokens_sampled

    def take_metrics(self) -> dict[str, float]:
        return self._statistics.take()

    @contextlib.contextmanager
    def serving(self, policy_version: int, exactly: bool = False) -> Iterator[None]:
        self._note_version(policy_version)
        was_training = self._model.training
        RouterReplay.clear_global_router_replay_action()  # training leaves it on, and a dummy pass has no routes
        with self._set_for_generation():
            self._model.eval()
            # Resuming also salts the prefix cache's keys, so no new request reuses what older weights computed.
            self._engine.resume()
            try:
                yield
            except BaseException:  # the run may still save, for which the optimizer needs its memory back
                self._context.deallocate_inference_state_buffers()
                raise
            while self._lockstep.goes_on(is_busy=False):
                if self._engine.requests:  # a dummy pass would clear their cache
                    self._finished += self._advance()
                else:
                    self._controller.dummy_forward()
            self._engine.keep_routes()
            self._engine.suspend()
            self._model.train(was_training)

    def close(self) -> None:
        """Graphs that hold NCCL's kernels would block the end of its process group."""
        if self._graphs is not None and not isinstance(sys.exception(), Exception):  # after a failure this may hang
            delete_cuda_graphs()

    @contextlib.contextmanager
    def _set_for_generation(self) -> Iterator[None]:
        with_graphs = self._graphs.generating(self._model) if self._graphs else contextlib.nullcontext()
        with self._whole_sequences.generating(), with_graphs:
            yield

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
        self._lockstep.goes_on(is_busy=True)
        return self._advance()

    @property
    def is_in_lockstep(self) -> bool:
        return self._lockstep.has_partners

    def rest(self) -> bool:
        if is_needed := self._lockstep.is_needed():
            self._controller.dummy_forward()
        return is_needed

    def _advance(self) -> list[Completion]:
        before = self.tokens_sampled
        finished = self._engine.step_modern()["finished_requests"]
        self._statistics.after_step(self._engine, self.tokens_sampled - before)
        return list(map(self._completion, finished, self._routes(finished)))

    def _note_version(self, version: int) -> None:
        """For each unfinished request, the first token that these weights will sample."""
        self._policy_version, ahead = version, self._controller.requests_ahead()
        for request_id, response in self._controller.responses.items():
            response.versions[len(response.tokens) + (request_id in ahead)] = version
            self._context.siblings[request_id].forget_donors()  # no new request may copy what older weights wrote

    def _admit(self) -> None:
        """Send a group's first request ahead, and the rest once its prompt is in the cache."""
        groups, self._prefilling = self._prefilling, []
        for first, *rest in groups:
            if first.id not in self._engine.requests:  # it stopped at once, and its cache went with it
                self._send_ahead(rest)
            elif not self._engine.get_request(first.id).remaining_prompt_length:
                self._add(rest)
            else:
                self._prefilling.append([first, *rest])
        taken = len(self._engine.requests) + sum(len(group) - 1 for group in self._prefilling)
        while self._queued and taken < self._context.max_requests:
            taken += len(self._queued[0])
            self._send_ahead(self._queued.popleft())

    def _send_ahead(self, group: list[Request]) -> None:
        prompt, images = group[0].prompt_tokens, group[0].images
        places, state = image_places(prompt, images) if images else [], PromptState({each.id for each in group})
        siblings = Siblings(len(prompt), images, places, count=len(group), state=state)
        self._context.siblings |= {request.id: siblings for request in group}
        self._context.has_had_images |= bool(images)
        self._add(group[:1])
        if len(group) > 1:
            self._prefilling.append(group)

    def _add(self, requests: list[Request]) -> None:
        for request in requests:
            self._controller.begin(request, self._policy_version)
        self._engine.add(requests)

    def _completion(self, request: DynamicInferenceRequest, routes: np.ndarray | None) -> Completion:
        del self._context.siblings[request.request_id]
        if request.status != Status.COMPLETED:
            raise RuntimeError(f"the inference engine refused a request: {request.events}")
        self._statistics.after_request(request)
        return self._controller.complete(request.request_id, request.finish_reason, routes)

    def _routes(self, requests: list[DynamicInferenceRequest]) -> list[np.ndarray | None]:
        """Each pipeline stage has recorded its own layers."""
        own = [request.routing_indices for request in requests]
        if self._stages is None or not requests:
            return own
        stages = [own] * self._stages.size()
        dist.all_gather_object(stages, own, group=self._stages)
        by_request = zip(*stages, strict=True)
        return [np.concatenate([part for part in parts if part is not None], axis=1) for parts in by_request]
