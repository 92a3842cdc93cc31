"""The engine's KV cache, extended so that a group's whole prompt is computed once."""

import dataclasses

import numpy as np
import torch
from megatron.core.inference.batch_dimensions_utils import InferenceBatchDimensions
from megatron.core.inference.config import InferenceConfig
from megatron.core.inference.contexts.dynamic_context import DynamicInferenceContext, PrefixMatch
from megatron.core.inference.inference_request import DynamicInferenceRequest as Request
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import InferenceCudaGraphScope
from torch import Tensor

from megatron_rl.device.cpu.memory import use_small_pages
from megatron_rl.device.gpu.kernel_choice import generation_kernel
from megatron_rl.device.machine import upload
from megatron_rl.generation.megatron.recurrent_states import PromptState, PromptStates
from megatron_rl.generation.megatron.step_images import Read, StepImages
from megatron_rl.rollout import Image


@dataclasses.dataclass
class Siblings:
    """Requests with one prompt."""

    prompt_length: int
    images: tuple[Image, ...]
    image_places: list[int]
    donors: list[int] = dataclasses.field(default_factory=list)
    """The ids of those that today's weights have begun to read."""
    count: int = 1
    state: PromptState = dataclasses.field(default_factory=PromptState)

    def forget_donors(self) -> None:
        self.donors.clear()
        self.state.copy = None


