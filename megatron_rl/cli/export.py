"""`megatron-rl export`: a saved checkpoint as a Hugging Face folder, and onto the Hub."""

import argparse
from pathlib import Path

from megatron_rl.errors import UserError
from megatron_rl.runtime.command import Parser, mistakes_exit_2, warn
from megatron_rl.runtime.launch import check_megatron_version, listen_on_loopback
from megatron_rl.runtime.log import Log
from megatron_rl.storage.checkpoints import EXPORT_FILES, STATE, CheckpointFolder
from megatron_rl.storage.integrity import find_damage, refusal
from megatron_rl.storage.state import RunState

_STALE = [
    *("model*.safetensors", "model.safetensors.index.json", "pytorch_model*", "adapter_model.*", "adapter_config.json"),
    *("config.json", "generation_config.json", "chat_template.*", "additional_chat_templates/*"),
]
"""An earlier push's files that transformers would read in place of the new ones, or on top of them."""


def _parse() -> argparse.Namespace:
    parser = Parser("megatron-rl export", description="Convert a checkpoint, saved under any layout, on one CPU.")
    parser.add_argument(
        "checkpoint",
        type=Path,
        help="a run's folder, its checkpoints folder, or one iter_* in it; or a quantised model, to dequantise",
    )
    parser.add_argument("output", type=Path, help="the folder to create")
    parser.add_argument("--ckpt-step", type=int, metavar="N", help="the iteration (default: the latest)")
    parser.add_argument("--hf-model", metavar="M", help="gives the config and tokenizer (default: the run's own)")
    parser.add_argument("--rl-model-family", metavar="FILE.py:CLASS", help="needed again if the run had one")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="(default: the training dtype)")
    parser.add_argument("--merge", action="store_true", help="for a LoRA run: whole weights, and not an adapter")
    parser.add_argument("--push-to-hub", metavar="REPO", help="upload the result too; a new repository is private")
    return parser.parse_args()


def main() -> None:
    with mistakes_exit_2():
        args = _parse()
        check_megatron_version()
        folder = (_export_model if _names_a_model(args.checkpoint) else _export_checkpoint)(args)
        print(f"exported {folder} to {args.output}")
        if args.push_to_hub:
            print(f"pushed to {_push(args.output, args.push_to_hub)}")


def _export_checkpoint(args: argparse.Namespace) -> Path:
    folder = _iteration_folder(args.checkpoint, args.ckpt_step)
    _check_is_new(args.output)
    if (damage := find_damage(folder, whole_run=False)) is not None:
        raise refusal(folder, damage)
    with Log(verbose=False):
        is_rounded = _convert(
            folder, args.output.resolve(), args.hf_model, args.rl_model_family, args.dtype, args.merge
        )
    if is_rounded:
        warn("the weights are those rounded to FP8, as the checkpoint has no fully reshardable optimizer state")
    return folder


def _export_model(args: argparse.Namespace) -> Path:
    _check_is_new(args.output)
    with Log(verbose=False):
        _dequantise(args)
    return args.checkpoint


def _check_is_new(output: Path) -> None:
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise UserError(f"{output} already exists; name a new or empty folder")


def _names_a_model(path: Path) -> bool:
    """A folder with a config, or a name on the Hub, whose owner is no folder here."""
    is_on_the_hub = len(path.parts) == 2 and not path.is_absolute() and not path.parent.exists()
    return is_on_the_hub or (path / "config.json").exists()


def _dequantise(args: argparse.Namespace) -> None:
    import torch

    from megatron_rl.models.export import write_export
    from megatron_rl.models.huggingface import open_model

    model = open_model(str(args.checkpoint), args.rl_model_family)
    if model.quantisation is None:
        raise UserError(f"{args.checkpoint} holds no Megatron checkpoint, and is not quantised; use it as it is")
    if args.ckpt_step is not None or args.hf_model or args.merge:
        raise UserError(f"--ckpt-step, --hf-model and --merge are for checkpoints, and {args.checkpoint} is a model")
    model.check_has_weights()
    tensors = ((name, model.tensor(name)) for name in model.tensor_names())
    write_export(model, tensors, args.output.resolve(), getattr(torch, args.dtype or "bfloat16"))


def _iteration_folder(path: Path, step: int | None) -> Path:
    if (path / ".metadata").exists() or any(path.glob("*.distcp")):
        if step is not None:
            raise UserError(f"{path} is already one iteration; remove --ckpt-step")
        return path
    for root in (path, path / "checkpoints"):
        if folder := CheckpointFolder(root).find(step):
            return folder
    raise UserError(f"{path} holds no Megatron checkpoint; give a run's --rl-output-dir or --save folder")


def _convert(
    folder: Path, output: Path, hf_model: str | None, family: str | None, dtype: str | None, merges: bool
) -> bool:
    import torch

    from megatron_rl.config.lora import lora_of
    from megatron_rl.models.export import read_files, write_export
    from megatron_rl.models.huggingface import open_model
    from megatron_rl.models.lora import merged, write_adapter
    from megatron_rl.models.saved_checkpoint import SavedCheckpoint
    from megatron_rl.models.vision import ImageSettings

    listen_on_loopback()
    # Megatron's loader wants a process group, even of one.
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    checkpoint = SavedCheckpoint(folder)
    saved = vars(checkpoint.args) if checkpoint.args else {}
    name = hf_model or saved.get("hf_model")
    if name is None:
        raise UserError("the run did not start from a Hugging Face model; pass --hf-model with its architecture")
    # A checkpoint may be a stranger's, so no code is imported on its word.
    if family is None and (trained_with := saved.get("rl_model_family")):
        raise UserError(f"the run had its own model family, {trained_with}; pass that file as --rl-model-family")
    model = open_model(name, family, ImageSettings.of(saved))
    state = RunState.read(folder / STATE)
    if state is not None:
        model.read_as_before(state.identity)
    if files := read_files(folder / STATE / EXPORT_FILES):
        model.companion_files = files
    checkpoint.check_fits(model)
    kind = getattr(torch, dtype) if dtype else checkpoint.dtype
    if not (checkpoint.has_adapters and (lora := lora_of(saved))):
        if merges:
            raise UserError(f"{folder} holds no adapters to merge; remove --merge")
        write_export(model, checkpoint.tensors(model), output, kind)
        return checkpoint.is_rounded
    if state is not None and state.identity.models.get("starting model") != model.fingerprint():
        raise UserError(f"the adapters were trained on other weights than those of {name}; pass those as --hf-model")
    if model.adapter is not None and not merges:
        raise UserError(f"{name} has an adapter, and no second one loads on it; pass --merge")
    if merges:
        write_export(model, merged(lora, model, checkpoint.adapters()), output, kind)
    else:
        write_adapter(lora, model, checkpoint.adapters(), output, kind)
    return False


def _push(folder: Path, repository: str) -> str:
    from huggingface_hub import HfApi

    try:
        api = HfApi()
        url = api.create_repo(repository, private=True, exist_ok=True)
        api.upload_folder(
            repo_id=url.repo_id, folder_path=folder, commit_message="Export from megatron_rl", delete_patterns=_STALE
        )
    except Exception as error:  # the Hub's client passes on its HTTP library's errors
        raise UserError(
            f"could not push to {repository} ({error}); "
            f"check `hf auth login`, then run: hf upload {repository} {folder}"
        ) from error
    return str(url)
