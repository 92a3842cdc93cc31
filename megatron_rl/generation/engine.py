"""Megatron's dynamic inference engine as a Generator."""

import contextlib
import dataclasses
import itertools
import math
import sys
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core.inference.config import KVCacheManagementMode
from megatron.core.inference.inference_request import Status
from megatron.core.inference.sampling_params import SamplingParams
from megatron.core.transformer.cuda_graphs import delete_cuda_graphs
from megatron.core.transformer.moe.router_replay import RouterReplay
from megatron.core.utils import unwrap_model

from megatron_rl.device.machine import current_device
from megatron_rl.device.offload import unified_pool
from megatron_rl.envs.images import required
from megatron_rl.generation.engine_parts import Controller, Engine
from megatron_rl.generation.engine_settings import EngineSettings
from megatron_rl.generation.group_context import GroupContext
from megatron_rl.generation.image_wrapper import ImageWrapper
from megatron_rl.generation.protocol import Request
from megatron_rl.generation.statistics import EngineStatistics
from megatron_rl.models.quantised import prepare_for_generation
from megatron_rl.rollout import Completion, Image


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
            controller = Controller(self._wrapper, settings)
            self._engine = Engine(controller, self._context, settings.tokenizer)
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
            try:
                yield
            except BaseException:  # the run may still save, for which the optimizer needs its memory back
                self._context.deallocate_inference_state_buffers()
                raise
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
        if self._graphs is not None and not isinstance(sys.exception(), Exception):  # after a failure this may hang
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
