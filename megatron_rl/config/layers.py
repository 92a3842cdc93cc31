"""Which layers the model is built from, and in which precision."""

import torch
from megatron.core.transformer.enums import AttnBackend

from megatron_rl.config.flags import Flags
from megatron_rl.config.start import Start
from megatron_rl.device import machine
from megatron_rl.device.gpu import kernel_choice, kernels, transformer_engine
from megatron_rl.device.gpu.kernel_choice import flash_versions
from megatron_rl.errors import UserError

# The tables list argument names, separated by white space.
_NEEDS_ITS_LAYERS = "fp8 moe_grouped_gemm use_te_activation_func fused_residual_rmsnorm"
_NEEDS_THE_PACKAGE = "te_rng_tracker moe_permute_fusion moe_router_fusion"
_OF_DELAYED_SCALING = "fp8_margin fp8_amax_history_len fp8_amax_compute_algo"
_OF_FP8 = "fp8_recipe first_last_layers_bf16 num_layers_at_start_in_bf16 num_layers_at_end_in_bf16"
_OF_OFFLOADING = """
    optimizer_offload_fraction use_torch_optimizer_for_cpu_offload overlap_cpu_optimizer_d2h_h2d pin_cpu_grads
    pin_cpu_params"""


def resolve_layers(flags: Flags, start: Start) -> Flags:
    """Called once the architecture is known, and before the other checks."""
    if (
        flags.add_bias_linear
        and flags.recompute_granularity == "selective"
        and "mlp" in (flags.recompute_modules or ())
    ):
        raise UserError("--recompute-modules mlp hangs in Megatron on a model with biases; use core_attn, or full")
    if flags.recompute_granularity == "full" and flags.recompute_method != "block":
        flags = flags.with_defaults(recompute_method="uniform", recompute_num_layers=1)
    flags = _choose_layers(flags)
    flags = _choose_attention(flags)
    flags = _tune_experts(flags, start)
    flags = _resolve_fp8(flags)
    flags = _resolve_optimizer(flags)
    if transformer_engine.lack() is not None:
        # Only a dry run gets here with any of these, and Megatron's checks would ask for what it was warned of.
        return flags.without(f"transformer_impl fp8_param_gather {_NEEDS_ITS_LAYERS} {_NEEDS_THE_PACKAGE}".split())
    return flags


def _choose_layers(flags: Flags) -> Flags:
    lack = transformer_engine.lack()
    if flags.transformer_impl == "inference_optimized":
        if flags.rl_inference_layers == "training":
            raise UserError("--rl-inference-layers training contradicts --transformer-impl; remove one of the two")
        # Those layers are Transformer Engine's, with other code for generation.
        flags = flags.with_values(transformer_impl="transformer_engine", rl_inference_layers="optimized")
        flags = flags.implying("rl_inference_layers", cause="transformer_impl")
    if "moe_grouped_gemm" in flags.given:  # --use-checkpoint-args overwrites it
        flags = flags.with_values(moe_grouped_gemm=flags.typed["moe_grouped_gemm"])
    askers = [name for name in _NEEDS_ITS_LAYERS.split() if name in flags.given and flags[name]]
    flags = flags.with_defaults(transformer_impl="transformer_engine" if askers or lack is None else "local")
    uses_te = flags.transformer_impl == "transformer_engine"
    if askers and not uses_te:
        raise UserError(f"{flags.given[askers[0]]} needs Transformer Engine's layers; remove --transformer-impl local")
    # For either kind of layer. Megatron's fused form takes no offset, no bias in an expert, and no other activation.
    is_plain = not (flags.glu_linear_offset or (flags.num_experts and flags.add_bias_linear))
    flags = flags.with_defaults(bias_swiglu_fusion=is_plain and not flags.use_te_activation_func)
    if uses_te:
        flags.require(next(iter(askers), "transformer_impl"), lack)
        flags = flags.with_defaults(moe_grouped_gemm=bool(flags.num_experts), gradient_accumulation_fusion=True)
    elif transformer_engine.has_gpu() and "transformer_impl" not in flags.given and transformer_engine.is_installed():
        flags.warn(f"the run uses local layers, as --transformer-impl transformer_engine {lack}")
    if not (uses_te or machine.has_gpu() or flags.bf16 or flags.fp16):
        flags = flags.with_defaults(gradient_accumulation_fusion=True)
    for name in filter(flags.changed, _NEEDS_THE_PACKAGE.split()):
        flags.require(name, lack)
    if flags.moe_router_fusion and flags.moe_enable_routing_replay:
        raise UserError("--moe-router-fusion chooses experts anew, and cannot replay routes; remove it")
    return flags


