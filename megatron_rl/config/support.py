"""Which of Megatron's flags this package honours. The rest are refused by name, or said to do nothing.

The tables list argument names, separated by white space.
"""

import importlib.util
import math

import numpy as np

from megatron_rl.algorithms.flags import FRACTION, NOT_NEGATIVE, POSITIVE, Range
from megatron_rl.config.algorithm import load, weights_arguments
from megatron_rl.config.flags import Flags
from megatron_rl.config.options import MEGATRON_RL
from megatron_rl.device.machine import gpu_lack
from megatron_rl.errors import UserError

_ENGINE = """
    inference_max_requests enable_chunked_prefill inference_gc_mode max_tokens_to_oom
    inference_dynamic_batching_block_size inference_dynamic_batching_max_requests
    inference_dynamic_batching_buffer_size_gb inference_dynamic_batching_paused_buffer_size_gb
    inference_dynamic_batching_max_tokens inference_dynamic_batching_enable_prefix_caching
    inference_dynamic_batching_prefix_caching_eviction_policy inference_dynamic_batching_async_sched_mode
    inference_dynamic_batching_track_paused_request_events inference_dynamic_batching_track_generated_token_events
    inference_logging_step_interval inference_wandb_logging kv_cache_management_mode static_kv_memory_pointers"""
_ON_GPUS = """
    inference_dynamic_batching_num_cuda_graphs decode_only_cuda_graphs inference_cuda_graph_all_prefills
    inference_cuda_graph_max_tokens inference_dynamic_batching_cuda_graph_mixed_prefill_count
    inference_dynamic_batching_cuda_graph_sizing_distribution cuda_graph_modules cuda_graph_scope_deprecated
    inference_dynamic_batching_unified_memory_level"""
_OF_MAMBA = """
    inference_dynamic_batching_mamba_memory_ratio inference_dynamic_batching_prefix_caching_mamba_gb
    mamba_replay_ssm mamba_replay_buffer_len mamba_inference_conv_states_dtype mamba_inference_ssm_states_dtype"""
# Accepted with a warning: they set up something that the run does not have.
_IDLE = {
    "on this package's own log-prob head": """
        cross_entropy_loss_fusion cross_entropy_fusion_impl fp16_lm_cross_entropy logit_dtype""",
    "in RL, which generates on the dynamic engine": """
        use_legacy_static_engine inference_batch_times_seqlen_threshold output_bert_embeddings bert_embedder_type""",
    "on this package's own sampler, whose draws are the same on any rank": """
        inference_dynamic_batching_sampling_backend offset_sampling_seed_by_dp_rank""",
    "as a group's images are encoded once, outside the engine": """
        inference_dynamic_batching_vision_embedding_cache_max_bytes
        inference_dynamic_batching_allow_stale_multimodal_embeddings""",
    "on this package's attention, which gathers every shard's keys": "cp_comm_type",
    "in Megatron's core layers; --attention-backend chooses the kernel": "use_flash_attn",
    "in Megatron's core layers": "apply_residual_connection_post_layernorm openai_gelu onnx_safe",
    "in Transformer Engine 2": "fp8_interval fp8_wgrad",
    "without FSDP": "keep_fp8_transpose_cache",
}
# In these sections of Megatron's parser, only the arguments listed are implemented.
_IMPLEMENTED = {
    "rl": " ".join(
        ["perform_rl_step", *(flag[2:].split()[0].removeprefix("no-").replace("-", "_") for flag in MEGATRON_RL)]
    ),
    "inference": " ".join(
        [
            "inference_max_seq_length inference_dynamic_batching_logprobs_mode",
            _ENGINE,
            _ON_GPUS,
            _OF_MAMBA,
            *_IDLE.values(),
        ]
    ),
    "data and dataloader": "seq_length",
    "validation": "eval_iters eval_interval start_eval_at_iter skip_train",
    "mla": """
        q_lora_rank kv_lora_rank qk_head_dim qk_pos_emb_head_dim v_head_dim attention_latent_norm_epsilon""",
    "experimental_attention_variant": "linear_attention_freq",
    **dict.fromkeys(["vision", "heterogeneous architecture"], ""),
    **dict.fromkeys(["dataloader", "sft", "varlen dataset", "wide residual"], ""),
    **dict.fromkeys(["In-process restart", "offline distillation: teacher logits saving"], ""),
    "offline distillation: cached logits loading": "",
}
# Left over in scripts that began as pretraining's.
_HARMLESS = """
    mock_data data_cache_path create_attention_mask_in_dataloader split num_workers dataloader_type
    num_dataset_builder_threads mmap_bin_files eod_mask_loss"""
