"""The flags of hybrid models: their layer pattern, and what they cannot do."""

from megatron_rl.config.flags import Flags
from megatron_rl.config.recurrent_states import mamba_heads
from megatron_rl.device import machine, mamba
from megatron_rl.errors import UserError

# The tables list argument names, separated by white space.
_ARCHITECTURE = "mamba_state_dim mamba_head_dim mamba_num_groups mamba_num_heads"
_OF_GPU_KERNELS = "mamba_kernel_backend mamba_training_ssm_states_dtype"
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


def resolve_hybrid(flags: Flags) -> Flags:
    """Called once the architecture is known, and before the other checks."""
    if flags.hybrid_layer_pattern is not None and " ".join(flags.spec or ()) in _STANDARD_SPECS:
        flags = flags.with_values(spec=None)  # this package builds the same layers
    if flags.hybrid_layer_pattern is None:
        if flags.is_hybrid_model:
            raise UserError("--is-hybrid-model does not say which layers the model has; pass --hybrid-layer-pattern")
        idle = f"{_ARCHITECTURE} {_OF_GPU_KERNELS} use_mamba_mem_eff_path mamba_replay_ssm"
        more = ["mamba_replay_buffer_len", "inference_dynamic_batching_mamba_memory_ratio"]
        flags.no_effect([*idle.split(), *more], "on a model without Mamba layers")
        return flags.with_values(inference_dynamic_batching_mamba_memory_ratio=None, mamba_replay_ssm=False)
    flags.refuse(_UNSUPPORTED, " on a hybrid model")
    _check_layers(flags)
    if flags.num_experts:
        sparse = [int(layer == "E") for layer in flags.hybrid_layer_pattern.replace("|", "")]
        if flags.moe_layer_freq != sparse:
            flags.no_effect(["moe_layer_freq"], "beside --hybrid-layer-pattern")
        flags = flags.with_values(moe_layer_freq=sparse)
    return _choose_kernels(flags)


def _check_layers(flags: Flags) -> None:
    layers = flags.hybrid_layer_pattern.replace("|", "")
    if other := set(layers) - set("M*-E"):
        raise UserError(
            f"the layer pattern {flags.hybrid_layer_pattern} has {min(other)!r}, which is not supported; "
            "use M (Mamba), * (attention), - (MLP), E (experts) and | (a new stage)"
        )
    if ("E" in layers) != bool(flags.num_experts):
        raise UserError("--num-experts and an E in --hybrid-layer-pattern need one another; give both or neither")
    if min(flags.mamba_state_dim, flags.mamba_head_dim, flags.mamba_num_groups, flags.mamba_num_heads or 1) < 1:
        raise UserError("--mamba-state-dim, -head-dim, -num-groups and -num-heads must be positive; raise them")
    if (heads := mamba_heads(flags)) % flags.mamba_num_groups or not heads:
        raise UserError(
            f"--mamba-num-groups {flags.mamba_num_groups} does not divide the {heads} Mamba heads; choose a divisor"
        )


def _choose_kernels(flags: Flags) -> Flags:
    if not machine.has_gpu():
        for name in filter(flags.changed, _OF_GPU_KERNELS.split()):
            flags.require(name, machine.gpu_lack())
        return flags
    if not machine.assumed and (lack := mamba.lack()):
        flags.require("the model", lack)
    if flags.rl_prefix_sharing and flags.rl_use_sequence_packing and not flags.skip_train:
        flags.warn("mamba-ssm cannot continue from a prompt's state, so training does not share prompts")
    flags = flags.with_values(rl_prefix_sharing=False)
    # A state is kept only where a KV block and a kernel's chunk both end.
    return flags.with_defaults(inference_dynamic_batching_block_size=_KERNEL_CHUNK)
