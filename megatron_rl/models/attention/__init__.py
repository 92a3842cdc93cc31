"""Megatron's attention modules, taught a bin's layout for training and a paged cache for generation."""

from megatron_rl.models.attention.modules import BinCoreAttention, BinSelfAttention
from megatron_rl.models.attention.params import BinParams, FixedBinParams

__all__ = ["BinCoreAttention", "BinParams", "BinSelfAttention", "FixedBinParams"]
