"""Megatron's engine and its controller, with this package's sampler, stop words and cache keys."""

from types import SimpleNamespace
from typing import Any

from megatron.core.inference.engines.dynamic_engine import DynamicInferenceEngine
from megatron.core.inference.text_generation_controllers.text_generation_controller import (
    TextGenerationController,
)
from megatron.core.parallel_state import get_global_memory_buffer

from megatron_rl.envs.prompting import Tokenizer, stop_word_in, stop_word_reach
from megatron_rl.generation.engine_settings import EngineSettings
from megatron_rl.generation.sampler import Sampler


class Controller(TextGenerationController):
    def __init__(self, wrapped_model: Any, settings: EngineSettings) -> None:
        # The engine sees no text. All it asks of a tokenizer is which tokens end a response.
        stops = sorted(settings.tokenizer.stop_tokens)
        tokenizer = SimpleNamespace(eod=stops[0] if stops else -1, generation_config={"eos_token_id": stops})
        super().__init__(wrapped_model, tokenizer)
        self._sampling = Sampler(settings.vocab_size, settings.has_raw_logprobs)


class Engine(DynamicInferenceEngine):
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
