"""Reading a `torch_dist` checkpoint as Hugging Face tensors, a layer at a time and with no model built."""

import re
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch
from megatron.core import dist_checkpointing
from torch import Tensor

from megatron_rl.errors import UserError
from megatron_rl.models.checkpoint_names import local_name
from megatron_rl.models.families.base import EMBEDDING, WINDOW_FLAGS
from megatron_rl.models.huggingface import HuggingFaceModel, same_setting
from megatron_rl.models.lora import by_module, is_adapter
from megatron_rl.models.weights import SCORE_SOURCE, join

_MODEL_PREFIXES = ("embedding.", "decoder.", "output_layer.", "adapters.")
_OUTPUT = "output_layer.weight"
_MASTER_WEIGHTS = "optimizer.state.param."
_SAVED_EXPERTS = ".experts.experts."
_MAMBA_PARTS = ("z", "x", "B", "C", "dt")
_DELTA_NET_PARTS = ("query", "key", "value", "z", "beta", "alpha")


class SavedCheckpoint:
    """The format holds whole tensors, whatever the layout was. Equal layers, and experts, share a leading axis."""

    def __init__(self, folder: Path) -> None:
        if not dist_checkpointing.check_is_distributed_checkpoint(str(folder)):
            raise UserError(
                f"{folder} is not a torch_dist checkpoint; convert it with --ckpt-convert-format torch_dist"
            )
        self._folder = str(folder)
        self.args: Namespace | None = dist_checkpointing.load_common_state_dict(self._folder).get("args")
        everything = dist_checkpointing.load_tensors_metadata(self._folder)
        self._saved = {key: entry for key, entry in everything.items() if key.startswith(_MODEL_PREFIXES)}
        self.dtype: torch.dtype = self._saved.get(EMBEDDING, next(iter(self._saved.values()))).dtype
        self.has_adapters = any(map(is_adapter, self._saved))
        self.has_score_head = _OUTPUT in self._saved and self._saved[_OUTPUT].global_shape[0] == 1
        self.is_rounded: bool = getattr(self.args, "fp8_param_gather", False)
        """Whether its weights were rounded to FP8, and it has no master weights to read in their place."""
        if self.is_rounded:
            for key, entry in everything.items():
                name = key.partition(_MASTER_WEIGHTS)[2]
                if name in self._saved and entry.global_shape == self._saved[name].global_shape:
                    self._saved[name], self.is_rounded = entry, False

    def check_fits(self, model: HuggingFaceModel) -> None:
        for name, value in model.flags.items():
            if name not in WINDOW_FLAGS and not same_setting(name, saved := getattr(self.args, name, value), value):
                raise UserError(
                    f"the checkpoint's {name} is {saved} and that of {model.name} is {value}; "
                    "pass the --hf-model that has the checkpoint's architecture"
                )

    def check_sizes(self, model: HuggingFaceModel) -> None:
        """For an auxiliary model with an architecture of its own. The flags in its checkpoint are the policy's."""
        numbers = [int(found[1]) for key in self._saved if (found := re.match(r"decoder\.layers\.(\d+)\.", key))]
        stacked = (entry.global_shape[0] for key, entry in self._saved.items() if key.startswith("decoder.layers."))
        sizes = {"num_layers": max(numbers) + 1 if numbers else next(stacked)}
        for name, saved in (sizes | {"hidden_size": self._saved[EMBEDDING].global_shape[1]}).items():
            if saved != model.flags[name]:
                raise UserError(
                    f"the checkpoint's {name} is {saved} and that of {model.name} is {model.flags[name]}; "
                    "pass the --hf-model that has the checkpoint's architecture"
                )

    def tensors(self, model: HuggingFaceModel) -> Iterator[tuple[str, Tensor]]:
        parts: dict[int | str, dict[str, int | None]] = defaultdict(dict)  # a layer, or one of the other tensors
        for key, entry in self._saved.items():
            if numbered := re.match(r"decoder\.layers\.(\d+)\.", key):
                parts[int(numbered[1])][key] = None
            elif key.startswith("decoder.layers."):
                for layer in range(entry.global_shape[0]):
                    parts[layer][key] = layer
            else:
                parts[key][key] = None
        for part, keys in parts.items():
            wanted = {key: self._request(key, layer) for key, layer in keys.items()}
            loaded = dist_checkpointing.load(wanted, self._folder, validate_access_integrity=False)
            for key, whole in _with_parts_joined({key: loaded[key] for key in keys}).items():
                name = re.sub(r"^decoder\.layers\.(\d+\.)?", "decoder.layers.{}.", local_name(key))
                if _SAVED_EXPERTS not in name:
                    is_scores = name == _OUTPUT and self.has_score_head
                    yield from join(model, SCORE_SOURCE if is_scores else model.source(name, [part]), [whole])
                    continue
                name = name.replace(_SAVED_EXPERTS, ".experts.local_experts.{}.")
                for expert, tensor in enumerate(whole):
                    yield from join(model, model.source(name, [part, expert]), [tensor])

    def adapters(self) -> dict[str, Tensor]:
        wanted = {key: self._request(key, None) for key in self._saved}
        loaded = dist_checkpointing.load(wanted, self._folder, validate_access_integrity=False)
        return by_module((key, loaded[key]) for key in wanted)

    def _request(self, key: str, layer: int | None) -> dist_checkpointing.ShardedTensor:
        key, shape, dtype = self._saved[key].key, self._saved[key].global_shape, self._saved[key].dtype
        if layer is None:
            return dist_checkpointing.ShardedTensor.from_rank_offsets(key, torch.empty(shape, dtype=dtype))
        one_layer = torch.empty(shape[1:], dtype=dtype)
        return dist_checkpointing.ShardedTensor.from_rank_offsets(
            key, one_layer, (0, layer, shape[0]), prepend_axis_num=1
        )


def _with_parts_joined(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Recurrent layers save a fused tensor's parts under keys of their own. Mamba's convolution has an older name."""
    for mark, names in ((".x", _MAMBA_PARTS), (".query", _DELTA_NET_PARTS)):
        for stem in [key.removesuffix(mark) for key in tensors if key.endswith(mark)]:
            parts = [tensors.pop(key) for part in names if (key := f"{stem}.{part}") in tensors]
            tensors[stem.replace("mixer.conv1d.", "mixer.conv1d_")] = torch.cat(parts)
    return tensors
