"""Which of Megatron's flags this package honours. The rest are refused by name, or said to do nothing."""

import math
from collections.abc import Callable

from megatron_rl.cli.flags import MEGATRON_RL
from megatron_rl.cli.parsing import Flags
from megatron_rl.device.machine import has_gpu
from megatron_rl.errors import UserError

# In these sections of Megatron's parser, only the arguments listed are implemented.
_IMPLEMENTED = {
    "rl": {
        "perform_rl_step",
        *(flag.split()[0].removeprefix("--").removeprefix("no-").replace("-", "_") for flag in MEGATRON_RL),
    },
    "inference": {
        "inference_max_requests",
        "inference_max_seq_length",
        "inference_dynamic_batching",
        "inference_dynamic_batching_block_size",
        "inference_dynamic_batching_buffer_size_gb",
        "inference_dynamic_batching_paused_buffer_size_gb",
        "inference_dynamic_batching_max_requests",
        "inference_dynamic_batching_max_tokens",
        "inference_dynamic_batching_enable_prefix_caching",
        "inference_dynamic_batching_prefix_caching_eviction_policy",
        "enable_chunked_prefill",
        "inference_gc_mode",
    },
    "data and dataloader": {"seq_length"},
    "validation": {"eval_iters", "eval_interval", "start_eval_at_iter", "skip_train"},
    **{
        section: set()
        for section in (
            *("vision", "mla", "experimental_attention_variant", "heterogeneous architecture", "sft"),
            *("varlen dataset", "Transformer-Engine", "In-process restart", "wide residual", "dataloader"),
            *("offline distillation: teacher logits saving", "offline distillation: cached logits loading"),
        )
    },
}
# Left over in scripts that began as pretraining's.
_HARMLESS = [
    *("mock_data", "data_cache_path", "create_attention_mask_in_dataloader", "split", "num_workers"),
    *("dataloader_type", "num_dataset_builder_threads", "mmap_bin_files", "eod_mask_loss"),
]
_KERNEL_CHOICES = ["attention_backend", "use_flash_attn", "flash_attention_version", "cp_comm_type"]
_LOSS_KERNEL_CHOICES = [
    "cross_entropy_loss_fusion",
    "cross_entropy_fusion_impl",
    "fp16_lm_cross_entropy",
    "logit_dtype",
]

# Checked by value, since `--use-checkpoint-args` sets arguments too.
_UNSUPPORTED = {
    "this release has Megatron's local layers only, without Transformer Engine, FP8 or CUDA graphs": [
        *("transformer_impl", "fp8", "fp4", "te_rng_tracker", "tp_comm_overlap", "spec", "cuda_graph_impl"),
        *("enable_cuda_graph", "external_cuda_graph", "optimizer_cuda_graph", "batch_invariant_mode"),
        *("flash_decode", "defer_embedding_wgrad_compute", "init_model_with_meta_device"),
    ],
    "this release has plain causal attention only": [
        *(
            "attention_dropout",
            "window_size",
            "attn_logit_softcapping",
            "softmax_type",
            "multi_latent_attention",
        ),
        *(
            "experimental_attention_variant",
            "apply_query_key_layer_scaling",
            "qk_clip",
            "log_max_attention_logit",
        ),
        *("attention_cp_layout", "hierarchical_context_parallel_sizes"),
    ],
    "this release does not have that architecture": [
        *(
            "hybrid_layer_pattern",
            "hybrid_override_pattern",
            "is_hybrid_model",
            "mtp_num_layers",
            "num_experts",
        ),
        *(
            "layernorm_zero_centered_gamma",
            "enable_mhc_connections",
            "mrope_section",
            "fp32_residual_connection",
        ),
    ],
    "a step's batch is set by the rollouts": [
        *(
            "rampup_batch_size",
            "step_batch_size_schedule",
            "decrease_batch_size_if_needed",
            "iterations_to_skip",
        ),
        *(
            "train_full_dataset",
            "sequence_packing_scheduler",
            "dynamic_context_parallel",
            "max_seq_length_per_sample",
        ),
        *("max_seqlen_per_dp_cp_rank", "pad_packed_seq_alignment", "result_rejected_tracker_filename"),
    ],
    "generation and the log-prob head read each rank's weights directly": [
        *("use_torch_fsdp2", "use_megatron_fsdp", "tensor_parallel_num_weight_shards"),
        *("expert_tensor_parallel_num_weight_shards", "tensor_parallel_num_sequence_shards"),
    ],
    "the trainer uses that hook itself": ["tensor_metrics"],
}
_NEEDS_GPU = [
    "distributed_backend",
    "log_energy",
    "record_memory_history",
    "log_device_memory_used",
    "nccl_ub",
]

