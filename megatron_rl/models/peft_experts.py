"""How peft's files hold the adapters of stacked experts, which its config lists as `target_parameters`.

Here A is [experts, rank, inputs] and B is [experts, outputs, rank], with all of the gate's outputs first. There they
are [experts × rank, inputs] and [outputs, rank × experts], with the outputs as the model orders them.
"""

import re
from collections.abc import Collection

from torch import Tensor

from megatron_rl.models.stacked_experts import Stacking

TARGET = re.compile(r"(.*\.)?(gate_up_proj|up_proj|down_proj)")
_IN_THE_MODELS_ORDER = ("gate_up_proj", "up_proj", "down_proj")


def wrappers(experts: str, targets: Collection[str]) -> dict[str, str]:
    """For each targeted tensor of the module `experts`, the module that has its adapter. Each wraps the one before."""
    own = (f"{experts}.{name}" for name in _IN_THE_MODELS_ORDER)
    chosen = [name for name in own if name in targets]
    return {name: experts + ".base_layer" * depth for depth, name in enumerate(reversed(chosen))}


def to_peft(name: str, down: Tensor, up: Tensor, stacking: Stacking) -> tuple[Tensor, Tensor]:
    if stacking.is_interleaved and name.endswith("gate_up_proj"):
        up = up.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
    return down.flatten(0, 1), up.permute(1, 2, 0).flatten(1)


def of_one_expert(down: Tensor, up: Tensor, expert: int, experts: int) -> tuple[Tensor, Tensor]:
    """From peft's A and B. The outputs stay in the model's order."""
    return down.unflatten(0, (experts, -1))[expert], up.unflatten(1, (-1, experts))[:, :, expert]
