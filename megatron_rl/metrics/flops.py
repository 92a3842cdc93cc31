"""The arithmetic that a training step needs, from which a run reports its MFU."""

from dataclasses import dataclass

from megatron.core.transformer import MegatronModule, TransformerConfig
from megatron.core.transformer.attention import Attention
from megatron.core.utils import unwrap_model
from torch import Tensor

from megatron_rl.runtime.ranks import Ranks


@dataclass(frozen=True)
class Flops:
    """Of a forward and a backward pass. A shared prompt counts once, and nothing that is computed again counts."""

    token: float
    loss_token: float
    attended_pair: float

    @classmethod
    def of_model(cls, policy: list[MegatronModule], vocab_size: int, ranks: Ranks) -> "Flops":
        """Every rank calls this. A weight costs 2 in each of three matmuls, or of two if it is frozen."""
        chunks, config = unwrap_model(policy), policy[0].config
        weights = attention_layers = 0.0
        for chunk in chunks:
            attention_layers += sum(isinstance(module, Attention) for module in chunk.modules())
            for name, parameter in chunk.decoder.named_parameters():
                if parameter.ndim == 2:
                    weights += (6 if parameter.requires_grad else 4) * _used_by_a_token(name, parameter, config)
        copies = ranks.size / config.pipeline_model_parallel_size
        weights, attention_layers = (sum(ranks.gather(own)) / copies for own in (weights, attention_layers))
        head = (4 if hasattr(chunks[0], "adapters") else 6) * vocab_size * config.hidden_size
        return cls(weights, head, 12 * attention_layers * config.num_attention_heads * config.kv_channels)

    def of_step(self, tokens: int, loss_tokens: int, attended_pairs: float) -> float:
        return self.token * tokens + self.attended_pair * attended_pairs + self.loss_token * loss_tokens


def _used_by_a_token(name: str, shard: Tensor, config: TransformerConfig) -> float:
    """How many of the whole model's weights this rank's parameter stands for."""
    if ".experts." in name:
        ranks = config.expert_model_parallel_size * config.expert_tensor_parallel_size
        return shard.numel() * ranks * config.moe_router_topk / config.num_moe_experts
    is_cut = ".router." not in name and not name.endswith("gate_weight") and "latent_proj" not in name
    return shard.numel() * (config.tensor_model_parallel_size if is_cut else 1)
