"""Exporting the policy while it trains."""

from dataclasses import dataclass
from pathlib import Path

from megatron.core.transformer import MegatronModule
from megatron.core.utils import unwrap_model

from megatron_rl.device.offload import release_pinned_memory
from megatron_rl.metrics.record import keep_last
from megatron_rl.models.export import write_export
from megatron_rl.models.huggingface import HuggingFaceModel
from megatron_rl.models.lora import Lora, gather_adapters, write_adapter
from megatron_rl.models.weights import gather_weights
from megatron_rl.runtime.heartbeat import HEARTBEAT
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.storage.checkpoints import iteration_name


@dataclass(frozen=True)
class Export:
    model: HuggingFaceModel
    interval: int
    """The last iteration is exported too."""
    adapter: Lora | None = None
    """If set, only the adapters are."""
    keep_last: int | None = None


def export_policy(export: Export, policy: list[MegatronModule], output_dir: Path, iteration: int, ranks: Ranks) -> None:
    """Every rank calls this."""
    release_pinned_memory()
    chunks, folder = unwrap_model(policy), output_dir / "hf" / iteration_name(iteration)
    dtype = chunks[0].config.params_dtype
    if export.adapter is None:
        tensors = HEARTBEAT.beating(gather_weights(export.model, chunks))
        write_export(export.model, tensors, folder, dtype, ranks.rank, ranks.gather)
    else:
        adapters = gather_adapters(chunks, ranks.gather)
        if ranks.rank == 0:
            write_adapter(export.adapter, export.model, adapters, folder, dtype)
    if ranks.rank == 0:
        keep_last(output_dir, "hf", export.keep_last)