def _tune_experts(flags: Flags, start: Start) -> Flags:
    if not flags.num_experts:
        return flags
    is_tuned = machine.gpu_lack() is None or flags.rl_inference_layers == "optimized"
    if flags.moe_router_dtype is None and (flags.bf16 or flags.fp16):
        # Without fp32, rounding chooses other experts in generation than in training. A run keeps what it began with.
        if start.state.identity.settings.get("moe_router_dtype") == "fp32" if start.state else is_tuned:
            flags = flags.with_recorded(moe_router_dtype="fp32")
        elif is_tuned:
            flags.skip_default("routers are not in fp32", "a checkpoint whose run had no --moe-router-dtype fp32")
    if not is_tuned:
        return flags
    if transformer_engine.lack() is None:
        # Without it, experts' results are summed by atomic additions in bf16, and a run does not repeat.
        flags = flags.with_defaults(moe_permute_fusion=machine.gpu_lack() is None)
    elif "moe_permute_fusion" not in flags.given:
        flags.skip_default("tokens reach their experts without --moe-permute-fusion", "the lack of Transformer Engine")
    return flags


def _choose_attention(flags: Flags) -> Flags:
    backend = flags.attention_backend.name
    if backend == "unfused":
        raise UserError("--attention-backend unfused would pad every sequence to the longest; use local")
    # cuDNN's repeatable backward pass takes memory for all the scores of every span, at the longest one's size.
    if is_local := backend == "local" or (flags.deterministic_mode and backend != "flash"):
        flags = flags.with_values(attention_backend=AttnBackend.local)
        if backend == "fused":
            flags.no_effect(["attention_backend"], "with --deterministic-mode")
    if flags.transformer_impl == "local":
        if not is_local:
            flags.no_effect(["attention_backend"], "without Transformer Engine's layers")
    elif backend in ("flash", "fused") and not (flags.bf16 or flags.fp16):
        raise UserError(f"--attention-backend {backend} has no float32 kernel; add --bf16")
    elif backend == "flash" and not flash_versions():
        flags.require("attention_backend", "flash needs flash-attn, which is not installed; install it, or use auto")
    return flags


def _resolve_fp8(flags: Flags) -> Flags:
    if not flags.fp8:
        if flags.fp8_param_gather:
            raise UserError("--fp8-param-gather keeps weights in FP8; add --fp8-format hybrid")
        flags.no_effect(f"{_OF_FP8} {_OF_DELAYED_SCALING}".split(), "without --fp8-format")
        return flags
    flags = flags.with_defaults(fp8_recipe="tensorwise")  # Megatron's is delayed scaling, which generation cannot use
    if flags.fp8_recipe == "custom":
        raise UserError("--fp8-recipe custom is not supported; use tensorwise, blockwise, mxfp8 or delayed")
    if transformer_engine.lack() is None:
        flags.require("fp8", transformer_engine.fp8_lack(flags.fp8_recipe))
    if flags.fp16:
        raise UserError("--fp8-format is not supported beside --fp16, whose loss scale it would fight; use --bf16")
    if flags.fp8_recipe == "delayed":
        flags = _resolve_delayed_scaling(flags)
    else:
        flags.no_effect(_OF_DELAYED_SCALING.split(), "without --fp8-recipe delayed")
    if flags.rl_training_cuda_graphs and not flags.fp8_param_gather:
        # One flag tells all graphs whether to cast anew, and each graph assumes that no other has changed it.
        raise UserError("--rl-training-cuda-graphs could keep an earlier step's FP8 weights; add --fp8-param-gather")
    if flags.fp8_param_gather:
        flags = flags.with_defaults(use_distributed_optimizer=True)
        if not flags.bf16:
            raise UserError("--fp8-param-gather needs master weights, which float32 training has not; add --bf16")
        if flags.optimizer_cpu_offload or flags.use_precision_aware_optimizer:
            other = flags.given.get("optimizer_cpu_offload", "--use-precision-aware-optimizer")
            raise UserError(f"{other} cannot update the weights of --fp8-param-gather; remove one of the two")
        if not flags.load or flags.finetune or flags.no_load_optim:
            # Or the master weights of a run that starts from a checkpoint would be its weights rounded to FP8.
            flags = flags.with_values(load_main_params_from_ckpt=True, no_load_optim=True)
    return flags


