"""Exporting the policy while it trains."""

from pathlib import Path
from typing import Any

from megatron_rl.models.export import write_export
from megatron_rl.models.lora_export import gather_adapters, write_adapter
from megatron_rl.models.weights import gather_weights
from megatron_rl.runtime.heartbeat import HEARTBEAT
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.training.settings import Export


def export_policy(export: Export, chunks: list[Any], folder: Path, ranks: Ranks) -> None:
    """Every rank calls this."""
    dtype = chunks[0].config.params_dtype
    if export.adapter is None:
        tensors = HEARTBEAT.beating(gather_weights(export.model, chunks))
        write_export(export.model, tensors, folder, dtype, ranks.rank, ranks.gather)
        return
    adapters = gather_adapters(chunks, ranks.gather)
    if ranks.rank == 0:
        write_adapter(export.adapter, export.model, adapters, folder, dtype)
