"""Loading Megatron's legacy `torch` checkpoints safely.

Those saved with Transformer Engine keep each norm inside the next linear layer. Megatron retries a load
whose names do not match with `strict=False`, which would leave these weights untrained without a word.
"""

from typing import Any

from megatron_rl.errors import UserError

_FUSED_NORMS = {
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "mlp.linear_fc1.layer_norm_": "pre_mlp_layernorm.",
}


def local_name(name: str) -> str:
    for fused, separate in _FUSED_NORMS.items():
        name = name.replace(fused, separate)
    return name


def guard_checkpoint_names(chunks: list[Any]) -> list[Any]:
    """One of Megatron's pre-wrap hooks."""
    for chunk in chunks:
        chunk.register_load_state_dict_pre_hook(_rename_and_check)
    return chunks


def _rename_and_check(module: Any, state: dict[str, Any], prefix: str, *unused: Any) -> None:
    for name in list(state):
        state[local_name(name)] = state.pop(name)
    for name, parameter in module.named_parameters():
        saved = state.get(prefix + name)
        if saved is None or saved.shape != parameter.shape:
            found = "is missing" if saved is None else f"is {list(saved.shape)}, not {list(parameter.shape)}"
            raise UserError(f"the checkpoint's {name} {found}; give the architecture flags it was saved with")
