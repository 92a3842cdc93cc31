"""The engine's forward pass, with each request's images in the part of its prompt that the step reads."""

from bisect import bisect_left

import torch
from megatron.core.inference.model_inference_wrappers.gpt.gpt_inference_wrapper import GPTInferenceWrapper
from megatron.core.transformer import MegatronModule

from megatron_rl.generation.megatron.group_context import GroupContext
from megatron_rl.generation.protocol import Request
from megatron_rl.models.image_input import showing_images
from megatron_rl.rollout import image_places


class ImageWrapper(GPTInferenceWrapper):
    """Megatron's VLM requests run its own tower for each request, and keep a copy of the result on the device."""

    def __init__(self, model: MegatronModule, context: GroupContext) -> None:
        super().__init__(model, context)
        self._shown: dict[int, tuple[list[int], Request]] = {}

    def show(self, request: Request) -> None:
        """Until `forget`: an evicted request reads its prompt again."""
        if request.images:
            self._shown[request.id] = image_places(request.prompt_tokens, request.images), request

    def forget(self, request_id: int) -> None:
        self._shown.pop(request_id, None)

    def _forward(self, inference_input: dict[str, torch.Tensor]) -> torch.Tensor:
        tokens, index, features = inference_input["tokens"], None, None
        rows, parts = self._in_this_step() if self._shown else ([], [])
        if rows:
            index = torch.full((tokens.shape[1],), -1).index_put((torch.tensor(rows),), torch.arange(len(rows)))
            index, features = index.to(tokens.device), torch.cat(parts).to(tokens.device)
        with showing_images(self.model, index, features):
            return super()._forward(inference_input)

    def _in_this_step(self) -> tuple[list[int], list[torch.Tensor]]:
        """The step's tokens that stand for images, and their features."""
        context, first_row = self.inference_context, 0
        active = slice(context.paused_request_count, context.total_request_count)
        columns = context.request_ids, context.request_kv_length_offsets, context.request_query_lengths
        rows, parts = [], []
        for request_id, cached, count in zip(*(column[active].tolist() for column in columns), strict=True):
            places, request = self._shown.get(request_id, ([], None))
            if request is not None and cached <= places[-1]:
                read = slice(bisect_left(places, cached), bisect_left(places, cached + count))
                rows += [first_row + place - cached for place in places[read]]
                parts.append(torch.cat([image.features for image in request.images])[read])
            first_row += count
        return rows, parts