_ASYNCHRONOUS = """
    rl_partial_rollouts rl_generation_lag rl_max_inflight_requests rl_submission_granularity
    rl_consumption_granularity"""
_NEEDS_GPU = """
    distributed_backend refit_method log_energy record_memory_history log_device_memory_used nccl_ub
    gpu_sniff_test_interval"""

_UNSUPPORTED = {
    "each replica calls its own engine, with no coordinator, server or transfer of KV caches": """
        inference_coordinator_port coordinator_host host inference_use_synchronous_zmq_collectives
        inference_text_gen_server_logging inference_shards disagg_kv_transport_backend
        inference_dynamic_batching_prefix_caching_coordinator_policy
        inference_dynamic_batching_prefix_caching_routing_alpha inference_dynamic_batching_prefix_cache_ttl_seconds
        inference_dynamic_batching_media_cache_coordinator_policy
        inference_dynamic_batching_media_cache_routing_weight""",
    "rewards and episodes get a response's whole text, unparsed": "rl_inference_parsers",
    "this release does not have those kernels": """
        fp4 tp_comm_overlap spec external_cuda_graph optimizer_cuda_graph batch_invariant_mode flash_decode
        defer_embedding_wgrad_compute init_model_with_meta_device inference_moe_token_dispatcher_type""",
    "this release does not have that kind of attention": """
        attention_dropout attn_logit_softcapping
        experimental_attention_variant apply_query_key_layer_scaling qk_clip log_max_attention_logit
        attention_cp_layout hierarchical_context_parallel_sizes""",
    "this release does not have that architecture": """
        mtp_num_layers enable_mhc_connections mrope_section fp32_residual_connection moe_use_upcycling
        moe_num_hash_layers num_speculative_tokens inference_shortcut_moe_overlap""",
    "a step's batch is set by the rollouts": """
        rampup_batch_size step_batch_size_schedule decrease_batch_size_if_needed iterations_to_skip
        train_full_dataset sequence_packing_scheduler dynamic_context_parallel max_seq_length_per_sample
        max_seqlen_per_dp_cp_rank pad_packed_seq_alignment result_rejected_tracker_filename""",
    "generation and the log-prob head read each rank's weights directly": """
        use_torch_fsdp2 use_megatron_fsdp tensor_parallel_num_weight_shards
        expert_tensor_parallel_num_weight_shards tensor_parallel_num_sequence_shards""",
    "a token's experts must depend on its own sequence alone": """
        moe_expert_capacity_factor moe_expert_rank_capacity_factor moe_input_jitter_eps
        moe_router_force_load_balancing moe_router_force_biased""",
    "a layer takes a whole bin in one call": """
        mlp_chunks_for_training mlp_chunks_for_prefill overlap_moe_expert_parallel_comm""",
    "the loss is divided by the step's tokens, not its ranks": "ddp_average_in_collective",
    "a run continues from the checkpoints in --save alone": "non_persistent_save_interval non_persistent_ckpt_type",
    "the trainer uses that hook itself": "tensor_metrics",
    "FP8 is the one quantised format, and --fp8-recipe sets it for every layer": """
        fp4_param_gather fp4_recipe fp4_quantizer_factory fp8_quantizer_factory te_precision_config_file
        use_kitchen_attention kitchen_attention_backend moe_dispatch_fwd_dtype moe_combine_bwd_dtype""",
    "the log-prob head is never quantised": "fp8_output_proj cross_entropy_mxfp8_grad",
    "the layers are built from Transformer Engine's modules, with one parameter for each weight": """
        use_transformer_engine_op_fuser use_grouped_gemm_for_dense_mlp use_grouped_gemm_for_shared_expert
        moe_use_grouped_tensor moe_single_grouped_weight moe_single_grouped_bias""",
    "a weight's gradient is computed in its layer's backward pass": """
        delay_wgrad_compute overlap_dispatch_backward_with_experts_wgrad""",
    "Transformer Engine offloads activations of one fixed shape, and bins differ": """
        cpu_offloading_num_layers fine_grained_activation_offloading""",
    "it changes which experts a token is sent to": "moe_router_padding_for_quantization moe_router_padding_for_fp8",
}

