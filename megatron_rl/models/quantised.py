"""What FP8 layers need: their weights in and out at full precision, and aligned sizes."""

import torch
import torch.distributed as dist
from megatron.core import fp8_utils
from megatron.core.extensions import transformer_engine as te
from megatron.core.transformer import MegatronModule, TransformerConfig
from torch import Tensor

from megatron_rl.errors import UserError


def alignment(config: TransformerConfig) -> int:
    """Each side of a matmul is a multiple of this on every rank, the count of tokens included."""
    return fp8_utils.get_fp8_align_size(config.fp8_recipe) if config.fp8 else 1


def check_sizes(config: TransformerConfig) -> None:
    ranks, heads = config.tensor_model_parallel_size, config.num_attention_heads
    sizes = {
        "hidden size": config.hidden_size,
        "attention output size": heads * config.kv_channels // ranks,
        "size of queries, keys and values": (heads + 2 * config.num_query_groups) * config.kv_channels // ranks,
        "MLP hidden size": config.ffn_hidden_size // ranks,
    }
    if config.linear_attention_freq:
        keys, values = config.linear_num_key_heads * config.linear_key_head_dim, config.linear_num_value_heads
        sizes["gated delta projection"] = 2 * (keys + values * (config.linear_value_head_dim + 1)) // ranks
    if config.multi_latent_attention:
        sizes |= {"size of latent keys": config.kv_lora_rank, "size of latent queries": config.q_lora_rank or 0}
    if config.num_moe_experts:
        sizes["experts' hidden size"] = config.moe_ffn_hidden_size // config.expert_tensor_parallel_size
        sizes["shared experts' hidden size"] = (config.moe_shared_expert_intermediate_size or 0) // ranks
    for name, size in sizes.items():
        if size % alignment(config):
            raise UserError(
                f"FP8 needs sizes that are multiples of {alignment(config)}, and on one rank a model's {name} is "
                f"{size}; use less tensor parallelism, or remove --fp8-format"
            )


def fill(parameter: Tensor, values: Tensor) -> None:
    parameter.copy_(values.to(parameter.device, parameter.dtype))
    if hasattr(parameter, "get_high_precision_init_val"):
        parameter.get_high_precision_init_val().copy_(values)  # the optimizer makes its master weights of these


def precise(parameter: Tensor, copies: dist.ProcessGroup) -> Tensor:
    """A quantised parameter from its master weights, if it has any. Every rank of `copies` must call this."""
    if not fp8_utils.is_float8tensor(parameter):
        return parameter.detach()
    # The distributed optimizer gives out consecutive pieces in the ranks' order, and again for each further instance.
    piece = getattr(parameter, "main_param", None)
    counts = torch.zeros(copies.size(), dtype=torch.long, device=parameter.device)
    counts[copies.rank()] = 0 if piece is None else len(piece)
    dist.all_reduce(counts, group=copies)
    if not counts.any():
        return parameter.detach().dequantize()
    whole = torch.zeros(parameter.numel(), dtype=parameter.dtype, device=parameter.device)
    if piece is not None and (start := int(counts[: copies.rank()].sum())) < len(whole):
        whole[start : start + len(piece)] = piece.detach()
    dist.all_reduce(whole, group=copies)
    return whole.view(parameter.shape)


def quantise_only_in_training(chunks: list[MegatronModule]) -> list[MegatronModule]:
    """A pre-wrap hook for delayed scaling, whose scales are measured in training passes.

    Any other pass would be cast with scales that were not made for it, and would leave its maxima in their history.
    """
    as_configured = te.TEQuantizationRecipe(override_quantized_autocast=False)
    for module in (module for chunk in chunks for module in chunk.modules()):
        if hasattr(module, "te_quant_params"):
            module.te_quant_params = te.TEQuantizationParams(as_configured, te.TEQuantizationRecipe())
    return chunks
