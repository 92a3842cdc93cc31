"""Taking over from Megatron what must wait for this package's commit: pruning, background saves, and signals."""

from megatron_rl.config.parsing import Flags
from megatron_rl.errors import UserError
from megatron_rl.training.settings import Checkpointing

_FOR_MEGATRONS_WORKER = """
    use_persistent_ckpt_worker async_write_results_mp_mode async_ckpt_cpu_priority async_ckpt_io_priority
    async_ckpt_use_cpu_shm"""


def resolve_checkpointing(flags: Flags) -> Checkpointing:
    args = flags.args
    if args.async_save and (args.ckpt_format != "torch_dist" or args.verify_integrity):
        other = flags.given["verify_integrity"] if args.verify_integrity else f"--ckpt-format {args.ckpt_format}"
        raise UserError(f"--async-save does not go with {other}; remove one of them")
    if args.save_retain_interval and (not args.save_interval or args.save_retain_interval % args.save_interval):
        raise UserError("--save-retain-interval must be a multiple of --save-interval; change one of them")
    flags.no_effect(_FOR_MEGATRONS_WORKER.split(), "as --async-save writes from a thread here")
    if args.distrib_optim_fully_reshardable_mem_efficient and args.dist_ckpt_optim_fully_reshardable:
        flags.warnings.append(
            "--distrib-optim-fully-reshardable-mem-efficient gathers the optimizer's state on one replica; "
            "without it nothing is gathered, and a save needs less memory"
        )
    settings = Checkpointing(
        args.async_save, args.rl_keep_checkpoints, args.save_retain_interval, args.rl_save_interval_minutes
    )
    args.async_save, args.save_retain_interval = False, None
    flags.supply(exit_signal_handler=not args.skip_train)
    flags.no_effect(
        ["exit_signal_handler_for_training", "exit_signal_handler_for_dataloader"], "as a signal saves first"
    )
    args.exit_signal_handler_for_training = False
    return settings
