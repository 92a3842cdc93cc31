"""Putting images' features in place of their placeholders' embeddings, for training and generation alike."""

import contextlib
from collections.abc import Iterator

import torch
from megatron.core.transformer import MegatronModule
from megatron.core.utils import unwrap_model
from torch import Tensor


@contextlib.contextmanager
def showing_images(model: MegatronModule, index: Tensor | None, features: Tensor | None) -> Iterator[None]:
    """For one forward pass. `index` has each token's row of `features`, or -1 for text."""
    if index is None or features is None or not unwrap_model(model).pre_process:
        yield
        return

    def replace(embedding: MegatronModule, inputs: object, output: Tensor) -> Tensor:
        own = index
        if embedding.config.sequence_parallel:
            own = index.chunk(embedding.tp_group.size())[embedding.tp_group.rank()]
        return torch.where((own >= 0)[:, None, None], features[own].unsqueeze(1).to(output.dtype), output)

    with unwrap_model(model).embedding.register_forward_hook(replace):
        yield
