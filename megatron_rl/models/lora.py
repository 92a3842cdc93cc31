"""Low-rank adapters on Megatron's linear layers: y = Wx + (alpha / rank)·BAx, for each Hugging Face module chosen.

Every tensor-parallel rank holds A and B whole, and uses its own rows or columns. So their names, shapes and first
values are the same under any layout, and only `rank` numbers a token pass between ranks.
"""

import contextlib
import json
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import MegatronModule
from megatron.core.utils import unwrap_model
from torch import Tensor, nn

from megatron_rl.models.export import Gather, folder_appearing_whole, save_tensors, write_files
from megatron_rl.models.families import Source
from megatron_rl.models.huggingface import HuggingFaceModel
from megatron_rl.models.weights import cut, source_of

type _Output = tuple[Tensor, Tensor | None]
"""What Megatron's linear layers return: the result, and any bias that is yet to be added."""


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    dropout: float
    targets: tuple[str, ...]

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def install(self, model: HuggingFaceModel, seed: int, chunks: list[GPTModel]) -> list[GPTModel]:
        """A pre-wrap hook, to follow the one that loads the weights."""
        for chunk in chunks:
            chunk.requires_grad_(False)
            pairs = nn.ModuleDict()
            for name, linear in list(chunk.decoder.named_modules(prefix="decoder")):
                if name.endswith(("linear_qkv", "linear_proj", "linear_fc1", "linear_fc2")) and ".experts." not in name:
                    source = source_of(model, chunk, f"{name}.weight")
                    if any(each.split(".")[-2] in self.targets for each in source.names):
                        pairs.update(_Adapter(self, linear, source, chunk, seed).pairs)
            chunk.adapters = pairs
            chunk._register_load_state_dict_pre_hook(_keep_frozen_weights, with_module=True)
            hooks = chunk._load_state_dict_pre_hooks
            hooks.move_to_end(next(reversed(hooks)), last=False)  # before the check that none is missing
            if chunk.pre_process:  # or a recomputed layer would have no backward pass
                chunk.embedding.register_forward_hook(lambda _, args, x: x.requires_grad_(torch.is_grad_enabled()))
        return chunks


class Pair(nn.Module):
    is_on = True

    def __init__(self, inputs: int, outputs: int, rank: int, seed: int, like: Tensor) -> None:
        """As in peft, A is uniform within ±1/√inputs and B is 0."""
        super().__init__()
        first = torch.rand(rank, inputs, generator=torch.Generator().manual_seed(seed)).mul(2).sub(1) / inputs**0.5
        self.lora_A = nn.Parameter(first.to(like.device, like.dtype))
        self.lora_B = nn.Parameter(torch.zeros(outputs, rank, device=like.device, dtype=like.dtype))


