"""From the words of `--rl-lora-targets` to the modules that a model has."""

from collections.abc import Collection

from megatron_rl.config.flags import Flags
from megatron_rl.errors import UserError, suggestion
from megatron_rl.models import experts
from megatron_rl.models.families import Family
from megatron_rl.models.lora import EXPERTS

_ALL = "all-linear"


def resolve_targets(flags: Flags, family: Family, saved: Collection[str]) -> list[str]:
    """In the model's order. `saved` are those of the checkpoint that the run goes on from, which always pass."""
    usual, in_mlps = family.lora_targets(), family.linear_modules("mlp")
    known = list(usual)
    if flags.num_experts:
        is_stackable = set(in_mlps) <= {"gate_proj", "up_proj", "down_proj"}  # peft's names are made from these
        known = list(dict.fromkeys([*usual, *in_mlps, *([EXPERTS] if is_stackable else [])]))
    absent = _in_no_layer(flags, family)
    present = [name for name in known if name not in absent]
    words = [name for word in flags.rl_lora_targets or () for name in word.split(",") if name] or [_ALL]
    for name in words:
        if name in (*present, *saved) or (name == _ALL and set(usual) - absent):
            continue
        if name in (*known, EXPERTS, _ALL):
            remedy = f"use any of {', '.join(present)}" if present else "train it without LoRA"
            if name in in_mlps and EXPERTS in present:
                remedy = f"for the routed experts, name {EXPERTS}"
            raise UserError(f"--rl-lora-targets has {name!r}, which matches no layer of this model; {remedy}")
        remedy = suggestion(name, present)
        raise UserError(f"--rl-lora-targets has {name!r}, which is not supported on this model; {remedy}")
    return [name for name in known if name in words or (_ALL in words and name in usual)]


def _in_no_layer(flags: Flags, family: Family) -> set[str]:
    """A family's table also has the kinds of layer that this one of its models lacks."""
    if pattern := flags.hybrid_layer_pattern:
        has_attention, has_delta, has_dense, has_experts = "*" in pattern, False, "-" in pattern, "E" in pattern
    else:
        recurrent = flags.linear_attention_freq or [0]
        sparse = experts.has_experts(flags) if flags.num_experts else [False]
        has_attention, has_delta = not all(recurrent), any(recurrent)
        has_dense, has_experts = not all(sparse), any(sparse)
    blocks = {
        ".self_attention.linear_": has_attention,
        ".self_attention.in_proj.": has_delta,
        ".self_attention.out_proj.": has_delta,
        ".mlp.linear_": has_dense,
        ".mlp.shared_experts.linear_": has_experts and flags.moe_shared_expert_intermediate_size,
    }
    built = [block for block, exists in blocks.items() if exists]
    sources = (source for own, source in family.tensors().items() if any(block in own for block in built))
    found = {name.split(".")[-2] for source in sources for name in source.names} | ({EXPERTS} if has_experts else set())
    return {*family.linear_modules("self_attention"), *family.linear_modules("mlp"), EXPERTS} - found
