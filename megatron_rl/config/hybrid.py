"""The flags of hybrid models: their layer pattern, what they cannot do, and the engine's recurrent states."""

import argparse
import math

from megatron_rl.config import layout
from megatron_rl.config.parsing import Flags
from megatron_rl.device import machine, mamba
from megatron_rl.errors import UserError

# The tables list argument names, separated by white space.
_ARCHITECTURE = "mamba_state_dim mamba_head_dim mamba_num_groups mamba_num_heads"
_OF_GPU_KERNELS = "mamba_kernel_backend mamba_training_ssm_states_dtype"
_OF_THE_ENGINE = """
    inference_dynamic_batching_prefix_caching_mamba_gb mamba_inference_conv_states_dtype
    mamba_inference_ssm_states_dtype"""
_UNSUPPORTED = {
    "a Mamba layer needs all of a sequence on one rank": "context_parallel_size",
    "its layers are not captured in CUDA graphs": "cuda_graph_impl enable_cuda_graph",
    "its layers do not compute in FP8": "fp8",
    "only the fused kernel keeps packed sequences apart": "use_mamba_mem_eff_path",
    "it serves speculative decoding": "mamba_replay_ssm mamba_replay_buffer_len",
    "each of --inference-max-requests gets a state, and the KV cache the rest": (
        "inference_dynamic_batching_mamba_memory_ratio"
    ),
    "Megatron's hybrid model has no such setting": "use_rope_scaling moe_shortcut_connection",
    "a | in --hybrid-layer-pattern begins each stage, real or virtual": """
        num_layers_per_virtual_pipeline_stage num_virtual_stages_per_pipeline_rank pipeline_model_parallel_layout
        account_for_embedding_in_pipeline_split account_for_loss_in_pipeline_split""",
}
_STANDARD_SPECS = [
    f"megatron.core.models.{module}.{module}_layer_specs {name}{use}_stack_spec"
    for module in ("hybrid", "mamba")
    for name in ("hybrid", "mamba")
    for use in ("", "_inference")
]
"""What Megatron's own scripts pass as `--spec`, and so what their checkpoints hold."""
_KERNEL_CHUNK = 128
_CONVOLUTION_WIDTH = 4


def resolve_hybrid(flags: Flags) -> None:
    """Called once the architecture is known, and before the other checks."""
    args = flags.args
    if args.hybrid_layer_pattern is not None and " ".join(args.spec or ()) in _STANDARD_SPECS:
        args.spec = None  # this package builds the same layers
    if args.hybrid_layer_pattern is None:
        if args.is_hybrid_model:
            raise UserError("--is-hybrid-model does not say which layers the model has; pass --hybrid-layer-pattern")
        idle = f"{_ARCHITECTURE} {_OF_GPU_KERNELS} {_OF_THE_ENGINE} use_mamba_mem_eff_path mamba_replay_ssm"
        more = ["mamba_replay_buffer_len", "inference_dynamic_batching_mamba_memory_ratio"]
        flags.no_effect([*idle.split(), *more], "on a model without Mamba layers")
        args.inference_dynamic_batching_mamba_memory_ratio, args.mamba_replay_ssm = None, False
        return
    flags.refuse(_UNSUPPORTED, " on a hybrid model")
    _check_layers(flags)
    _choose_kernels(flags)
    if not layout.uses_engine(args):
        flags.no_effect(_OF_THE_ENGINE.split(), "when Megatron's engine does not generate")
    # Megatron's default rounds the state to bf16 at every token, and the sampler would drift from the trainer.
    own = "bf16" if args.bf16 else "fp16" if args.fp16 else "fp32"
    flags.supply(mamba_inference_ssm_states_dtype="fp32", mamba_inference_conv_states_dtype=own)


