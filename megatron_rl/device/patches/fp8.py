"""Generating with FP8 layers: casts of the weights that are fresh, and steps padded to FP8's alignment."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from megatron.core import fp8_utils
from megatron.core.extensions.transformer_engine import TELinear
from megatron.core.transformer.module import MegatronModule
from megatron.core.utils import unwrap_model
from torch import Tensor

type _Output = tuple[Tensor, Tensor | None]
"""Of a linear layer, with the bias that it has not added."""


def prepare_for_generation(model: MegatronModule) -> None:
    """Called once, before the engine is built on `model`."""
    if model.config.fp8 and model.config.fp8_recipe != "delayed":
        _Generation(unwrap_model(model))


class _Generation:
    """Lives on in the model's hooks.

    Each layer keeps its last FP8 cast of a weight, which only a training step renews. Generation gets casts of its
    own, since training would replace them where a CUDA graph needs them to stay, and renews them in place.
    """

    def __init__(self, model: MegatronModule) -> None:
        self._is_on, self._is_stale = False, True
        self._set_aside: dict[TELinear, dict[str, Tensor]] = {
            module: {} for module in model.modules() if hasattr(module, "_fp8_workspaces")
        }
        model.register_forward_pre_hook(self._before_pass, with_kwargs=True)
        model.train = functools.partial(self._set_mode, model.train)
        for name, module in model.named_modules():
            if isinstance(module, fp8_utils.TE_LINEAR_TYPES) and ".experts." not in name:  # those pad for themselves
                module.forward = functools.partial(self._padded, module, module.forward)

    def _set_mode(self, train: Callable[[bool], object], mode: bool = True) -> object:
        self._is_stale = True  # each generation phase begins with `eval()`, and the weights change between them
        return train(mode)

    @torch.no_grad()
    def _before_pass(self, model: MegatronModule, args: object, kwargs: dict[str, object]) -> None:
        generates = kwargs.get("packed_seq_params") is None
        if generates != self._is_on:
            self._is_on = generates
            for module, casts in self._set_aside.items():
                self._set_aside[module], module._fp8_workspaces = module._fp8_workspaces, casts
        if generates and self._is_stale:
            self._is_stale = False
            with torch.inference_mode():
                for module in self._set_aside:
                    for name, cast in module._fp8_workspaces.items():
                        cast.quantize_(getattr(module, name))

    def _padded(self, module: TELinear, forward: Callable[[Tensor], _Output], rows: Tensor) -> _Output:
        """Under sequence parallelism, one side of the layer holds every rank's rows, and each share is padded."""
        if not self._is_on:
            return forward(rows)
        shares = module.tp_size if module.sequence_parallel else 1
        shares_in, shares_out = (shares, 1) if module.parallel_mode == "row" else (1, shares)
        count = len(rows) // shares_in
        if not (padding := -count % fp8_utils.get_fp8_align_size(module.config.fp8_recipe)):
            return forward(rows)
        output, bias = forward(F.pad(rows.unflatten(0, (shares_in, count)), (0, 0, 0, 0, 0, padding)).flatten(0, 1))
        return output.unflatten(0, (shares_out, -1))[:, :count].flatten(0, 1), bias
