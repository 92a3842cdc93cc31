"""Shrinking a Hugging Face config, by the names that transformers gives its sizes. Every kind of layer stays."""

import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from megatron_rl.jsonl import JsonObject

HIDDEN, HEADS, HEAD_DIM, MLP, EXPERTS, MOST_CHOSEN, EXPERT_MLP = 32, 4, 32, 64, 8, 4, 16
FEWEST_LAYERS = 4
"""No family has more kinds of layer."""
NEW_TOKENS = 16
"""In a response of one turn."""
WINDOW = 12
"""Shorter than most prompts, so that it cuts them."""
_SIZES = {
    **dict.fromkeys(("hidden_size", "pooler_hidden_size", "embedding_size", "n_embd"), HIDDEN),
    **dict.fromkeys(("num_attention_heads", "n_head"), HEADS),
    **dict.fromkeys(("head_dim", "query_pre_attn_scalar"), HEAD_DIM),
    "intermediate_size": MLP,
    "sliding_window": WINDOW,
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), EXPERTS),
    "moe_intermediate_size": EXPERT_MLP,
    **dict.fromkeys(("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"), 24),
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 12,
    # Tensor- and context-parallel ranks both share out the key heads.
    "linear_num_key_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "mamba_num_heads": 8,
    "mamba_head_dim": 8,
    "n_groups": 2,
    "ssm_state_size": 8,
    "chunk_size": 16,
}
_OF_A_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_heads": 2}
_OF_A_TOWER |= {"num_hidden_layers": 2, "depth": 2, "out_hidden_size": HIDDEN}


class Shape(NamedTuple):
    layers: int
    real_tensor_ranks: int = 1


def key_value_heads(heads: int, groups: int, shape: Shape) -> int:
    """As many as queries, or several queries each. Where the real ranks outnumber them, so do the rehearsal's."""
    return HEADS if groups == heads else 1 if groups < max(2, shape.real_tensor_ranks) else 2


def chosen_layers(kinds: Sequence[Hashable], count: int) -> list[int]:
    """The numbers of `count` layers, in order: the first of each kind, and then the earliest others."""
    firsts = sorted({kinds.index(kind) for kind in kinds})
    others = [layer for layer in range(len(kinds)) if layer not in firsts]
    return sorted(itertools.islice(itertools.cycle(firsts + others), count))


def chosen_of_a_hybrid(kinds: Sequence[Hashable], attention: Hashable, count: int) -> list[int]:
    """Each run of layers has every kind and begins with attention, which the engine needs in every pipeline stage."""
    run = sorted(chosen_layers(kinds, FEWEST_LAYERS), key=lambda layer: kinds[layer] != attention)
    return list(itertools.islice(itertools.cycle(run), count))


def shrink(config: JsonObject, shape: Shape) -> JsonObject:
    """`config` has all its keys, as `to_dict` gives them."""
    if not isinstance(config.get("text_config"), dict):
        return config | _sizes(config, shape) | _layers(config, shape.layers) | _routing(config) | _rope(config)
    tower = config.get("vision_config") or {}
    tower = tower | {key: size for key, size in _OF_A_TOWER.items() if key in tower}
    if tower.get("deepstack_visual_indexes"):
        tower["deepstack_visual_indexes"] = [0]
    return config | {"text_config": shrink(config["text_config"], shape)} | ({"vision_config": tower} if tower else {})


def _sizes(config: JsonObject, shape: Shape) -> JsonObject:
    sizes: JsonObject = {key: size for key, size in _SIZES.items() if config.get(key)}
    if groups := config.get("num_key_value_heads"):
        sizes["num_key_value_heads"] = key_value_heads(config["num_attention_heads"], groups, shape)
    if values := config.get("linear_num_value_heads"):
        sizes["linear_num_value_heads"] = sizes["linear_num_key_heads"] * min(
            2, values // config["linear_num_key_heads"]
        )
    if "qk_rope_head_dim" in sizes:  # transformers derives these two
        derived = {"head_dim": sizes["qk_rope_head_dim"]}
        derived["qk_head_dim"] = sizes["qk_nope_head_dim"] + sizes["qk_rope_head_dim"]
        sizes |= {key: size for key, size in derived.items() if key in config}
    elif "rope_parameters" in config:  # without the key, a head would be too narrow for a partial RoPE
        sizes["head_dim"] = HEAD_DIM
    return sizes


def _layers(config: JsonObject, count: int) -> JsonObject:
    real = config.get("num_hidden_layers") or config.get("n_layer") or len(config.get("layers_block_type") or ())
    if not real:
        return {}
    lists = {
        key: value
        for key, value in config.items()
        if "layer" in key and key != "mlp_only_layers" and isinstance(value, list) and len(value) == real
    }
    only_mlps, step = config.get("mlp_only_layers") or (), config.get("decoder_sparse_step") or 1
    first_sparse = config.get("first_k_dense_replace") or 0
    dense = [layer < first_sparse or layer in only_mlps or (layer + 1) % step != 0 for layer in range(real)]
    chosen = chosen_layers(list(zip(dense, *lists.values(), strict=True)), count)
    if "layers_block_type" in lists:
        chosen = chosen_of_a_hybrid(lists["layers_block_type"], "full_attention", count)
    counts = {
        **dict.fromkeys(("num_hidden_layers", "n_layer"), count),
        "first_k_dense_replace": sum(layer < first_sparse for layer in chosen),
        "mlp_only_layers": [place for place, layer in enumerate(chosen) if dense[layer]],
        "decoder_sparse_step": 1,
    }
    picked = {key: [values[layer] for layer in chosen] for key, values in lists.items()}
    return picked | {key: value for key, value in counts.items() if key in config}


def _routing(config: JsonObject) -> JsonObject:
    if not (chosen := config.get("num_experts_per_tok")):
        return {}
    routing = {"num_experts_per_tok": min(chosen, MOST_CHOSEN)}
    if (config.get("topk_group") or 1) < (config.get("n_group") or 1):  # two experts in a group, and two from each
        return routing | {"n_group": EXPERTS // 2, "topk_group": max(1, routing["num_experts_per_tok"] // 2)}
    return routing | {key: 1 for key in ("n_group", "topk_group") if config.get(key)}


def _rope(config: JsonObject) -> JsonObject:
    """An image's three axes of position share out a head's frequencies."""
    rope = config.get("rope_parameters") or {}
    if "mrope_section" not in rope:
        return {}
    frequencies = int(HEAD_DIM * rope.get("partial_rotary_factor", 1.0)) // 2
    third = frequencies // 3
    return {"rope_parameters": rope | {"mrope_section": [frequencies - 2 * third, third, third]}}
