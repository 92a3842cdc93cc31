"""Megatron's engine, with this package's cache keys, and without its work on each token for features not in use."""

import copy
from asyncio import Future

import torch
from megatron.core.inference.engines.dynamic.requests import RequestEntry, _weight_scoped_salt
from megatron.core.inference.engines.dynamic_engine import DynamicInferenceEngine
from megatron.core.inference.inference_request import DynamicInferenceRequest, Status
from megatron.core.inference.sampling_params import SamplingParams
from megatron.core.parallel_state import get_global_memory_buffer
from torch import Tensor

from megatron_rl.generation.megatron.controller import Controller
from megatron_rl.generation.megatron.group_context import GroupContext
from megatron_rl.generation.protocol import Request


class _Params(SamplingParams):
    """Megatron copies these deeply for each request, though they hold only numbers."""

    def __deepcopy__(self, memo: object) -> "_Params":
        return copy.copy(self)


class Engine(DynamicInferenceEngine):
    def __init__(self, controller: Controller, context: GroupContext) -> None:
        self.image_keys: dict[int, str] = {}
        super().__init__(controller=controller, context=context)
        self.captures = 0

    def add(self, requests: list[Request]) -> None:
        """The requests have one prompt. `add_request` would hash it for each, and copy it to the device and back."""
        prompt, hashes = torch.tensor(requests[0].prompt_tokens, dtype=torch.int64), list[int]()
        salt = _weight_scoped_salt(self._weight_epoch, None)
        for request in requests:
            self.image_keys[request.id] = " ".join(image.digest for image in request.images)
            added = DynamicInferenceRequest(
                request_id=request.id,
                uid=str(request.id),
                prompt_tokens=prompt,
                sampling_params=_Params(
                    **vars(request.sampling), seed=request.seed, num_tokens_to_generate=request.max_new_tokens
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
        key, salt = self.image_keys.get(request.request_id), request.block_hash_salt or ""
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