_POSITIVE: tuple[Callable[[float], bool], str] = (lambda value: 0 < value < math.inf, "positive")
_NOT_NEGATIVE: tuple[Callable[[float], bool], str] = (lambda value: 0 <= value < math.inf, "0 or more")
_RANGES = {
    **dict.fromkeys(
        (
            *("grpo_prompts_per_step", "grpo_group_size", "grpo_iterations", "rl_prompts_per_eval", "seed"),
            *("rl_max_new_tokens", "rl_sequence_packing_max_sequences_per_bin", "seq_length", "train_iters"),
            *(
                "rl_importance_sampling_truncation_coef",
                "global_batch_size",
                "micro_batch_size",
                "train_samples",
            ),
            *(
                "inference_max_seq_length",
                "inference_max_requests",
                "inference_dynamic_batching_max_requests",
            ),
            *("inference_dynamic_batching_block_size", "inference_dynamic_batching_buffer_size_gb"),
            *("tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size"),
            *("expert_model_parallel_size", "log_interval", "save_interval"),
        ),
        _POSITIVE,
    ),
    **dict.fromkeys(
        (
            *("grpo_clamp_eps_lower", "grpo_clamp_eps_upper", "grpo_kl_beta", "lr"),
            *("rl_default_temperature", "rl_eval_temperature"),
        ),
        _NOT_NEGATIVE,
    ),
    "grpo_entropy_term_weight": (math.isfinite, "finite"),
    "rl_default_top_p": (lambda value: 0 <= value <= 1, "between 0 and 1"),
}


def check_flags(flags: Flags) -> None:
    """Refuse what is not implemented or out of range, and note what will do nothing."""
    args = flags.args
    for name, flag in flags.given.items():
        implemented = _IMPLEMENTED.get(flags.sections[name])
        if implemented is not None and name not in implemented and name not in _HARMLESS and flags.changed(name):
            raise UserError(f"{flag} is not supported by this release of megatron_rl; remove it")
        if name in _RANGES and not _RANGES[name][0](getattr(args, name)):
            raise UserError(f"{flag} is {getattr(args, name)}; it must be {_RANGES[name][1]}")
        if name in _NEEDS_GPU and flags.changed(name) and not has_gpu():
            raise UserError(f"{flag} needs a GPU, and this machine has none; remove it")
    for reason, names in _UNSUPPORTED.items():
        for name in names:
            if getattr(args, name) != flags.defaults[name]:
                flag = flags.given.get(name, f"the checkpoint's {name}")
                raise UserError(f"{flag} is not supported: {reason}; remove it")

    flags.no_effect(_HARMLESS, "in RL, where prompts come from the environment file")
    flags.no_effect(_KERNEL_CHOICES + _LOSS_KERNEL_CHOICES, "on this package's own attention and log-prob head")
    if args.eval_iters != 0:
        flags.no_effect(["eval_iters"], "unless it is 0; --rl-prompts-per-eval sets the size of an evaluation")
    if args.grpo_kl_beta == 0:
        flags.no_effect(["rl_reference_model"], "with --grpo-kl-beta 0")
    if not args.rl_inference_logprobs_is_correction:
        flags.no_effect(["rl_importance_sampling_truncation_coef"], "without --rl-inference-logprobs-is-correction")
    if not args.rl_use_sequence_packing:
        sharing = ["rl_prefix_sharing"] if args.rl_prefix_sharing else []
        flags.no_effect([*sharing, "rl_sequence_packing_max_sequences_per_bin"], "without sequence packing")
    if args.rl_default_temperature == 0:
        flags.no_effect(["rl_default_top_k", "rl_default_top_p"], "at temperature 0")
    if args.langrl_env_config is None:
        generation = [name for name in flags.given if flags.sections[name] == "inference"]
        sampling = ["rl_max_new_tokens", "rl_default_top_k", "rl_default_top_p"]
        flags.no_effect(generation + sampling, "when nothing is generated")