class GroupContext(DynamicInferenceContext):
    """Megatron's prefix cache shares whole blocks only. Here a request shares those of a sibling that is already
    decoding and copies the last one, which leaves just the final token, for its logits, to compute.

    A sibling's recurrent state has moved on by then. Gated delta layers start from a copy that was made in time, and
    models with Mamba layers skip only to a block whose state Megatron has kept.
    """

    # Megatron pads every step to 64 tokens, which is most of the work once a few long responses remain.
    TOKEN_ROUNDER = 4
    cuda_graph_batch_dimensions_list: list[InferenceBatchDimensions]

    def __init__(self, model_config: TransformerConfig, config: InferenceConfig) -> None:
        self._tensor_ranks = model_config.tensor_model_parallel_size
        super().__init__(model_config, config)
        self.siblings: dict[int, Siblings] = {}
        """By request id."""
        self.has_had_images = False
        self.step_images: StepImages | None = None
        """None in a step that reads no prompt as far as its last image."""
        self._graph_holds_embedding = model_config.inference_cuda_graph_scope == InferenceCudaGraphScope.block
        self.tokens_read_again = 0
        """After an eviction, or after the cache was freed for training."""
        kernel = generation_kernel(model_config.params_dtype, model_config.kv_channels, self.block_size_tokens)
        self._uses_flash_attn = kernel == "flash-attn" and not self.cache_mla_latent
        self.prompt_states = PromptStates(self.max_tokens) if model_config.linear_attention_freq else None

    @property
    def active_rows(self) -> slice:
        return slice(self.paused_request_count, self.total_request_count)

    def round_up_tokens(self, value: int, tp_size: int | None = None) -> int:
        """Megatron would round for training's tensor-parallel size, and this model may have another."""
        return super().round_up_tokens(value, tp_size or self._tensor_ranks)

    def round_up_requests(self, value: int, tp_size: int | None = None) -> int:
        return super().round_up_requests(value, tp_size or self._tensor_ranks)

    def initialize_attention_state(self, **options: object) -> torch.cuda.Event | None:
        """A step whose images a CUDA graph would leave out runs without one."""
        may_have_images = self.has_had_images and options.get("construct_graph_dimensions") is None
        self.step_images = images = self._images_in_step() if may_have_images else None
        graphs = self.cuda_graph_batch_dimensions_list
        if graphs and images is not None and (self._graph_holds_embedding or images.reach_layers):
            # No step fits this one. With none at all, Megatron would not meet the ranks that share its experts.
            self.cuda_graph_batch_dimensions_list = [InferenceBatchDimensions(0, 0, 0)]
        try:
            return super().initialize_attention_state(**options)
        finally:
            self.cuda_graph_batch_dimensions_list = graphs

    def _images_in_step(self) -> StepImages | None:
        if not self.num_prefill_requests:
            return None
        columns = self.request_ids, self.request_kv_length_offsets, self.request_query_lengths
        reads, first_row = [], 0
        for request_id, cached, count in zip(*(column[self.active_rows].tolist() for column in columns), strict=True):
            siblings = self.siblings.get(request_id)  # a dummy request has none
            if siblings is not None and siblings.images and cached <= siblings.image_places[-1]:
                reads.append(Read(siblings.images, siblings.image_places, first_row, range(cached, cached + count)))
            first_row += count
        return StepImages(reads) if reads else None

    def reinitialize_inference_state_buffers(self) -> None:
        super().reinitialize_inference_state_buffers()
        use_small_pages(self.memory_buffer)
        # Dummy requests read this block, and Megatron's Triton kernel never writes it. NaN would reach the routers.
        with torch.inference_mode():
            self._block(self.kv_block_allocator.dummy_block_idx).zero_()
            if self.kv_cache_management_mode.value == "recompute" and self.mamba_slot_allocator is not None:
                self.mamba_slot_allocator.reset()  # at fixed addresses it would outlive the blocks that it refers to

    def _block(self, number: int) -> Tensor:
        """In every layer. A cache of latents has no axis for keys and values."""
        return self.memory_buffer.select(1 if self.cache_mla_latent else 2, number)

    def check_availability(self, req: Request, prefill_chunk_length: int | None = None) -> tuple[bool, bool, bool]:
        """Whether there is a row for the request, room in the step for its tokens, and cache for them."""
        if self._donor_row(req, prefill_chunk_length) is None:
            return super().check_availability(req, prefill_chunk_length)
        has_row = self.total_request_count < self.max_requests and not self.paused_request_count
        return has_row, self.active_token_count < self.max_tokens, self.kv_block_allocator.is_memory_available(1)

    def add_request(self, req: Request, prefill_chunk_length: int | None = None) -> None:
        siblings, row, before = self.siblings[req.request_id], self.total_request_count, self.active_token_count
        is_last_chunk = prefill_chunk_length in (None, req.remaining_prompt_length)
        had_left_the_cache = len(req.prompt_tokens) > siblings.prompt_length
        if (donor := self._donor_row(req, prefill_chunk_length)) is not None:
            if self.prompt_states is not None:
                self.prompt_states.start(self, siblings.state, row, before - self.num_decode_requests)
            self._add_sibling(req, donor)
        else:
            super().add_request(req, prefill_chunk_length)
            if self.mamba_slot_allocator is not None:
                first = int(self.request_kv_length_offsets[row]) // self.block_size_tokens
                written = self.request_to_kv_block_ids[row, first : self.request_kv_block_counts[row]]
                self.mamba_slot_allocator.is_shared[written.long()] = siblings.count > 1
        siblings.state.waiting.discard(req.request_id)
        if not siblings.state.waiting:
            siblings.state.copy = None
        if had_left_the_cache:
            self.tokens_read_again += self.active_token_count - before - is_last_chunk
            return
        if not req.finished_chunk_token_count:
            siblings.donors.append(req.request_id)
        if self.prompt_states is not None and is_last_chunk and req.request_id in siblings.donors:
            slot = int(self.mamba_metadata.request_to_mamba_state_idx[row])
            self.prompt_states.keep_after_this_step(siblings.state, slot)

    def update_requests(self, active_requests_mask: Tensor, new_tokens: Tensor, *speculative: None) -> Tensor | None:
        """Megatron pauses every request that needs a block, and resumes it. While blocks last, the simpler update
        of its asynchronous scheduling does the same."""
        is_simple = not self.paused_request_count and self.chunked_prefill_request_id == -1
        most_blocks = int(self._next_decode_block_counts(slice(0, self.total_request_count)).sum())
        if not (is_simple and self.kv_block_allocator.is_memory_available(most_blocks)):
            return super().update_requests(active_requests_mask, new_tokens, *speculative)
        _, survivors = self.resolve_requests(active_requests_mask)
        self.prepare_requests()
        self.commit_sampled_tokens(new_tokens[survivors])
        return None

    def capture_prompt_logprob_writes(self) -> list[object]:
        """No request asks for its prompt's log-probs, which Megatron would find out anew at each step."""
        return []

    def _initialize_mha_value_pages(self, block_ids: Tensor) -> None:
        """flash-attn reads past a request's end, where a NaN would survive its weight of 0. Megatron's way waits."""
        if self._uses_flash_attn:
            self.memory_buffer[1].index_fill_(1, upload(block_ids.long()), 0)

    def _execute_pending_mamba_ops(self) -> None:
        # Megatron would go on from a state of zeros.
        if not all(self.mamba_slot_allocator.has_state(block) for _, block, _ in self._pending_mamba_restores):
            raise RuntimeError("the inference engine skipped a prefix whose Mamba state it no longer has")
        for row, block, _ in self._pending_mamba_restores:  # it has skipped whole blocks
            self.mamba_slot_allocator.note_use(block, int(self.request_query_lengths[row]) >= self.block_size_tokens)
        super()._execute_pending_mamba_ops()

    def _compute_prefix_match(
        self, req: Request, prefill_chunk_length: int, record_mamba_match: bool = False
    ) -> PrefixMatch:
        match = super()._compute_prefix_match(req, prefill_chunk_length, record_mamba_match)
        if self._donor_row(req, prefill_chunk_length) is None:
            return match
        return dataclasses.replace(match, prefix_skip_tokens=prefill_chunk_length - 1, effective_prefill_chunk_length=1)

    def _donor_row(self, req: Request, chunk_length: int | None) -> int | None:
        """The row of a sibling that has the request's whole prompt in the cache."""
        siblings = self.siblings[req.request_id]
        length = siblings.prompt_length
        lacks_state = self.pipeline_has_recurrent_layers and siblings.state.copy is None
        if not siblings.donors or lacks_state or chunk_length not in (None, length):
            return None
        # An evicted request comes back with its sampled tokens added to its prompt.
        if req.prompt_tokens.shape[0] != length or req.finished_chunk_token_count:
            return None
        if length > self.block_size_tokens and not self.enable_prefix_caching:  # blocks then have one owner each
            return None
        count = self.total_request_count
        ids, cached = self.request_ids.numpy()[:count], self.request_kv_length_offsets.numpy()
        for donor in siblings.donors:
            for row in np.flatnonzero(ids == donor):
                if cached[row] >= length:
                    return int(row)
        return None

    def _add_sibling(self, req: Request, donor: int) -> None:
        """What `add_request` writes for a prompt's last token, after blocks that are all the donor's but the last."""
        row, token, position = self.total_request_count, self.active_token_count, req.prompt_tokens.shape[0] - 1
        shared, slot = divmod(position, self.block_size_tokens)
        allocator, table = self.kv_block_allocator, self.request_to_kv_block_ids.numpy()
        if shared:  # the donor is using them, so their age is of no concern
            allocator.pc_state.block_ref_counts.numpy()[table[donor, :shared]] += 1
        source, block = int(table[donor, shared]), int(allocator.allocate_memory_blocks(1))
        table[row, :shared], table[row, shared] = table[donor, :shared], block
        self._block(block).copy_(self._block(source))
        routes = allocator.routing_replay.block_routing
        if source in routes:  # a pipeline stage may have no experts
            routes[block] = routes[source].copy()

        of_request = [
            (self.request_ids, req.request_id),
            (self.request_query_lengths, 1),
            (self.request_in_prefill_status_tensor, 1),
            (self.request_output_lengths, position + 1 + req.sampling_params.num_tokens_to_generate),
            (self.request_kv_length_offsets, position),
            (self.request_kv_block_counts, shared + 1),
            (self.request_last_kv_block_id, block),
            (self.request_last_kv_block_offset, slot),
            *zip(self.request_metadata.values(), req.tracked_metadata, strict=True),
        ]
        of_token = [
            (self.token_to_input_ids, req.prompt_tokens.numpy()[-1]),
            (self.token_to_pos_ids, position),
            (self.token_to_position_in_request, position),
            (self.token_to_request_idx, row),
            (self.token_to_block_idx, block),
            (self.token_to_local_position_within_kv_block, slot),
        ]
        for place, values in ((row, of_request), (token, of_token)):
            for tensor, value in values:
                tensor.numpy()[place] = value
        req.num_cached_tokens, req.num_matched_prefix_blocks = position, shared
        self.total_request_count += 1
        self.num_prefill_requests += 1
        self.active_token_count += 1
        self.prefix_cache_prefill_computed_tokens += 1
        self.prefix_cache_prefill_skipped_tokens += position
