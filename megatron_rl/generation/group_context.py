"""The engine's KV cache, extended so that a group's whole prompt is computed once."""

import dataclasses
from typing import Any

import torch
from megatron.core.inference.contexts.dynamic_context import DynamicInferenceContext

from megatron_rl.device.cpu_memory import use_small_pages


class GroupContext(DynamicInferenceContext):
    """Megatron's prefix cache shares whole blocks only. Here the last, part-filled block is copied from a
    sibling that is already decoding, which leaves just the final token, for its logits, to compute.

    A sibling's Mamba state has moved on by then. So hybrids skip only to a block whose state Megatron has kept.
    """

    # Megatron pads every step to 64 tokens, which is most of the work once a few long responses remain.
    TOKEN_ROUNDER = 4

    def __init__(self, model_config: Any, config: Any) -> None:
        self._tensor_ranks = model_config.tensor_model_parallel_size
        super().__init__(model_config, config)
        self.siblings: dict[int, tuple[int, set[int]]] = {}
        """By request id: its prompt's length, and the ids of the requests with that prompt."""

    def round_up_tokens(self, value: int, tp_size: int | None = None) -> int:
        """Megatron would round for training's tensor-parallel size, and this model may have another."""
        return super().round_up_tokens(value, tp_size or self._tensor_ranks)

    def round_up_requests(self, value: int, tp_size: int | None = None) -> int:
        return super().round_up_requests(value, tp_size or self._tensor_ranks)

    def reinitialize_inference_state_buffers(self) -> None:
        super().reinitialize_inference_state_buffers()
        use_small_pages(self.memory_buffer)
        # Dummy requests read this block, and Megatron's Triton kernel never writes it. NaN would reach the routers.
        with torch.inference_mode():
            self.memory_buffer[:, :, self.kv_block_allocator.dummy_block_idx].zero_()
            if self.kv_cache_management_mode.value == "recompute" and self.mamba_slot_allocator is not None:
                self.mamba_slot_allocator.reset()  # at fixed addresses it would outlive the blocks that it refers to

    def add_request(self, req: Any, prefill_chunk_length: int | None = None) -> None:
        length = prefill_chunk_length or req.remaining_prompt_length
        donor = self._donor_row(req, length, super()._compute_prefix_match(req, length))
        super().add_request(req, prefill_chunk_length)
        if donor is not None:
            last_blocks = self.request_to_kv_block_ids[:, length // self.block_size_tokens]
            source, target = int(last_blocks[donor]), int(last_blocks[self.total_request_count - 1])
            self.memory_buffer[:, :, target] = self.memory_buffer[:, :, source]
            if self.moe_enable_routing_replay:
                routes = self.kv_block_allocator.routing_replay.block_routing
                if source in routes:  # a pipeline stage may have no experts
                    routes[target] = routes[source].copy()

    def _execute_pending_mamba_ops(self) -> None:
        # Megatron would go on from a state of zeros.
        if not all(self.mamba_slot_allocator.has_state(block) for _, block, _ in self._pending_mamba_restores):
            raise RuntimeError("the inference engine skipped a prefix whose Mamba state it no longer has")
        super()._execute_pending_mamba_ops()

    def _compute_prefix_match(self, req: Any, prefill_chunk_length: int, record_mamba_match: bool = False) -> Any:
        match = super()._compute_prefix_match(req, prefill_chunk_length, record_mamba_match)
        if self._donor_row(req, prefill_chunk_length, match) is None:
            return match
        return dataclasses.replace(match, prefix_skip_tokens=prefill_chunk_length - 1, effective_prefill_chunk_length=1)

    def _donor_row(self, req: Any, length: int, match: Any) -> int | None:
        if self.pipeline_has_recurrent_layers:
            return None
        prompt_length, siblings = self.siblings[req.request_id]
        whole_blocks, rest = divmod(length, self.block_size_tokens)
        # An evicted request comes back with its sampled tokens added to its prompt, and a chunk is a part.
        is_whole_prompt = length == prompt_length == len(req.prompt_tokens)
        if not is_whole_prompt or rest < 2 or match.prefix_skip_tokens != whole_blocks * self.block_size_tokens:
            return None
        count = self.total_request_count
        cached = self.request_kv_length_offsets[:count].tolist()
        for row, request_id in enumerate(self.request_ids[:count].tolist()):
            if request_id in siblings and cached[row] >= length:
                return row
        return None
