"""What images change in a forward pass, for training and generation alike: their placeholders' embeddings, the outputs
of the first layers, and RoPE's angles."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from megatron.core.transformer import MegatronModule
from megatron.core.utils import unwrap_model
from torch import Tensor

from megatron_rl.models.attention import BinParams

type _Output = tuple[Tensor, Tensor | None]  # a layer's


@contextlib.contextmanager
def showing_images(model: MegatronModule, index: Tensor | None, features: Tensor | None) -> Iterator[None]:
    """For one forward pass. `index` has each token's row of `features`, or -1 for text."""
    if index is None or features is None or not unwrap_model(model).pre_process:
        yield
        return
    first = features if features.ndim == 2 else features[:, 0]

    def replace(embedding: MegatronModule, inputs: object, output: Tensor) -> Tensor:
        own = _own_rows(embedding, index)
        return torch.where((own >= 0)[:, None, None], first[own].unsqueeze(1).to(output.dtype), output)

    with unwrap_model(model).embedding.register_forward_hook(replace):
        yield


@contextlib.contextmanager
def deepening(model: MegatronModule, index: Tensor, features: Tensor) -> Iterator[None]:
    """For one forward pass that is not recomputed. Further features are added to the outputs of their layers."""
    with contextlib.ExitStack() as hooks:
        for layer in _layers_reached(model, features):
            hooks.enter_context(layer.register_forward_hook(lambda own, _, out: _deepened(own, out, index, features)))
        yield


def deepen_bins(model: MegatronModule, features: Tensor | None) -> None:
    """From now on, the layers that such features reach add those of whichever bin they are given. These hooks stay,
    since a layer may be recomputed after other bins have passed."""
    for layer in _layers_reached(model, features):
        if _deepened_by_bin not in layer._forward_hooks.values():
            layer.register_forward_hook(_deepened_by_bin, with_kwargs=True)


@contextlib.contextmanager
def turning_by_grid(model: MegatronModule, positions: Tensor | None, axes: tuple[int, ...]) -> Iterator[None]:
    """For one forward pass, RoPE's table has the angles of each row, and not of each position. `positions` is
    [rows, 3], and `axes` says which of the three turns each frequency."""
    if positions is None:
        yield
        return
    by_column = positions[:, list(axes) * 2]  # a frequency turns a column in each half of a head

    def by_row(rope: torch.nn.Module, inputs: object, table: Tensor) -> Tensor:
        return table.gather(0, by_column[:, None, None])

    with unwrap_model(model).rotary_pos_emb.register_forward_hook(by_row):
        yield


def _layers_reached(model: MegatronModule, features: Tensor | None) -> list[MegatronModule]:
    """Those on this pipeline stage. Megatron numbers the whole model's from 1."""
    if features is None or features.ndim == 2:
        return []
    return [layer for layer in unwrap_model(model).decoder.layers if layer.layer_number < features.shape[1]]


def _deepened_by_bin(layer: MegatronModule, args: object, kwargs: dict[str, Any], output: _Output) -> _Output:
    params = kwargs.get("packed_seq_params")
    if not isinstance(params, BinParams) or params.bin.image_index is None or params.bin.image_features is None:
        return output
    return _deepened(layer, output, params.bin.image_index, params.bin.image_features)


def _deepened(layer: MegatronModule, output: _Output, index: Tensor, features: Tensor) -> _Output:
    (hidden, context), own = output, _own_rows(layer, index)
    added = features[own, layer.layer_number].unsqueeze(1).to(hidden.dtype)
    return hidden + torch.where((own >= 0)[:, None, None], added, 0), context


def _own_rows(module: MegatronModule, index: Tensor) -> Tensor:
    return index.chunk(module.tp_group.size())[module.tp_group.rank()] if module.config.sequence_parallel else index
