"""The collectives that Megatron uses and gloo, unlike NCCL, does not quite have."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from megatron_rl.device.patching import wrap


def adapt_collectives() -> None:
    # Experts cut by tensor parallelism gather pieces of unequal size.
    wrap("torch.distributed:all_gather", _with_unequal_pieces)
    # Gloo fills the output on a thread of its own, which is outside the engine's inference mode.
    for module in ("layers", "mappings"):
        for name in ("dist_all_gather_func", "dist_reduce_scatter_func"):
            wrap(f"megatron.core.tensor_parallel.{module}:{name}", _through_a_normal_tensor)


def _with_unequal_pieces(all_gather: Callable[..., object]) -> Callable[..., object]:
    def gather(pieces: list[Tensor], own: Tensor, group: ProcessGroup | None = None, async_op: bool = False) -> object:
        if all(piece.shape == own.shape for piece in pieces):
            return all_gather(pieces, own, group, async_op)
        pieces[torch.distributed.get_rank(group)].copy_(own)
        for rank, piece in enumerate(pieces):
            torch.distributed.broadcast(piece, group=group, group_src=rank)
        return None

    return gather


def _through_a_normal_tensor(collective: Callable[..., object]) -> Callable[..., object]:
    def run(output: Tensor, *args: object, **kwargs: object) -> object:
        if not output.is_inference():
            return collective(output, *args, **kwargs)
        with torch.inference_mode(False):
            result = torch.empty_like(output)
        collective(result, *args, **kwargs)
        output.copy_(result)
        return None

    return run
