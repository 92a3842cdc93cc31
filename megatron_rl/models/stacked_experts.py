"""Files that hold all of a layer's experts in one tensor. Everything else here names one expert's module at a time."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

_STACKED = re.compile(r"(.*\.experts)\.(gate_up_proj|up_proj|down_proj)(_bias)?")
_SINGLE = re.compile(r"(.*\.experts)\.\d+\.(gate_proj|up_proj|down_proj)\.(weight|bias)")


class Slot(NamedTuple):
    """One module's place in a stacked tensor."""

    expert: int
    half: int | None
    """0 for the gate and 1 for the up projection, where the tensor has both."""


def slots_in(stacked: str, experts: int) -> dict[str, Slot]:
    """By the name that each would have alone. Empty for any other tensor."""
    if (found := _STACKED.fullmatch(stacked)) is None:
        return {}
    stem, module, kind = found[1], found[2], "bias" if found[3] else "weight"
    halves = {"gate_proj": 0, "up_proj": 1} if module == "gate_up_proj" else {module: None}
    return {
        f"{stem}.{expert}.{part}.{kind}": Slot(expert, half)
        for expert in range(experts)
        for part, half in halves.items()
    }


def stacked_name(weights: Sequence[str]) -> str:
    """Of the tensor that has these of one expert: those of its gate and up projections, or a single one."""
    found = _SINGLE.fullmatch(weights[0])
    assert found is not None, weights
    return f"{found[1]}.{'gate_up_proj' if len(weights) == 2 else found[2]}"


@dataclass(frozen=True)
class Stacking:
    """By default a stacked tensor is [experts, outputs, inputs], with all of the gate's outputs first."""

    is_transposed: bool = False
    is_interleaved: bool = False
    """Whether the outputs of the gate and of the up projection alternate."""
    hidden_size: int | None = None
    """Set if files come either way round. As in transformers, a tensor is then transposed if it fits only so."""

    def take(self, of_expert: Tensor, half: int | None) -> Tensor:
        is_transposed = self.is_transposed
        if self.hidden_size is not None:
            is_transposed = of_expert.shape[0 if half is None else 1] != self.hidden_size
        rows = of_expert.t() if is_transposed else of_expert
        if half is None:
            return rows
        return rows[half::2] if self.is_interleaved else rows.chunk(2)[half]

    def stack(
        self,
        tensors: Iterable[tuple[str, Tensor]],
        experts: int,
        stays_single: Callable[[str], bool],
        device: torch.device | str = "cpu",
    ) -> Iterator[tuple[str, Tensor]]:
        """Each stacked tensor comes out, on `device`, once its last part has come in. Other tensors pass."""
        waiting: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in tensors:
            if (found := _SINGLE.fullmatch(name)) is None or stays_single(name):
                yield name, tensor
                continue
            halves = 1 if found[2] == "down_proj" else 2
            stacked = f"{found[1]}.{'down_proj' if halves == 1 else 'gate_up_proj'}{'_bias' * (found[3] == 'bias')}"
            waiting[stacked][name] = tensor.to(device, copy=True)
            if len(waiting[stacked]) == halves * experts:
                parts = waiting.pop(stacked)
                whole = torch.stack([parts.pop(each) for each in slots_in(stacked, experts)])
                yield stacked, self._arranged(whole.unflatten(0, (experts, halves)))
        assert not waiting, f"some experts of {next(iter(waiting))} are on another rank"

    def _arranged(self, by_half: Tensor) -> Tensor:
        """From [experts, halves, outputs, inputs], or the same without inputs for a bias."""
        whole = (by_half.transpose(1, 2) if self.is_interleaved else by_half).flatten(1, 2)
        return whole.mT if self.is_transposed and whole.ndim == 3 else whole
