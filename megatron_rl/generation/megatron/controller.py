"""Megatron's controller of an engine step, with this package's sampler and one wait for the device a step."""

import math
from types import SimpleNamespace

import numpy as np
import torch
from megatron.core.inference.batch_dimensions_utils import InferenceBatchDimensions
from megatron.core.inference.model_inference_wrappers.gpt.gpt_inference_wrapper import GPTInferenceWrapper
from megatron.core.inference.text_generation_controllers.text_generation_controller import (
    TextGenerationController,
)
from torch import Tensor

from megatron_rl.device.machine import upload
from megatron_rl.envs.prompting import Tokenizer
from megatron_rl.generation.megatron.sampler import choose_tokens, choose_tokens_with_sets, uniform
from megatron_rl.generation.megatron.set_transfer import SetTransfer
from megatron_rl.generation.protocol import Request
from megatron_rl.generation.response import Pieces, Response
from megatron_rl.rollout import Completion, FinishReason


class ImageWrapper(GPTInferenceWrapper):
    """The forward pass, with each request's images in the part of its prompt that the step reads. Megatron's VLM
    requests run its own tower for each request, and keep a copy of the result on the device."""

    def _forward(self, inference_input: dict[str, Tensor]) -> Tensor:
        if (images := self.inference_context.step_images) is None:
            return super()._forward(inference_input)
        with images.shown_to(self.model, self.inference_context):
            return super()._forward(inference_input)


