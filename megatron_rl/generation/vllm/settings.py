"""What a run asks of its vLLM servers."""

from dataclasses import dataclass
from pathlib import Path

from megatron_rl.envs.prompting import Tokenizer
from megatron_rl.errors import UserError
from megatron_rl.generation.protocol import Sampling
from megatron_rl.generation.vllm.server import Description
from megatron_rl.models.huggingface import HuggingFaceModel

RAW, PROCESSED = "raw_logprobs", "processed_logprobs"


def fitting_modes(sampling: Sampling, temperature: float) -> tuple[str, ...]:
    """The `--logprobs-mode`s that give a trainer's log-probs at `temperature`, which know no top-k or top-p."""
    truncates = sampling.temperature > 0 and (sampling.top_k > 0 or 0 < sampling.top_p < 1)
    fits = {PROCESSED: not truncates and temperature == sampling.logprob_temperature, RAW: temperature == 1}
    return tuple(mode for mode in fits if fits[mode])


@dataclass(frozen=True)
class VllmSettings:
    urls: tuple[str, ...]
    model: HuggingFaceModel
    tokenizer: Tokenizer
    max_length: int
    logprobs_modes: tuple[str, ...]
    """Those that fit. With none, the servers' log-probs are dropped."""
    weights_dir: Path | None
    """None if the weights go by NCCL."""
    push_interval: int = 1
    timeout: float = 600.0

    def check(self, url: str, server: Description) -> None:
        modes = self.logprobs_modes or (PROCESSED, RAW)
        if server.logprobs_mode not in modes:
            raise UserError(
                f"{url} reports {server.logprobs_mode}, which with these sampling settings are not the trainer's "
                f"log-probs; start it with --logprobs-mode {modes[0]}"
            )
        if server.max_length < self.max_length:
            raise UserError(
                f"{url} takes {server.max_length} tokens, and sequences may reach {self.max_length}; raise its "
                f"--max-model-len, or pass --inference-max-seq-length {server.max_length}"
            )
        if self.weights_dir is None and server.transfer_backend != "nccl":
            raise UserError(
                f"""{url} cannot receive weights by NCCL; start it with --weight-transfer-config '{{"backend": """
                """"nccl"}', or pass --rl-vllm-push folder"""
            )
