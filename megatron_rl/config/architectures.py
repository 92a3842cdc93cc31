"""What a family's layers ask of the other flags, and what they do not go with."""

from megatron_rl.config import layout
from megatron_rl.config.flags import Flags
from megatron_rl.config.start import Start
from megatron_rl.device import delta_rule, machine
from megatron_rl.errors import UserError

# The tables list argument names, separated by white space.
_ONLY_FROM_A_FAMILY = """
    window_size window_attn_skip_freq softmax_type layernorm_zero_centered_gamma multi_latent_attention
    linear_attention_freq rotary_scaling_factor"""
_LATENT_SIZES = "q_lora_rank kv_lora_rank qk_head_dim qk_pos_emb_head_dim v_head_dim attention_latent_norm_epsilon"
_DELTA_NET_SIZES = """
    linear_conv_kernel_dim linear_key_head_dim linear_value_head_dim linear_num_key_heads linear_num_value_heads"""
_DELTA_NET_KERNELS = """
    gdn_kernel_backend gdn_pre_gated_delta_rule_fusion gdn_gated_output_norm_fusion gdn_conv_pad_alignment
    linear_cp_mode linear_cp_layout"""
_BLOCK_SIZE = "inference_dynamic_batching_block_size"
_LATENT_BLOCK = 64
_DELTA_NET_BLOCK = 256
"""The engine has room for a state at the end of each block of a step's tokens, so small blocks would cost gigabytes."""


def resolve_architecture(flags: Flags, start: Start) -> Flags:
    own = start.huggingface.flags if start.huggingface else {}
    for name in _ONLY_FROM_A_FAMILY.split():
        is_megatrons_yarn = name == "rotary_scaling_factor" and flags.position_embedding_type == "yarn"
        if flags[name] != own.get(name, flags.defaults[name]) and not is_megatrons_yarn:
            flag = flags.given.get(name, f"the checkpoint's {name}")
            raise UserError(
                f"{flag} is not supported unless --hf-model has that architecture; name such a model, of which a "
                "checkpoint needs only the config"
            )
    is_half = flags.bf16 or flags.fp16
    if flags.moe_router_enable_expert_bias and flags.rl_vllm_push == "nccl" and is_half:
        raise UserError("--rl-vllm-push nccl would round the routers' float32 biases; use --rl-vllm-push folder")
    if start.huggingface and start.huggingface.quantisation and flags.rl_generator == "vllm":
        raise UserError(
            f"vLLM would run {flags.hf_model} quantised, and could not take the trained weights; "
            f"run megatron-rl export {flags.hf_model} OUT, and use OUT here and on the servers"
        )
    if flags.num_experts and flags.add_bias_linear:
        flags = _keep_experts_whole(flags)
    if flags.multi_latent_attention:
        flags = _resolve_latent_attention(flags)
    else:
        flags.no_effect(_LATENT_SIZES.split(), "on a model without latent attention")
    return _resolve_delta_nets(flags)


def _keep_experts_whole(flags: Flags) -> Flags:
    for name in ("expert_tensor_parallel_size", "rl_inference_expert_tensor_model_parallel_size"):
        if (flags[name] or 1) > 1 and name in flags.given:
            raise UserError(
                f"{flags.given[name]} cannot cut experts that have biases; use --expert-model-parallel-size instead"
            )
    return flags.with_values(expert_tensor_parallel_size=1)


def _resolve_latent_attention(flags: Flags) -> Flags:
    if "mla_up_proj" in (flags.recompute_modules or ()):
        raise UserError("--recompute-modules mla_up_proj is not supported; use core_attn, or full recomputation")
    if layout.uses_engine(flags) and flags.with_defaults(**{_BLOCK_SIZE: _LATENT_BLOCK})[_BLOCK_SIZE] != _LATENT_BLOCK:
        raise UserError(
            f"Megatron keeps latents in blocks of {_LATENT_BLOCK} tokens; remove {flags.given[_BLOCK_SIZE]}"
        )
    has_server = flags.rl_generator == "vllm" or flags.rl_reference_url
    if has_server and flags.layernorm_epsilon != flags.attention_latent_norm_epsilon:
        flags.warn(
            f"vLLM norms latents with an epsilon of {flags.layernorm_epsilon}, where this run, like transformers, uses "
            f"{flags.attention_latent_norm_epsilon}; their log-probs will differ a little more"
        )
    flags.no_effect(["flash_attention_version"], "on latent attention, which generates by this package's kernel")
    return flags.with_values(**{_BLOCK_SIZE: _LATENT_BLOCK})


def _resolve_delta_nets(flags: Flags) -> Flags:
    flags.no_effect(_DELTA_NET_KERNELS.split(), "as gated delta layers choose their own kernels")
    flags = flags.without(_DELTA_NET_KERNELS.split())
    if not flags.linear_attention_freq:
        flags.no_effect(_DELTA_NET_SIZES.split(), "on a model without gated delta layers")
        return flags
    if flags.rl_training_cuda_graphs:
        raise UserError("--rl-training-cuda-graphs does not go with gated delta layers, whose calls vary; remove it")
    if machine.has_gpu():
        flags = flags.with_defaults(**{_BLOCK_SIZE: _DELTA_NET_BLOCK})
        missing = None if machine.assumed else delta_rule.fla_lack()
        lack = "--deterministic-mode is on" if flags.deterministic_mode else missing
        if lack and (flags.bf16 or flags.fp16) and not flags.skip_train:
            flags.warn(f"gated delta layers train in plain PyTorch, which is slow, as {lack}")
    return flags.with_values(gdn_kernel_backend="torch")  # with which Megatron's constructor asks for nothing