class Controller(TextGenerationController):
    """Megatron is asked for no log-probs, for which it would keep the whole vocabulary's. They go from the sampler to
    `responses`. It is written for a step of one token a request, so not for speculative decoding."""

    def __init__(self, wrapped_model: GPTInferenceWrapper, tokenizer: Tokenizer, vocab_size: int, is_raw: bool) -> None:
        """`is_raw` asks for log-probs before the temperature."""
        # The engine sees no text. All it asks of a tokenizer is which tokens end a response.
        stops = sorted(tokenizer.stop_tokens)
        ends = SimpleNamespace(eod=stops[0] if stops else -1, generation_config={"eos_token_id": stops})
        super().__init__(wrapped_model, ends)
        self.responses: dict[int, Response] = {}
        """The unfinished ones, by request id."""
        self.tokens_sampled = 0
        self._context = context = wrapped_model.inference_context
        self._pieces, self._real_vocab_size, self._is_raw = Pieces(tokenizer), vocab_size, is_raw
        self._host_tokens = torch.empty(context.max_requests, dtype=torch.int64, device="cpu", pin_memory=True)
        self._host_logprobs = torch.empty(context.max_requests, dtype=torch.float32, device="cpu", pin_memory=True)
        self._sets = SetTransfer(context.max_requests)
        self._keeping_sets: set[int] = set()  # the ids of the requests that do
        self._is_on_host = torch.cuda.Event()
        self._is_uploaded: torch.cuda.Event | None = None

    def begin(self, request: Request, version: int) -> None:
        self.responses[request.id] = Response(request, self._pieces.watch(request.stop), {0: version})
        if request.sampling.keeps_mask:
            self._keeping_sets.add(request.id)

    def complete(self, request_id: int, reason: FinishReason, routes: np.ndarray | None) -> Completion:
        """`reason` is the engine's, which knows nothing of stop words."""
        response = self.responses.pop(request_id)
        self._keeping_sets.discard(request_id)
        if not math.isfinite(sum(response.logprobs)):
            raise RuntimeError("the policy's logits are NaN or infinite, so its weights are damaged or diverged")
        return response.completion(response.finish_reason or reason, routes)

    def requests_ahead(self) -> set[int]:
        """The requests whose next logits are computed already, as they are between two asynchronous steps."""
        if not (self.responses and self._async_sched_forward.is_valid):
            return set()
        context = self._context
        return set(context.request_ids[context.active_rows].tolist()) - {context.chunked_prefill_request_id}

    def _dynamic_step_context_init(
        self,
        construct_graph_dimensions: InferenceBatchDimensions | None = None,
        is_dummy_forward: bool = False,
        transfer_bookkeeping_to_gpu: bool = True,
        record_bookkeeping_done_event: bool = False,
    ) -> tuple[Tensor | None, ...]:
        """Megatron's upload of a step's layout blocks, unless it records an event. After a dummy pass it must, since
        the host's copy is cleared at once."""
        is_real = construct_graph_dimensions is None and not is_dummy_forward
        *inputs, self._is_uploaded = super()._dynamic_step_context_init(
            construct_graph_dimensions, is_dummy_forward, transfer_bookkeeping_to_gpu, is_real
        )
        return *inputs, None

    def _run_async_sched_prepare(self) -> tuple[Tensor, Tensor]:
        # This overwrites the host's copy. A step that admitted requests has not waited since it began that upload,
        # on an idle device, so this wait is all but never needed.
        if self._is_uploaded is not None and not self._is_uploaded.query():
            self._is_uploaded.synchronize()
        return super()._run_async_sched_prepare()

    def _commit_mamba_intermediate_states(self) -> None:
        """Every forward pass is followed by this, before the next one moves the states on."""
        super()._commit_mamba_intermediate_states()
        if self._context.prompt_states is not None:
            self._context.prompt_states.after_forward_pass(self._context)

    def _dynamic_step_sample_logits(self, sequence_lengths: Tensor | None = None) -> None:
        rows, context = self._context.active_rows, self._context
        count = rows.stop - rows.start
        # With asynchronous scheduling the context is a step ahead, and Megatron passes this step's lengths.
        positions = context.get_active_sequence_lengths() if sequence_lengths is None else sequence_lengths
        settings = {name: context.request_metadata[name][rows] for name in ("temperature", "top_k", "top_p")}
        logits = self._all_logits_cuda[0, :count][:, : self._real_vocab_size]
        draws = uniform(context.request_metadata["seed"][rows], positions)
        if self._keeping_sets:
            tokens, logprobs, sets = choose_tokens_with_sets(logits, draws, has_raw_logprobs=self._is_raw, **settings)
            self._sets.start(sets)
        else:
            tokens, logprobs = choose_tokens(logits, draws, has_raw_logprobs=self._is_raw, **settings)
        self._sampled_tokens_cuda[:count].copy_(tokens)
        self._host_logprobs[:count].copy_(logprobs, non_blocking=True)

    def _copy_async_sched_sample_to_cpu(self, tokens: Tensor) -> tuple[Tensor, None, None, torch.cuda.Event]:
        """On the model's stream, so that one event covers the tokens, their log-probs and the next upload."""
        on_host = self._host_tokens[: len(tokens)].copy_(tokens, non_blocking=True)
        self._is_on_host.record()
        return on_host, None, None, self._is_on_host

    def _run_async_sched_publish_bookkeeping(self) -> None:
        super()._run_async_sched_publish_bookkeeping()
        self._is_on_host.record()

    def _transfer_samples_to_cpu(self, count: int) -> tuple[Tensor, None]:
        tokens, _, _, is_on_host = self._copy_async_sched_sample_to_cpu(self._sampled_tokens_cuda[:count])
        is_on_host.synchronize()
        return tokens, None

    def _apply_stop_word_finished_ids(self, request_ids: Tensor, goes_on: Tensor) -> None:
        """Every step calls this once, when its tokens are on the host."""
        ids = request_ids.tolist()
        if ids[-1] == self._context.chunked_prefill_request_id:  # its prompt is still being read
            ids.pop()
        self.tokens_sampled += len(ids)
        tokens, logprobs = self._host_tokens[: len(ids)].tolist(), self._host_logprobs[: len(ids)].tolist()
        if self._keeping_sets:
            for row, (request_id, (logprob, size, kept)) in enumerate(zip(ids, self._sets.finish(), strict=False)):
                if request_id in self._keeping_sets:
                    logprobs[row] = logprob
                    self.responses[request_id].add_set(size, kept)
        stopped = []
        for request_id, token, logprob in zip(ids, tokens, logprobs, strict=True):
            response = self.responses[request_id]
            response.tokens.append(token)
            response.logprobs.append(logprob)
            if response.stop_words is not None and response.stop_words.end(response.tokens):
                response.finish_reason = "stop"
                stopped.append(ids.index(request_id))
        if stopped:
            goes_on[stopped] = 0

    def _compact_async_sched_forward(self, survivors: Tensor) -> None:
        """The last rows have taken the places of finished ones. Megatron would copy every row's logits twice, and
        wait for the forward pass in order to upload the indices."""
        pending = self._async_sched_forward
        if not len(survivors):
            pending.clear()
            return
        if pending.routing_record is not None:
            pending.routing_record.select_rows(survivors)
        if len(places := torch.nonzero(survivors != torch.arange(len(survivors))).squeeze(1)):
            targets, sources = upload(torch.stack([places, survivors[places]]))
            self._all_logits_cuda.index_copy_(1, targets, self._all_logits_cuda.index_select(1, sources))
