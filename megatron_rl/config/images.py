"""The checks of a run whose model may see images."""

from megatron.training.checkpointing import checkpoint_exists

from megatron_rl.config.flags import Flags
from megatron_rl.config.options import IMAGE_SETTINGS
from megatron_rl.config.start import Start
from megatron_rl.errors import UserError
from megatron_rl.models.huggingface import open_model


def check_image_flags(flags: Flags, start: Start) -> None:
    if (vision := start.vision) is None:
        flags.no_effect(IMAGE_SETTINGS, "as the model reads only text")
        return
    if not vision.has_whole_tiles and (flags.rl_generator == "vllm" or flags.rl_reference_url):
        raise UserError("vLLM takes tiles of the vision tower's own size alone; change --rl-image-tile-size to that")
    for name in ["rl_reward_model"] if flags.rl_reference_url else ["rl_reward_model", "rl_reference_model"]:
        other = flags[name]
        if other and not checkpoint_exists(other) and not vision.is_in(open_model(other, flags.rl_model_family)):
            raise UserError(
                f"{flags.given.get(name, name)} {other} lacks the policy's vision tower and connector, by which it "
                "would see the images; name a model that has the same"
            )
    if flags.rank == 0 and not flags.rl_dry_run:
        _ = vision.weights  # read now: an export needs them, and the source may be gone by the last step
