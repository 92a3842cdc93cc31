"""Taking over from Megatron what must wait for this package's commit: pruning, background saves, and signals."""

from megatron_rl.config.flags import Flags
from megatron_rl.errors import UserError
from megatron_rl.training.saving import Checkpointing

_FOR_MEGATRONS_WORKER = """
    use_persistent_ckpt_worker async_write_results_mp_mode async_ckpt_cpu_priority async_ckpt_io_priority
    async_ckpt_use_cpu_shm"""


def checkpointing_of(flags: Flags) -> Checkpointing:
    if flags.async_save and (flags.ckpt_format != "torch_dist" or flags.verify_integrity):
        other = flags.given["verify_integrity"] if flags.verify_integrity else f"--ckpt-format {flags.ckpt_format}"
        raise UserError(f"--async-save does not go with {other}; remove one of them")
    if flags.save_retain_interval and (not flags.save_interval or flags.save_retain_interval % flags.save_interval):
        raise UserError("--save-retain-interval must be a multiple of --save-interval; change one of them")
    flags.no_effect(_FOR_MEGATRONS_WORKER.split(), "as --async-save writes from a thread here")
    if flags.distrib_optim_fully_reshardable_mem_efficient and flags.dist_ckpt_optim_fully_reshardable:
        flags.warn(
            "--distrib-optim-fully-reshardable-mem-efficient gathers the optimizer's state on one replica; "
            "without it nothing is gathered, and a save needs less memory"
        )
    flags.no_effect(
        ["exit_signal_handler_for_training", "exit_signal_handler_for_dataloader"], "as a signal saves first"
    )
    return Checkpointing(
        flags.async_save, flags.rl_keep_checkpoints, flags.save_retain_interval, flags.rl_save_interval_minutes
    )
