"""Adapters as peft reads them, or merged into the starting model's weights."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from megatron.core.models.gpt import GPTModel
from torch import Tensor

from megatron_rl.models.export import Gather, folder_appearing_whole, save_tensors, write_files
from megatron_rl.models.huggingface import HuggingFaceModel
from megatron_rl.models.lora import Lora, is_adapter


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
    for name in model.tensor_names():
        tensor, module = model.tensor(name), name.removesuffix(".weight")
        if (down := adapters.get(f"{module}.lora_A")) is not None:
            tensor = tensor.float() + lora.scale * adapters[f"{module}.lora_B"].float() @ down.float()
        yield name, tensor
