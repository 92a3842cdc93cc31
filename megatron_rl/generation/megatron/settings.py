"""What Megatron's engine is built from."""

import dataclasses
from dataclasses import dataclass

from megatron.training.config.inference_config import InferenceSetupConfig

from megatron_rl.envs.prompting import Tokenizer
from megatron_rl.generation.megatron.graphs import Graphs


@dataclass(frozen=True)
class EngineSettings:
    setup: InferenceSetupConfig
    """The `--inference-*` flags."""
    vocab_size: int
    tokenizer: Tokenizer
    least_cache_gb: float | None = None
    """If set, the cache may shrink to this, to fit the free memory."""
    offloads_cache: bool = False
    """To plain host memory, which Megatron's flags allow only with the fixed addresses that graphs need."""
    graphs: Graphs | None = None

    @property
    def cache_stays(self) -> bool:
        return self.setup.kv_cache_management_mode == "persist" and not self.offloads_cache

    def fitted_to(self, room_gb: float) -> "EngineSettings":
        if self.least_cache_gb is None:
            return self
        room_gb -= self.setup.inference_dynamic_batching_prefix_caching_mamba_gb or 0
        size = max(self.least_cache_gb, min(room_gb, self.setup.inference_dynamic_batching_buffer_size_gb))
        return dataclasses.replace(
            self, setup=dataclasses.replace(self.setup, inference_dynamic_batching_buffer_size_gb=size)
        )

    @property
    def has_raw_logprobs(self) -> bool:
        return self.setup.inference_dynamic_batching_logprobs_mode == "raw_logprobs"