_RANGES = {
    POSITIVE: """
        grpo_prompts_per_step grpo_group_size grpo_iterations rl_eval_samples rl_max_new_tokens rl_dry_run
        rl_sequence_packing_max_sequences_per_bin seed seq_length
        train_iters train_samples global_batch_size micro_batch_size log_interval save_interval
        inference_max_seq_length inference_max_requests inference_dynamic_batching_max_requests
        inference_dynamic_batching_block_size inference_dynamic_batching_buffer_size_gb
        tensor_model_parallel_size pipeline_model_parallel_size context_parallel_size
        expert_model_parallel_size expert_tensor_parallel_size refit_execution_batch_bytes
        rl_inference_tensor_model_parallel_size rl_inference_pipeline_model_parallel_size
        rl_inference_expert_model_parallel_size rl_inference_expert_tensor_model_parallel_size rl_reward_workers
        max_tokens_to_oom rl_keep_checkpoints rl_keep_rollouts rl_keep_exports save_retain_interval ckpt_step
        rl_endpoint_port exit_interval distributed_timeout_minutes distributed_timeout_seconds_after_init rl_peak_tflops
        rl_vllm_timeout rl_vllm_push_interval rl_epochs""",
    Range("positive, or -1 for all", lambda value: value > 0 or value == -1): "rl_prompts_per_eval",
    NOT_NEGATIVE: """
        lr min_lr weight_decay rl_default_temperature rl_eval_temperature rl_export_hf_interval
        rl_rollout_bank_max_bytes inference_logging_step_interval rl_save_interval_minutes rl_max_empty_batches""",
    Range("finite", math.isfinite): "rl_generation_lag",
    FRACTION: "rl_default_top_p rl_max_failed_share",
}


def check_flags(flags: Flags) -> None:
    """Refuse what is not implemented or out of range, and note what will do nothing."""
    _refuse_unsupported(flags)
    for (wanted, is_valid), names in _RANGES.items():
        for name in names.split():
            if name in flags.given and not is_valid(flags[name]):
                raise UserError(f"{flags.given[name]} is {flags[name]}; it must be {wanted}")
    if flags.wandb_project and importlib.util.find_spec("wandb") is None:
        raise UserError("--wandb-project needs the wandb package; run: pip install wandb")
    if flags.rl_export_hf_interval and not flags.hf_model:
        raise UserError("--rl-export-hf-interval needs a config to export with; add --hf-model with this architecture")
    if flags.rl_rollout_only and flags.rl_replay_rollouts:
        raise UserError("--rl-rollout-only has nothing to do with rollouts that are replayed; remove one of the two")
    _check_experts(flags)
    _note_idle_flags(flags)


def _refuse_unsupported(flags: Flags) -> None:
    flags.refuse(_UNSUPPORTED)
    for name in filter(flags.changed, flags.given):
        implemented = _IMPLEMENTED.get(flags.sections[name])
        if implemented is not None and name not in f"{implemented} {_HARMLESS}".split():
            raise UserError(f"{flags.given[name]} is not supported by this release of megatron_rl; remove it")
        if name in _NEEDS_GPU.split():
            flags.require(name, gpu_lack())


def _check_experts(flags: Flags) -> None:
    if flags.moe_enable_routing_replay and not flags.num_experts:
        raise UserError("--moe-enable-routing-replay has nothing to replay, as the model has no experts; remove it")
    if not flags.num_experts:
        flags.no_effect([name for name in flags.given if name.startswith("moe_")], "on a model without experts")
        return
    if balancers := {"sinkhorn", "quantile_balancing"} & set(np.ravel(flags.moe_router_load_balancing_type)):
        raise UserError(
            f"--moe-router-load-balancing-type {balancers.pop()} is not supported: a token's experts must depend "
            "on its own sequence alone; use none"
        )
    moves_bias = flags.moe_router_enable_expert_bias and flags.moe_router_bias_update_rate
    if any(np.ravel(flags.moe_aux_loss_coeff)) or flags.moe_z_loss_coeff or moves_bias:
        flags.warn(
            "--moe-aux-loss-coeff, --moe-z-loss-coeff and expert-bias updates count each bin's rows, "
            "so with them the update depends on the packing and the layout"
        )


