"""How a bin's layout reaches each layer: inside Megatron's packed-sequence parameters."""

from dataclasses import dataclass
from types import SimpleNamespace

from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

from megatron_rl.packing.bins import Bin
from megatron_rl.packing.layout import Spans


@dataclass(kw_only=True)
class BinParams(PackedSeqParams):
    """Carries the layout to every layer, also when Megatron recomputes one during the backward pass."""

    bin: Bin


@dataclass(kw_only=True)
class FixedBinParams(PackedSeqParams):
    """The layout of a fixed-shape bin. A CUDA graph takes new values only from tensors that are fields here."""

    positions: Tensor
    starts: Tensor

    @property
    def bin(self) -> SimpleNamespace:
        spans = Spans(self.starts, self.starts, None, len(self.positions), len(self.positions))
        return SimpleNamespace(positions=self.positions, layout=SimpleNamespace(spans=spans), key_order=None)
