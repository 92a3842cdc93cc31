"""`megatron-rl export`: a saved checkpoint as a Hugging Face folder, and onto the Hub."""

import argparse
from pathlib import Path

from megatron_rl.errors import UserError
from megatron_rl.runtime.command import Parser, mistakes_exit_2, warn
from megatron_rl.runtime.launch import check_megatron_version, listen_on_loopback
from megatron_rl.runtime.log import Log
from megatron_rl.storage.checkpoints import EXPORT_FILES, STATE, CheckpointFolder, auxiliary_folder
from megatron_rl.storage.integrity import find_damage, refusal
from megatron_rl.storage.state import RunState

_ROUNDED = "the weights are those rounded to FP8, as the checkpoint has no fully reshardable optimizer state"


def _parse() -> argparse.Namespace:
    parser = Parser("megatron-rl export", description="Convert a checkpoint, saved under any layout, on one CPU.")
    parser.add_argument(
        "checkpoint",
        type=Path,
        help="a run's folder, its checkpoints folder or an auxiliary model's, or one iter_* in it; or a quantised "
        "model, to dequantise",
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
            from megatron_rl.storage.hub import push

            print(f"pushed to {push(args.output, args.push_to_hub, 'Export from megatron_rl')}")


def _export_checkpoint(args: argparse.Namespace) -> Path:
    folder = _iteration_folder(args.checkpoint, args.ckpt_step)
    _check_is_new(args.output)
    if (damage := find_damage(folder, whole_run=False)) is not None:
        raise refusal(folder, damage)
    with Log(verbose=False):
        warnings = _convert(folder, args.output.resolve(), args.hf_model, args.rl_model_family, args.dtype, args.merge)
    for warning in warnings:
        warn(warning)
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
) -> list[str]:
    """Gives its warnings."""
    import torch

    from megatron_rl.config.lora import lora_of
    from megatron_rl.models.export import read_files, with_the_policys_tokenizer, write_export
    from megatron_rl.models.huggingface import open_model
    from megatron_rl.models.lora import merged, write_adapter
    from megatron_rl.models.saved_checkpoint import SavedCheckpoint
    from megatron_rl.models.vision import ImageSettings

    listen_on_loopback()
    # Megatron's loader wants a process group, even of one.
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    checkpoint = SavedCheckpoint(folder)
    saved = vars(checkpoint.args) if checkpoint.args else {}
    policys, role = _run_of(folder)
    own = saved.get(f"rl_{role}")
    if own is not None and CheckpointFolder(Path(own)).latest():  # which has the policy's architecture
        own = None
    is_moved = checkpoint.has_score_head and role is None
    if is_moved and hf_model is None:
        raise UserError(f"{folder} has a score head and is outside its run; pass the model it began as in --hf-model")
    name = hf_model or own or saved.get("hf_model")
    if name is None:
        raise UserError("the run did not start from a Hugging Face model; pass --hf-model with its architecture")
    # A checkpoint may be a stranger's, so no code is imported on its word.
    if family is None and (trained_with := saved.get("rl_model_family")):
        raise UserError(f"the run had its own model family, {trained_with}; pass that file as --rl-model-family")
    model = open_model(name, family, ImageSettings.of(saved))
    state, files = RunState.read(policys / STATE), read_files(policys / STATE / EXPORT_FILES)
    warnings = []
    if own or is_moved:
        checkpoint.check_sizes(model)
        if own and saved.get("hf_model"):
            try:
                files = files or open_model(saved["hf_model"], family).companion_files
                model.companion_files = with_the_policys_tokenizer(model.companion_files, files)
            except UserError as error:
                warnings.append(f"the export has the tokenizer of {name}, and not the policy's: {error}")
    else:
        if state is not None:
            model.read_as_before(state.identity)
        if files:
            model.companion_files = files
        checkpoint.check_fits(model)
    kind = getattr(torch, dtype) if dtype else checkpoint.dtype
    if not (checkpoint.has_adapters and (lora := lora_of(saved))):
        if merges:
            raise UserError(f"{folder} holds no adapters to merge; remove --merge")
        write_export(model, checkpoint.tensors(model), output, kind)
        return [*warnings, _ROUNDED] if checkpoint.is_rounded else warnings
    if state is not None and state.identity.models.get("starting model") != model.fingerprint():
        raise UserError(f"the adapters were trained on other weights than those of {name}; pass those as --hf-model")
    if model.adapter is not None and not merges:
        raise UserError(f"{name} has an adapter, and no second one loads on it; pass --merge")
    if merges:
        write_export(model, merged(lora, model, checkpoint.adapters()), output, kind)
    else:
        write_adapter(lora, model, checkpoint.adapters(), output, kind)
    return warnings


def _run_of(folder: Path) -> tuple[Path, str | None]:
    """For an auxiliary model's checkpoint in a run: (the policy's of that step, the model's name)."""
    folder = folder.resolve()
    for root in folder.parents[1:3]:
        if auxiliary_folder(root, folder.parent.name) == folder.parent and not (folder / STATE).exists():
            return root / folder.name, folder.parent.name
    return folder, None
