"""A tiny model of each family whose layers are not Llama's, with every feature that it has in use."""

import functools
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests import oracle, tiny

WINDOW = 7
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 64}
DELTA = {
    "head_dim": 16,
    "layer_types": ["linear_attention", "linear_attention", "linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5},
}
SHARED = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 16,
}
SIGMOID = {"n_routed_experts": 8, "num_experts_per_tok": 4, "moe_intermediate_size": 16, "routed_scaling_factor": 1.7}
LATENT = SIGMOID | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 6,
    "rms_norm_eps": 1e-3,
}
GEMMA = {
    "head_dim": 16,
    "query_pre_attn_scalar": 10,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention", "sliding_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 1000.0, "factor": 8.0},
    },
}
UNTIED = {"tie_word_embeddings": False}
FAMILIES = {
    "qwen3_5": ("qwen3_5_text", DELTA),
    "qwen3_5_moe": ("qwen3_5_moe_text", DELTA | SHARED | UNTIED),
    "qwen3_next": (
        "qwen3_next",
        DELTA | SHARED | UNTIED | {"mlp_only_layers": [1], "rope_parameters": YARN | {"partial_rotary_factor": 0.5}},
    ),
    "gpt_oss": (
        "gpt_oss",
        UNTIED
        | {"head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": WINDOW}
        | {"swiglu_limit": 1.5, "rope_parameters": YARN | {"truncate": False}},
    ),
    "gemma3": ("gemma3_text", GEMMA),
    "mistral": ("mistral", {"sliding_window": WINDOW}),
    "qwen3 with yarn": (
        "qwen3",
        {"head_dim": 16, "rope_parameters": YARN}
        | {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 3},
    ),
    "glm4_moe": ("glm4_moe", SIGMOID | UNTIED | {"head_dim": 16, "attention_bias": True, "use_qk_norm": True}),
    "deepseek_v3": (
        "deepseek_v3",
        LATENT
        | UNTIED
        | {"q_lora_rank": 24, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
        | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
    ),
    "glm4_moe_lite": ("glm4_moe_lite", LATENT | {"q_lora_rank": None, "rope_interleave": False}),
}
_FOLDER = tempfile.TemporaryDirectory(prefix="megatron-rl-families-")


@functools.cache
def folder_of(family, seed=0, dtype=torch.float32):
    """Made once in each test process. Do not change it."""
    return make(Path(_FOLDER.name) / f"{family.replace(' ', '_')}-{seed}-{dtype}", family, seed, dtype)


def make(folder, family, seed=0, dtype=torch.float32, **overrides):
    model_type, settings = FAMILIES[family]
    tiny.make_model(folder, model_type, seed, dtype, **settings | overrides)
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if name.endswith(("e_score_correction_bias", "_proj_bias")):
            tensors[name] = 0.2 * torch.randn(tensor.shape, dtype=torch.float32 if "score" in name else dtype)
        elif name.endswith("A_log"):  # at transformers' first rates, a state is gone within a token or two
            tensors[name] = torch.empty_like(tensor).uniform_(-4, 0)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def as_released(folder, family):
    """Inside its vision-language model, with a tower that is not trained. Qwen's also predicts further tokens."""
    text = oracle.load(folder_of(family))
    if family == "gemma3":
        vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        settings = {"vision_config": vision | {"image_size": 8, "patch_size": 4}, "mm_tokens_per_image": 4}
    else:
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
        settings = {"vision_config": vision | {"num_position_embeddings": 16, "patch_size": 4}}
    tied = {"tie_word_embeddings": text.config.tie_word_embeddings}
    config = transformers.AutoConfig.for_model(family, text_config=text.config.to_dict(), **settings, **tied)
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.generation_config.eos_token_id = [tiny.STOP, tiny.SECOND_STOP]
    whole.save_pretrained(folder, save_original_format=family == "gemma3")  # Qwen's experts are then stacked
    tiny.make_tokenizer().save_pretrained(folder)
    if family != "gemma3":
        more = {"mtp.fc.weight": torch.randn(32, 64), "mtp.layers.0.mlp.experts.0.up_proj.weight": torch.randn(24, 32)}
        save_file(load_file(folder / "model.safetensors") | more, folder / "model.safetensors", {"format": "pt"})
    return folder