def _note_idle_flags(flags: Flags) -> None:
    flags.no_effect(_HARMLESS.split(), "in RL, where prompts come from the environment file")
    for reason, names in _IDLE.items():
        flags.no_effect(names.split(), reason)
    is_supervised = load(flags.rl_algorithm).kind.learns_from == "demonstrations"
    trains_live = not (flags.rl_replay_rollouts or flags.skip_train or is_supervised)
    bank = ["rl_rollout_bank_dir", "rl_rollout_bank_max_bytes"]
    if not flags.rl_durable_rollout_bank:
        flags.no_effect(bank, "without --rl-durable-rollout-bank")
    elif not trains_live:
        flags.no_effect(["rl_durable_rollout_bank", *bank], "when no training rollouts are generated")
    if not trains_live:
        flags.no_effect(_ASYNCHRONOUS.split(), "when no training rollouts are generated")
    if not flags.rl_profile:
        flags.no_effect(["rl_profile_dir"], "without --rl-profile")
    if flags.rl_rollout_only:
        flags.no_effect(
            ["lr", "rl_export_hf_interval", "rl_reference_model", *weights_arguments(flags)], "with --rl-rollout-only"
        )
    if flags.rl_rollout_only or flags.skip_train or not flags.hf_model or flags.rl_export_hf_interval == 0:
        flags.no_effect(["rl_keep_exports"], "when nothing is exported")
        if flags.rl_push_to_hub is not None and not flags.skip_train:
            raise UserError("--rl-push-to-hub has nothing to push, as this run exports nothing; remove it")
        flags.no_effect(["rl_push_to_hub"], "when nothing is exported")
    if flags.inference_dynamic_batching_logprobs_mode == "raw_logprobs" and flags.rl_default_temperature not in (0, 1):
        flags.warn("with raw_logprobs the loss is that of temperature 1, though responses are not sampled so")
    if flags.eval_iters != 0:
        flags.no_effect(["eval_iters"], "unless it is 0; --rl-prompts-per-eval sets the size of an evaluation")
    if not flags.rl_inference_logprobs_is_correction:
        flags.no_effect(["rl_importance_sampling_truncation_coef"], "without --rl-inference-logprobs-is-correction")
    if not flags.rl_use_sequence_packing:
        sharing = ["rl_prefix_sharing"] if flags.rl_prefix_sharing else []
        flags.no_effect([*sharing, "rl_sequence_packing_max_sequences_per_bin"], "without sequence packing")
    if flags.rl_default_temperature == flags.rl_eval_temperature == 0:
        flags.no_effect(["rl_default_top_k", "rl_default_top_p"], "at temperature 0")
    if flags.rl_generator == "vllm" and flags.generates:
        unused = [name for name in _ENGINE.split() if name != "kv_cache_management_mode"]
        flags.no_effect(unused, "on vLLM, whose servers have flags of their own")
    if flags.rl_replay_rollouts:
        flags.no_effect(["rl_retire_at"], "in a replay, which draws no prompts")
    elif is_supervised:
        flags.no_effect(["rl_retire_at"], "on conversations, which have no pass rate")
    if is_supervised:
        flags.no_effect(["rl_keep_sampling_mask"], "on SFT, whose loss is over the whole vocabulary")
    if not flags.generates:
        engine = _ENGINE.split()
        sampling = ["rl_default_top_k", "rl_default_top_p", "rl_filter_rounds"]
        if flags.langrl_env_config is None:
            sampling.insert(2, "rl_skip_bos_token")
        if not (flags.rl_loss_aggregation == "constant" or flags.rl_overlong_penalty or flags.rl_filter_cut_off):
            sampling.append("rl_max_new_tokens")
        evaluation = ["rl_eval_temperature", "rl_eval_samples", *(["rl_default_temperature"] if is_supervised else [])]
        if flags.langrl_env_config is None:
            evaluation = ["eval_interval", "rl_prompts_per_eval", *evaluation]
        episodes = ["rl_reward_workers", "rl_max_failed_share", "rl_endpoint_host", "rl_endpoint_port"]
        flags.no_effect([*engine, *sampling, *evaluation, *episodes], "when nothing is generated")
