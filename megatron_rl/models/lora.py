"""Low-rank adapters on Megatron's linear layers: y = Wx + (alpha / rank)·BAx, for each Hugging Face module chosen.

Every tensor-parallel rank holds A and B whole, so only `rank` numbers a token pass between ranks.
"""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import MegatronModule
from megatron.core.utils import unwrap_model
from torch import Tensor, nn

from megatron_rl.models import peft_experts
from megatron_rl.models.export import Gather, folder_appearing_whole, save_tensors, write_files
from megatron_rl.models.families import Source
from megatron_rl.models.huggingface import HuggingFaceModel
from megatron_rl.models.lora_experts import ExpertAdapter
from megatron_rl.models.lora_pairs import ExpertPairs, Pair, Pairs, first_values
from megatron_rl.models.spec import zero_centred_norm
from megatron_rl.models.stacked_experts import Stacking, slots_in
from megatron_rl.models.weights import cut, source_of

type _Output = tuple[Tensor, Tensor | None]
"""What Megatron's linear layers return: the result, and any bias that is yet to be added."""

EXPERTS = "experts"
"""The target that stands for every projection of the routed experts."""
_LINEAR = re.compile(r".*\.(self_attention|mlp|mlp\.shared_experts)\.(linear_\w+|in_proj|out_proj)")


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
            pairs = Pairs(chunk.pg_collection.tp)
            for name, module in list(chunk.decoder.named_modules(prefix="decoder")):
                if _LINEAR.fullmatch(name):
                    source = source_of(model, chunk, f"{name}.weight")
                    if any(each.split(".")[-2] in self.targets for each in source.names):
                        is_overlapped = ".shared_experts." in name and chunk.config.moe_shared_expert_overlap
                        pairs.add(_Adapter(self, module, source, chunk, seed, is_overlapped).pairs)
                elif name.endswith(".mlp.experts") and EXPERTS in self.targets:
                    layer, groups = chunk.get_submodule(name.removesuffix(".experts")), chunk.pg_collection
                    for part in ("linear_fc1", "linear_fc2"):
                        source = source_of(model, chunk, f"{name}.local_experts.0.{part}.weight")
                        pairs.add(ExpertAdapter(layer, part, source, groups, self.rank, self.scale, seed).pairs)
            chunk.adapters = pairs
            chunk._register_load_state_dict_pre_hook(_keep_frozen_weights, with_module=True)
            hooks = chunk._load_state_dict_pre_hooks
            hooks.move_to_end(next(reversed(hooks)), last=False)  # before the check that none is missing
            if chunk.pre_process:  # or a recomputed layer would have no backward pass
                chunk.embedding.register_forward_hook(lambda _, args, x: x.requires_grad_(torch.is_grad_enabled()))
        return chunks


