"""For each family, the config keys that give a model of some size all of that family's kinds of layer."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from megatron_rl.preflight.workload import Size

type Keys = dict[str, object]

_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 10.0, "original_max_position_embeddings": 4096}


class Kind(NamedTuple):
    model_type: str
    keys: Callable[["Size"], Keys]
    with_experts: str | None = None
    """The `model_type` that it has then. One that equals the other always has them."""
    rate: float = 1.0
    """A factor on the learning rate. Layers that gate their outputs learn more slowly."""


def _qwen_experts(size: "Size") -> Keys:
    if not size.experts:
        return {}
    return {"num_experts": size.experts, "num_experts_per_tok": 4, "moe_intermediate_size": size.hidden // 2}


def _qwen3(size: "Size") -> Keys:
    return _qwen_experts(size) | ({"norm_topk_prob": True} if size.experts else {})


def _every_other(size: "Size", kind: str) -> list[str]:
    return [kind if layer % 2 == 0 else "full_attention" for layer in range(size.layers)]


def _delta(size: "Size") -> Keys:
    return {
        "layer_types": _every_other(size, "linear_attention"),
        "linear_num_key_heads": size.heads,
        "linear_num_value_heads": 2 * size.heads,
        "linear_key_head_dim": size.head_dim,
        "linear_value_head_dim": size.head_dim,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
        **_qwen_experts(size),
        **({"shared_expert_intermediate_size": size.hidden // 2} if size.experts else {}),
    }


def _mistral(size: "Size") -> Keys:
    return {"sliding_window": size.longest // 3}


def _gpt_oss(size: "Size") -> Keys:
    experts = {"num_local_experts": size.experts, "num_experts_per_tok": 4, "intermediate_size": size.hidden // 2}
    return _mistral(size) | experts | {"rope_parameters": _YARN}


def _gemma3(size: "Size") -> Keys:
    thetas = {"sliding_attention": 1e4, "full_attention": 1e6}
    return _mistral(size) | {
        "layer_types": _every_other(size, "sliding_attention"),
        "rope_parameters": {kind: {"rope_type": "default", "rope_theta": theta} for kind, theta in thetas.items()},
        "query_pre_attn_scalar": size.head_dim,
        "tie_word_embeddings": False,  # its scaled embedding would have each token predict itself
    }


def _glm(size: "Size") -> Keys:
    return {
        "n_routed_experts": size.experts,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": size.hidden // 2,
        "first_k_dense_replace": 1,
        "routed_scaling_factor": 1.5,
        "n_group": 4,
        "topk_group": 2,
    }


def _deepseek(size: "Size") -> Keys:
    """With heads of 128, these are DeepSeek-V3's own widths."""
    return _glm(size) | {
        "num_key_value_heads": size.heads,
        "head_dim": size.head_dim // 2,
        "qk_rope_head_dim": size.head_dim // 2,
        "qk_nope_head_dim": size.head_dim,
        "v_head_dim": size.head_dim,
        "kv_lora_rank": 4 * size.head_dim,
        "q_lora_rank": size.hidden // 2,
        "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
    }


FAMILIES = {
    "qwen3": Kind("qwen3", _qwen3, "qwen3_moe"),
    "qwen3_5": Kind("qwen3_5_text", _delta, "qwen3_5_moe_text", rate=2.5),
    "qwen3_next": Kind("qwen3_next", _delta, "qwen3_next", rate=2.5),
    "mistral": Kind("mistral", _mistral),
    "gpt_oss": Kind("gpt_oss", _gpt_oss, "gpt_oss"),
    "gemma3": Kind("gemma3_text", _gemma3),
    "glm4_moe": Kind("glm4_moe", _glm, "glm4_moe"),
    "deepseek_v3": Kind("deepseek_v3", _deepseek, "deepseek_v3"),
}
