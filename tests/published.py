"""The sizes of published models. Most are transformers' defaults for their `model_type`."""

import transformers

_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 40.0, "original_max_position_embeddings": 4096}
_GEMMA = {"hidden_size": 5376, "intermediate_size": 21504, "num_hidden_layers": 62, "sliding_window": 1024}
_GEMMA |= {"num_attention_heads": 32, "num_key_value_heads": 16, "head_dim": 128, "query_pre_attn_scalar": 168}
_LATENT = {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}, "max_position_embeddings": 163840}
_VL = {"num_attention_heads": 32, "head_dim": 128}
_VL_8B = _VL | {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_key_value_heads": 8}
_VL_30B = _VL | {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 48, "num_key_value_heads": 4}
_VL_30B |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
PUBLISHED = {  # with the billions of parameters in the language model, as their names or model cards give them
    "Qwen3.5-9B": (9, "qwen3_5", {"vision_config": {"out_hidden_size": 4096}}),
    "Qwen3.5-35B-A3B": (35, "qwen3_5_moe", {"vision_config": {"out_hidden_size": 2048}}),
    "Qwen3-Next-80B-A3B": (80, "qwen3_next", {}),
    "Qwen3-VL-8B": (8, "qwen3_vl", {"text_config": _VL_8B, "vision_config": {"out_hidden_size": 4096}}),
    "Qwen3-VL-30B-A3B": (31, "qwen3_vl_moe", {"text_config": _VL_30B, "vision_config": {"out_hidden_size": 2048}}),
    "gpt-oss-20b": (21, "gpt_oss", {"num_hidden_layers": 24, "num_local_experts": 32}),
    "Gemma-3-27B": (27, "gemma3", {"text_config": _GEMMA}),
    "Mistral-7B": (7, "mistral", {}),
    "GLM-4.5-Air": (107, "glm4_moe", {"head_dim": 128, "attention_bias": True}),
    "GLM-4.7-Flash": (30, "glm4_moe_lite", {}),
    "DeepSeek-V3": (671, "deepseek_v3", _LATENT),
}


def config_of(name):
    _, model_type, keys = PUBLISHED[name]
    return transformers.AutoConfig.for_model(model_type, **keys)