class _Adapter:
    """The adapter of one Megatron layer, which may fuse several Hugging Face modules. The layer's hook keeps it."""

    def __init__(
        self, lora: Lora, linear: MegatronModule, source: Source, chunk: GPTModel, seed: int, is_overlapped: bool
    ) -> None:
        """An overlapped shared expert gathers its layers' input and sums their output itself."""
        self._lora, self._linear, self._config = lora, linear, chunk.config
        self._group, self._cuts_inputs = chunk.pg_collection.tp, source.split == "columns"
        config, weight, is_cut = chunk.config, linear.weight, source.split != "whole"
        ranks = self._group.size() if is_cut else 1
        self._has_own_tokens = config.sequence_parallel and not is_overlapped
        self._exchange = _EXCHANGES[self._cuts_inputs, self._has_own_tokens] if is_cut and not is_overlapped else None
        outputs, inputs = weight.shape
        if self._cuts_inputs:
            sizes, inputs = [outputs], inputs * ranks
        elif source.parts:
            sizes = [sum(parts) for parts in source.parts]
        elif source.split == "qkv":
            queries = config.num_attention_heads * (2 if config.attention_output_gate else 1)
            sizes = [config.kv_channels * heads for heads in (queries, *[config.num_query_groups] * 2)]
        else:
            sizes = [outputs * ranks // len(source.names)] * len(source.names)
        self.pairs: dict[str, Pair] = {}
        self._blocks: list[Pair | int] = []  # a module without an adapter has only its number of rows
        for name, size in zip(source.names, sizes, strict=True):
            if name.split(".")[-2] not in lora.targets:
                self._blocks.append(size)
                continue
            pair = Pair(first_values(name, lora.rank, inputs, seed), size, weight)
            sliced, whole = (pair.lora_A, pair.lora_B) if self._cuts_inputs else (pair.lora_B, pair.lora_A)
            # Megatron sums these gradients over the ranks: each has its own slice, and perhaps its own tokens.
            vars(sliced)["sum_gradients_across_tp_domain"] = is_cut or config.sequence_parallel
            vars(whole)["sum_gradients_across_tp_domain"] = is_overlapped or config.sequence_parallel
            self.pairs[name.removesuffix(".weight")] = pair
            self._blocks.append(pair)
        if not self._cuts_inputs:
            numbers = list(torch.arange(sum(sizes))[:, None].split(sizes))
            rows = cut(numbers, source, config.num_query_groups, weight, self._group).flatten()
            linear.register_buffer("adapter_rows", rows.to(weight.device), persistent=False)
        linear.register_forward_hook(self._add)
        weight.adapter_change, weight.adapter_factors = self._change, self._factors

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

    def _factors(self) -> tuple[Tensor, Tensor, float]:
        """A, B and the scale, for code that reads this rank's weight and does not call the layer."""
        return torch.cat(self._downs()), self._up(), self._lora.scale

    def _add(self, linear: MegatronModule, args: tuple[Tensor, ...], result: _Output) -> _Output | None:
        if not next(iter(self.pairs.values())).is_on:
            return None
        (x, *_), (output, bias), eps = args, result, self._config.layernorm_epsilon
        if (norm := getattr(linear, "layer_norm_weight", None)) is not None:  # Transformer Engine's has it inside
            is_centred = self._config.layernorm_zero_centered_gamma
            x = zero_centred_norm(x, norm, eps) if is_centred else F.rms_norm(x, norm.shape, norm, eps)
        if self._lora.dropout and linear.training:
            is_own = self._has_own_tokens or self._cuts_inputs  # ranks with the same input need the same mask
            with tensor_parallel.get_cuda_rng_tracker().fork() if is_own else contextlib.nullcontext():
                low = torch.cat([F.linear(F.dropout(x, self._lora.dropout), down) for down in self._downs()], dim=-1)
        else:
            low = F.linear(x, torch.cat(self._downs()))
        if self._exchange is not None:
            low = self._exchange(low, group=self._group)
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
    """Every rank calls this, and the first gets them all."""
    dense, of_experts = dict[str, Tensor](), dict[str, Tensor]()
    for chunk in chunks:
        groups = chunk.pg_collection
        for name, pair in chunk.adapters.items():
            is_expert = isinstance(pair, ExpertPairs)
            copies = (groups.expt_tp, groups.expt_dp) if is_expert else (groups.tp, groups.dp_cp)
            if not any(group.rank() for group in copies):
                (of_experts if is_expert else dense).update(by_module(pair.named_parameters(f"adapters.{name}")))
    adapters = {name: tensor for part in gather(dense) for name, tensor in part.items()}
    for name in sorted({name for names in gather(list(of_experts)) for name in names}):
        shares = gather(of_experts.pop(name, None))  # one at a time, since together they may be gigabytes
        if dist.get_rank() == 0:
            adapters[name] = torch.cat([share for share in shares if share is not None])
    return adapters


def write_adapter(
    lora: Lora, model: HuggingFaceModel, adapters: dict[str, Tensor], folder: Path, dtype: torch.dtype
) -> None:
    """As peft reads it."""
    adapters = {model.family.module_name(name): tensor for name, tensor in adapters.items()}
    stacked = sorted({name.rpartition(".")[0] for name, tensor in adapters.items() if tensor.ndim == 3})
    modules = sorted({name.rpartition(".")[0] for name in adapters} - set(stacked))
    for name in stacked:
        wrapper = peft_experts.wrappers(name.rpartition(".")[0], stacked)[name]
        pair = adapters.pop(f"{name}.lora_A"), adapters.pop(f"{name}.lora_B")
        down, up = peft_experts.to_peft(name, *pair, model.family.stacking or Stacking())
        adapters |= {f"{wrapper}.lora_A": down, f"{wrapper}.lora_B": up}
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": str(Path(model.name).resolve()) if Path(model.name).is_dir() else model.name,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": lora.dropout,
        # In full, since other parts of the model, such as a vision tower, may have modules of the same short names.
        "target_modules": modules,
        **({"target_parameters": stacked} if stacked else {}),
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
    adapters = adapters | dict(_by_expert(adapters))
    for name in model.tensor_names():
        tensor, module = model.tensor(name), name.removesuffix(".weight")
        if (down := adapters.get(f"{module}.lora_A")) is not None:
            tensor = tensor.float() + lora.scale * adapters[f"{module}.lora_B"].float() @ down.float()
        yield name, tensor


def _by_expert(adapters: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """The stacked ones, under the names of each expert's own modules."""
    for name, tensor in adapters.items():
        stacked, _, factor = name.rpartition(".")
        for weight, slot in slots_in(stacked, len(tensor)).items():
            half = slot.half if factor == "lora_B" else None
            yield f"{weight.removesuffix('.weight')}.{factor}", Stacking().take(tensor[slot.expert], half)