def _check_layers(flags: Flags) -> None:
    args = flags.args
    layers = args.hybrid_layer_pattern.replace("|", "")
    if other := set(layers) - set("M*-E"):
        raise UserError(
            f"the layer pattern {args.hybrid_layer_pattern} has {min(other)!r}, which is not supported; "
            "use M (Mamba), * (attention), - (MLP), E (experts) and | (a new stage)"
        )
    if ("E" in layers) != bool(args.num_experts):
        raise UserError("--num-experts and an E in --hybrid-layer-pattern need one another; give both or neither")
    if args.moe_router_enable_expert_bias and args.rl_vllm_push == "nccl" and (args.bf16 or args.fp16):
        raise UserError("--rl-vllm-push nccl would round the routers' float32 biases; use --rl-vllm-push folder")
    if args.num_experts:
        sparse = [int(layer == "E") for layer in layers]
        flags.no_effect(["moe_layer_freq"] * (args.moe_layer_freq != sparse), "beside --hybrid-layer-pattern")
        args.moe_layer_freq = sparse
    if min(args.mamba_state_dim, args.mamba_head_dim, args.mamba_num_groups, args.mamba_num_heads or 1) < 1:
        raise UserError("--mamba-state-dim, -head-dim, -num-groups and -num-heads must be positive; raise them")
    if (heads := _heads(args)) % args.mamba_num_groups or not heads:
        raise UserError(
            f"--mamba-num-groups {args.mamba_num_groups} does not divide the {heads} Mamba heads; choose a divisor"
        )


def _choose_kernels(flags: Flags) -> None:
    args = flags.args
    if not machine.has_gpu():
        for name in filter(flags.changed, _OF_GPU_KERNELS.split()):
            flags.require(name, machine.gpu_lack())
        return
    if lack := mamba.lack():
        flags.require("the model", lack)
    if args.rl_prefix_sharing and args.rl_use_sequence_packing and not args.skip_train:
        flags.warnings.append("mamba-ssm cannot continue from a prompt's state, so training does not share prompts")
    args.rl_prefix_sharing = False
    flags.supply(inference_dynamic_batching_block_size=_KERNEL_CHUNK)  # states are kept only at the ends of both


def _heads(args: argparse.Namespace) -> int:
    return args.mamba_num_heads or 2 * args.hidden_size // args.mamba_head_dim


def plan_states(flags: Flags, engine: argparse.Namespace) -> tuple[int, float]:
    """The most attention layers, and the most GB of recurrent states, on a rank of the layout that generates."""
    args, stages = flags.args, layout.hybrid_stages(engine)
    if not all("*" in stage for stage in stages):
        raise UserError(
            f"Megatron's engine needs an attention layer in every pipeline stage, and they are {'|'.join(stages)}; "
            "place a | in --hybrid-layer-pattern, or lower --rl-inference-pipeline-model-parallel-size"
        )
    inner = _heads(args) * args.mamba_head_dim
    window = (inner + 2 * args.mamba_num_groups * args.mamba_state_dim) * _CONVOLUTION_WIDTH
    layer_bytes = window * args.mamba_inference_conv_states_dtype.itemsize
    layer_bytes += inner * args.mamba_state_dim * args.mamba_inference_ssm_states_dtype.itemsize
    counts = [stage.count("M") for stage in stages]
    state_gb = max(counts) * layer_bytes / engine.tensor_model_parallel_size / 2**30
    _plan_prefix_states(flags, state_gb, min(counts) > 0)
    requests = args.inference_dynamic_batching_max_requests + 1  # idle replicas keep one for their dummy passes
    return max(stage.count("*") for stage in stages), requests * state_gb


def _plan_prefix_states(flags: Flags, state_gb: float, is_in_every_stage: bool) -> None:
    """The engine skips a cached prefix only if it has kept the state at its end, in memory beside the KV cache."""
    args, name = flags.args, "inference_dynamic_batching_prefix_caching_mamba_gb"
    if not (args.inference_dynamic_batching_enable_prefix_caching and state_gb):
        flags.no_effect([name], "without prefix caching and Mamba layers")
        setattr(args, name, None)
        return
    if not is_in_every_stage:
        if getattr(args, name):
            raise UserError(f"{flags.given[name]} needs a Mamba layer in every pipeline stage; remove it")
        flags.warnings.append(
            "a pipeline stage has no Mamba layer, so the engine computes each prompt for each response"
        )
        return
    requests, block = args.inference_dynamic_batching_max_requests, args.inference_dynamic_batching_block_size
    in_a_step = min(math.ceil(args.inference_dynamic_batching_max_tokens / block), 3 * requests)  # Megatron's scratch
    kept = 2 * math.ceil(requests / args.grpo_group_size)
    flags.supply(**{name: (in_a_step + kept + 0.5) * state_gb})
    if (size := getattr(args, name)) and not (in_a_step + 1) * state_gb <= size < math.inf:
        raise UserError(
            f"{flags.given[name]} cannot hold one prompt's state; raise it to {(in_a_step + 1) * state_gb * 1.01:.3g}, "
            "or pass 0 to keep none"
        )
