"""What kind of model a checkpoint holds, and loading it into other layers than those that saved it.

Transformer Engine keeps each norm inside the next linear layer, and may keep all experts in one. Megatron retries a
load whose names do not match with `strict=False`, which would leave these weights untrained without a word.
"""

import re
from pathlib import Path

from megatron.core.models.gpt import GPTModel
from torch import Tensor
from torch.distributed.checkpoint import FileSystemReader, TensorStorageMetadata

from megatron_rl.errors import UserError
from megatron_rl.storage.checkpoints import CheckpointFolder

_FUSED_NORMS = {
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "mlp.linear_fc1.layer_norm_": "pre_mlp_layernorm.",
    "mixer.in_proj.layer_norm_": "norm.",
    "self_attention.in_proj.layer_norm_": "input_layernorm.",
    "linear_q_up_proj.layer_norm_": "q_layernorm.",
    "linear_kv_up_proj.layer_norm_": "kv_layernorm.",
}


def local_name(name: str) -> str:
    for fused, separate in _FUSED_NORMS.items():
        name = name.replace(fused, separate)
    return re.sub(r"\.experts\.(linear_fc\d\.(?:weight|bias))(\d+)$", r".experts.local_experts.\2.\1", name)


def _saved_tensors(checkpoint: str, step: int | None) -> dict[str, TensorStorageMetadata] | None:
    """Each saved tensor's metadata, by name. None for the legacy format, which has no index."""
    folder = CheckpointFolder(Path(checkpoint)).find(step)
    if folder is None or not (folder / ".metadata").exists():
        return None
    saved = FileSystemReader(folder).read_metadata().state_dict_metadata
    return {name: entry for name, entry in saved.items() if isinstance(entry, TensorStorageMetadata)}


def is_hybrid_checkpoint(checkpoint: str, step: int | None) -> bool | None:
    """None for the legacy format, whose load checks every name."""
    tensors = _saved_tensors(checkpoint, step)
    return None if tensors is None else "decoder.final_norm.weight" in tensors


def has_score_layer(checkpoint: str, step: int | None) -> bool | None:
    """Megatron would pad or cut either head into the other. None for the legacy format, whose load checks shapes."""
    if (tensors := _saved_tensors(checkpoint, step)) is None:
        return None
    head = tensors.get("output_layer.weight")
    return head is not None and head.size[0] == 1


def guard_checkpoint_names(chunks: list[GPTModel]) -> list[GPTModel]:
    """One of Megatron's pre-wrap hooks."""
    for chunk in chunks:
        chunk.register_load_state_dict_pre_hook(_rename_and_check)
    return chunks


def _rename_and_check(module: GPTModel, state: dict[str, Tensor], prefix: str, *unused: object) -> None:
    own = module.state_dict(prefix=prefix, keep_vars=True)
    names = {local_name(name): name for name in own}
    for name in list(state):
        saved = state.pop(name)
        if "._extra_state" not in name:
            state[names.get(local_name(name), name)] = saved
    # Those hold delayed scaling's history at most, as a pickle that Transformer Engine refuses to load.
    state.update({name: value for name, value in own.items() if "._extra_state" in name})
    for name, parameter in module.named_parameters():
        tensor = state.get(prefix + name)
        if tensor is None or tensor.shape != parameter.shape:
            found = "is missing" if tensor is None else f"is {list(tensor.shape)}, not {list(parameter.shape)}"
            raise UserError(f"the checkpoint's {name} {found}; give the architecture flags it was saved with")