def _resolve_delayed_scaling(flags: Flags) -> Flags:
    if name := flags.first_changed(["fp8_param_gather", "cuda_graph_impl", "enable_cuda_graph"]):
        raise UserError(
            f"{flags.given[name]} needs scales before the first training pass, and --fp8-recipe delayed has "
            "none; use tensorwise"
        )
    flags.warn(
        "with --fp8-recipe delayed only the policy's training passes are in FP8, and the first bin after each start "
        "is cast with scales of 1; tensorwise has neither limit"
    )
    # One bin says little about the next.
    return flags.with_defaults(fp8_amax_history_len=1024, fp8_amax_compute_algo="max")


def _resolve_optimizer(flags: Flags) -> Flags:
    if not flags.optimizer_cpu_offload:
        flags.no_effect(_OF_OFFLOADING.split(), "without --optimizer-cpu-offload")
        if flags.use_precision_aware_optimizer:
            flags.require("use_precision_aware_optimizer", transformer_engine.lack())
        return flags
    if not transformer_engine.has_gpu():
        flags.require("optimizer_cpu_offload", machine.gpu_lack())
    if flags.optimizer != "adam":
        raise UserError("--optimizer-cpu-offload is for Adam alone; remove it, or --optimizer")
    # Megatron's offloading needs both.
    return flags.with_defaults(use_distributed_optimizer=True, use_precision_aware_optimizer=True)


def attention_shape(flags: Flags) -> tuple[torch.dtype, int]:
    """What decides the kernel, before Megatron has filled it in: the dtype, and the head dimension."""
    dtype = torch.bfloat16 if flags.bf16 else torch.float16 if flags.fp16 else torch.float32
    return dtype, flags.kv_channels or flags.hidden_size // flags.num_attention_heads


def resolve_kernels(flags: Flags) -> Flags:
    if machine.has_gpu():
        if not machine.assumed and (lack := kernels.lack()):
            raise UserError(f"the GPU kernels cannot be built: {lack}")
        flags.no_effect(["apply_rope_fusion"], "on this package's own RoPE kernel")
    dtype, head_dim = attention_shape(flags)
    pinned = flags.flash_attention_version
    has_flash = kernel_choice.generation_kernel(dtype, head_dim, kernel_choice.FLASH_BLOCK_SIZE) == "flash-attn"
    if has_flash and not flags.multi_latent_attention and (pinned or kernel_choice.best_flash_version()):
        flags = flags.with_defaults(inference_dynamic_batching_block_size=kernel_choice.FLASH_BLOCK_SIZE)
    if pinned is None:
        return flags
    if pinned not in kernel_choice.flash_versions():
        flags.require("flash_attention_version", f"{pinned} is not installed; install it, or remove the flag")
    elif kernel_choice.generation_kernel(dtype, head_dim, flags.inference_dynamic_batching_block_size) != "flash-attn":
        needs = f"an A100 or later, bf16 or fp16, and KV blocks of a multiple of {kernel_choice.FLASH_BLOCK_SIZE}"
        flags.require("flash_attention_version", f"needs {needs}; remove it")
    return flags