class _Adapter:
    """The adapter of one Megatron layer, which may fuse several Hugging Face modules. The layer's hook keeps it."""

    def __init__(self, lora: Lora, linear: MegatronModule, source: Source, chunk: GPTModel, seed: int) -> None:
        self._lora, self._linear, self._config = lora, linear, chunk.config
        self._group, self._cuts_inputs = chunk.pg_collection.tp, source.split == "columns"
        config, weight, ranks = chunk.config, linear.weight, self._group.size()
        outputs, inputs = weight.shape
        if self._cuts_inputs:
            sizes, inputs = [outputs], inputs * ranks
        elif source.parts:
            sizes = [sum(parts) for parts in source.parts]
        elif source.split == "qkv":
            sizes = [config.kv_channels * n for n in (config.num_attention_heads, *[config.num_query_groups] * 2)]
        else:
            sizes = [outputs * ranks // len(source.names)] * len(source.names)
        self.pairs: dict[str, Pair] = {}
        self._blocks: list[Pair | int] = []  # a module without an adapter has only its number of rows
        for name, size in zip(source.names, sizes, strict=True):
            if name.split(".")[-2] not in lora.targets:
                self._blocks.append(size)
                continue
            pair = Pair(inputs, size, lora.rank, seed + zlib.crc32(name.encode()), weight)
            sliced, whole = (pair.lora_A, pair.lora_B) if self._cuts_inputs else (pair.lora_B, pair.lora_A)
            # Megatron sums these gradients over the ranks: each has its own slice, and perhaps its own tokens.
            vars(sliced)["sum_gradients_across_tp_domain"] = True
            vars(whole)["sequence_parallel"] = config.sequence_parallel
            self.pairs[name.removesuffix(".weight").replace(".", "/")] = pair
            self._blocks.append(pair)
        if not self._cuts_inputs:
            numbers = list(torch.arange(sum(sizes))[:, None].split(sizes))
            rows = cut(numbers, source, config.num_query_groups, weight, self._group).flatten()
            linear.register_buffer("adapter_rows", rows.to(weight.device), persistent=False)
        linear.register_forward_hook(self._add)
        weight.adapter_change = self._change

    def _downs(self) -> list[Tensor]:
        """This rank's columns of each A."""
        share = (self._group.size(), self._group.rank()) if self._cuts_inputs else (1, 0)
        return [pair.lora_A.chunk(share[0], dim=1)[share[1]] for pair in self.pairs.values()]

    def _up(self) -> Tensor:
        """This rank's rows of all the B, in the layer's own order."""
        like = next(iter(self.pairs.values())).lora_B
        if self._cuts_inputs:
            return like
        blocks = (like.new_zeros(each, 0) if isinstance(each, int) else each.lora_B for each in self._blocks)
        return torch.block_diag(*blocks).index_select(0, self._linear.adapter_rows)

    def _change(self) -> Tensor:
        return self._lora.scale * self._up().detach().float() @ torch.cat(self._downs()).detach().float()

    def _add(self, linear: MegatronModule, args: tuple[Tensor, ...], result: _Output) -> _Output | None:
        if not next(iter(self.pairs.values())).is_on:
            return None
        (x, *_), (output, bias), is_split = args, result, self._config.sequence_parallel
        if (norm := getattr(linear, "layer_norm_weight", None)) is not None:  # Transformer Engine's has it inside
            x = F.rms_norm(x, norm.shape, norm, self._config.layernorm_epsilon)
        if self._lora.dropout and linear.training:
            is_own = is_split or self._cuts_inputs  # ranks with the same input need the same mask
            with tensor_parallel.get_cuda_rng_tracker().fork() if is_own else contextlib.nullcontext():
                low = torch.cat([F.linear(F.dropout(x, self._lora.dropout), down) for down in self._downs()], dim=-1)
        else:
            low = F.linear(x, torch.cat(self._downs()))
        low = _EXCHANGES[self._cuts_inputs, is_split](low, group=self._group)
        total = torch.addmm(output.flatten(0, 1), low.flatten(0, 1), self._up().T, alpha=self._lora.scale)
        return total.view(output.shape), bias


_EXCHANGES = {  # by whether the layer's inputs are cut, and whether the sequence is
    (False, False): tensor_parallel.copy_to_tensor_model_parallel_region,
    (False, True): tensor_parallel.gather_from_sequence_parallel_region,
    (True, False): tensor_parallel.reduce_from_tensor_model_parallel_region,
    (True, True): tensor_parallel.reduce_scatter_to_sequence_parallel_region,
}


def is_adapter(name: str) -> bool:
    return name.startswith("adapters.")


def _keep_frozen_weights(module: nn.Module, state: dict[str, object], prefix: str, *unused: object) -> None:
    """A checkpoint holds the adapters alone."""
    state.update({prefix + name: own for name, own in module.named_parameters() if not is_adapter(name)})


@contextlib.contextmanager
def adapters_off(model: list[GPTModel]) -> Iterator[None]:
    """The starting model. Like any reference, it chooses its own experts."""
    modules = [module for chunk in unwrap_model(model) for module in chunk.modules()]
    replays = {module: module.router_replay for module in modules if getattr(module, "router_replay", None)}

    def switch(is_on: bool) -> None:
        for module in modules:
            if isinstance(module, Pair):
                module.is_on = is_on
            elif module in replays:
                module.router_replay = replays[module] if is_on else None

    switch(False)
    yield
    switch(True)


def by_module(tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    """From a model's or a checkpoint's names to those like `model.layers.0.self_attn.q_proj.lora_A`."""
    own = ((name.removeprefix("adapters."), tensor) for name, tensor in tensors if is_adapter(name))
    return {name.replace("/", "."): tensor.detach().to("cpu", copy=True) for name, tensor in own}


def gather_adapters(chunks: list[GPTModel], gather: Gather) -> dict[str, Tensor]:
    leading = (chunk for chunk in chunks if chunk.pg_collection.tp.rank() == chunk.pg_collection.dp_cp.rank() == 0)
    own = by_module(named for chunk in leading for named in chunk.named_parameters())
    return {name: tensor for part in gather(own) for name, tensor in part.items()}


def write_adapter(
    lora: Lora, model: HuggingFaceModel, adapters: dict[str, Tensor], folder: Path, dtype: torch.dtype
) -> None:
    """As peft reads it."""
    adapters = {model.family.module_name(name): tensor for name, tensor in adapters.items()}
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": str(Path(model.name).resolve()) if Path(model.name).is_dir() else model.name,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": lora.dropout,
        # In full, since other parts of the model, such as a vision tower, may have modules of the same short names.
        "target_modules": sorted({name.rpartition(".")[0] for name in adapters}),
        "bias": "none",
        "inference_mode": True,
    }
    with folder_appearing_whole(folder) as partial:
        tensors = {
            f"base_model.model.{name}.weight": tensor.to(dtype).contiguous() for name, tensor in adapters.items()
        }
        save_tensors(tensors, partial / "adapter_model.safetensors")
        (partial / "adapter_config.json").write_text(json.dumps(config, indent=2))
        write_files(model.companion_files, partial)


def merged(lora: Lora, model: HuggingFaceModel, adapters: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """The starting model's tensors, with the adapters added in."""
    for name in model.tensor_names():
        tensor, module = model.tensor(name), name.removesuffix(".weight")
        if (down := adapters.get(f"{module}.lora_A")) is not None:
            tensor = tensor.float() + lora.scale * adapters[f"{module}.lora_B"].float() @ down.float()
        yield name, tensor
