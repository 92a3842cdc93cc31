"""The checks of a run whose model may see images."""

import torch
from megatron.training.checkpointing import checkpoint_exists

from megatron_rl.config.flags import Flags
from megatron_rl.config.options import IMAGE_SETTINGS
from megatron_rl.config.start import Start
from megatron_rl.errors import UserError
from megatron_rl.models.huggingface import HuggingFaceModel
from megatron_rl.models.smolvlm import SmolVLM, open_model

_TENSORS_COMPARED = 16


def resolve_images(flags: Flags, start: Start) -> Flags:
    model = start.huggingface
    if not isinstance(model, SmolVLM):
        flags.no_effect(IMAGE_SETTINGS, "as the model reads only text")
        return flags
    if flags.skip_train and start.state is not None:  # a checkpoint is evaluated as it was trained
        flags = flags.with_defaults(**{name: start.state.identity.settings.get(name) for name in IMAGE_SETTINGS})
    if not model.vision.has_whole_tiles and (flags.rl_generator == "vllm" or flags.rl_reference_url):
        raise UserError("vLLM takes tiles of the vision tower's own size alone; change --rl-image-tile-size to that")
    for name in ("rl_reward_model", *["rl_reference_model"] * (not flags.rl_reference_url)):
        other = flags[name]
        if other and not checkpoint_exists(other) and not _shares_tower(model, open_model(other)):
            raise UserError(
                f"{flags.given.get(name, name)} {other} lacks the policy's vision tower and connector, by which it "
                "would see the images; name a model that has the same"
            )
    if flags.rank == 0 and not flags.rl_dry_run:
        _ = model.vision.weights  # read now: an export needs them, and the source may be gone by the last step
    return flags


def _shares_tower(model: SmolVLM, other: HuggingFaceModel) -> bool:
    """By tensors from all over it, the connector's first. One model may have been saved in a narrower dtype."""
    names = model.vision.weight_names
    if not isinstance(other, SmolVLM) or other.vision.weight_names != names:
        return False
    pairs = ((model.tensor(name), other.tensor(name)) for name in names[:: -(len(names) // _TENSORS_COMPARED or 1)])
    return all(torch.equal(a.to(b.dtype), b) or torch.equal(a, b.to(a.dtype)) for a, b in pairs)
