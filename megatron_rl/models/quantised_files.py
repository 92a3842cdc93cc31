"""Weight files in block FP8 or MXFP4. Each tensor is dequantised as it is read, and the model trains unquantised."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from megatron_rl.errors import UserError
from megatron_rl.jsonl import JsonObject

CONFIG_KEY = "quantization_config"
_FP8_SCALES, _MXFP4_BLOCKS, _MXFP4_SCALES = "_scale_inv", "_blocks", "_scales"
_OF_ACTIVATIONS = ("activation_scale", "input_scale")
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # the fourth bit is the sign


@dataclass(frozen=True)
class Quantisation:
    fp8_block: tuple[int, int] | None
    """The rows and columns that share a scale. None for MXFP4."""

    @classmethod
    def of(cls, raw_config: JsonObject) -> Self | None:
        if not (settings := raw_config.get(CONFIG_KEY)):
            return None
        method, block = map((settings if isinstance(settings, dict) else {}).get, ("quant_method", "weight_block_size"))
        if method == "mxfp4":
            return cls(None)
        if method != "fp8":
            raise UserError(
                f"it is quantised, with the quant_method {method}; use its unquantised release, or one in block FP8 "
                "or MXFP4"
            )
        match block:
            case [int(rows), int(columns)] if min(rows, columns) > 0:
                return cls((rows, columns))
        raise UserError(f"its weight_block_size is {block}; use a release in block FP8, or an unquantised one")


def pair_with_scales(names: Collection[str]) -> dict[str, tuple[str, str | None]]:
    """For each of the model's tensors, the stored names of its values and of any scales."""
    pairs: dict[str, tuple[str, str | None]] = {}
    for name in names:
        stem = name.removesuffix(_MXFP4_BLOCKS)
        if stem != name and stem + _MXFP4_SCALES in names:
            pairs[stem] = name, stem + _MXFP4_SCALES
        elif not name.endswith(_OF_ACTIVATIONS):
            pairs[name] = name, name + _FP8_SCALES if name + _FP8_SCALES in names else None
    scales = {scale for _, scale in pairs.values()}
    return {name: pair for name, pair in pairs.items() if name not in scales}


def dequantised(values: Tensor, scales: Tensor | None, quantisation: Quantisation | None) -> Tensor:
    """In float32, as [outputs, inputs]. A tensor that is not quantised comes back as it is."""
    is_fp8 = values.is_floating_point() and values.itemsize == 1
    if scales is None:
        if is_fp8:
            raise UserError(f"is in FP8, and has no scales named …{_FP8_SCALES}")
        return values
    if quantisation is None:
        raise UserError(f"has scales, and config.json has no {CONFIG_KEY}")
    factors = torch.exp2(scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()
    if quantisation.fp8_block is None and values.dtype == torch.uint8 and values.shape[:-1] == scales.shape:
        numbers = torch.tensor([*_E2M1, *(-number for number in _E2M1)])
        by_byte = torch.cartesian_prod(numbers, numbers).flip(1)  # the low four bits come first
        return (by_byte[values.int()].flatten(-2) * factors.unsqueeze(-1)).flatten(-2)
    if is_fp8 and values.ndim == 2 and (block := quantisation.fp8_block):
        # The last block of a side may be short, as in DeepSeek's 576 rows.
        rows, columns = (torch.arange(size) // side for size, side in zip(values.shape, block, strict=True))
        if factors.shape == (rows[-1] + 1, columns[-1] + 1):
            return values.float() * factors[rows][:, columns]
    kinds = f"{values.dtype} {list(values.shape)} with scales {list(scales.shape)}"
    raise UserError(f"is {kinds}, which does not fit the {CONFIG_KEY}")
