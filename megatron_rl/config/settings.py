"""From the validated flags to the trainer's `Settings`."""

import dataclasses
from pathlib import Path

from megatron.core.transformer import TransformerConfig

from megatron_rl.algorithms import Algorithm
from megatron_rl.config.flags import Flags
from megatron_rl.config.layout import count_replicas
from megatron_rl.config.lora import lora_of
from megatron_rl.config.start import Start
from megatron_rl.device.gpu.datasheets import datasheet
from megatron_rl.device.machine import describe, has_gpu
from megatron_rl.errors import UserError
from megatron_rl.generation.megatron.graphs import Graphs
from megatron_rl.generation.protocol import Sampling
from megatron_rl.models.experts import has_experts
from megatron_rl.models.head import LogProbHead
from megatron_rl.packing.plan import Packer
from megatron_rl.rollouts.data_cursor import Schedule
from megatron_rl.training.batches import Batching
from megatron_rl.training.saving import Checkpointing, Export
from megatron_rl.training.settings import Settings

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


def settings_of(
    flags: Flags,
    model: TransformerConfig,
    start: Start,
    output_dir: Path,
    schedule: Schedule,
    algorithm: Algorithm,
    checkpointing: Checkpointing,
    graphs: Graphs | None,
) -> Settings:
    _check_logprob_flags(flags)
    route_shape = (sum(has_experts(model)), model.moe_router_topk) if model.moe_enable_routing_replay else None
    return Settings(
        output_dir=output_dir,
        seed=flags.seed,
        algorithm=algorithm,
        schedule=schedule,
        batching=Batching(_packer_of(flags, model), route_shape, start.vision),
        head=LogProbHead(
            vocab_size=flags.vocab_size,
            temperature=logprob_temperature(flags),
            max_length=flags.seq_length,
            with_entropy=algorithm.needs_entropy,
        ),
        max_empty_batches=flags.rl_max_empty_batches,
        export=_export_of(flags, start, schedule),
        checkpointing=checkpointing,
        keep_rollouts=flags.rl_keep_rollouts,
        profile_dir=Path(flags.rl_profile_dir or Path(flags.save) / "profiles") if flags.rl_profile else None,
        only_collects=flags.rl_rollout_only,
        graphs=graphs,
        peak_tflops=flags.rl_peak_tflops or (peak.tflops if (peak := datasheet(describe())) else None),
    )


def _packer_of(flags: Flags, model: TransformerConfig) -> Packer:
    packs = flags.rl_use_sequence_packing
    attention_size = model.num_attention_heads * model.kv_channels
    layer_weights = model.hidden_size * (3 * attention_size + 3 * model.ffn_hidden_size)
    return Packer(
        max_tokens=flags.seq_length * flags.micro_batch_size,
        max_sequences=flags.rl_sequence_packing_max_sequences_per_bin if packs else flags.micro_batch_size,
        share_prompts=packs and flags.rl_prefix_sharing,
        distribution=flags.rl_sequence_packing_algo,
        ranks=count_replicas(flags),
        bins_multiple=model.microbatch_group_size_per_vp_stage if model.virtual_pipeline_model_parallel_size else 1,
        pair_cost=2 * attention_size / layer_weights,
    )


def _export_of(flags: Flags, start: Start, schedule: Schedule) -> Export | None:
    if start.huggingface is None or flags.rl_export_hf_interval == 0 or flags.rl_rollout_only:
        return None
    adapter = lora_of(flags.values) if flags.rl_lora_export == "adapter" else None
    interval = flags.rl_export_hf_interval or schedule.iterations
    repository = None if flags.skip_train else flags.rl_push_to_hub
    return Export(start.huggingface, interval, adapter, flags.rl_keep_exports, repository)


def sampling_of(flags: Flags) -> Sampling:
    return Sampling(flags.rl_default_temperature, max(flags.rl_default_top_k, 0), flags.rl_default_top_p)


def training_sampling_of(flags: Flags) -> Sampling:
    """For the rollouts that are trained on. An evaluation needs no sets."""
    sampling = sampling_of(flags)
    is_sampled = sampling.truncates and not (flags.skip_train or flags.rl_replay_rollouts)
    return dataclasses.replace(sampling, keeps_mask=flags.rl_keep_sampling_mask and is_sampled)


def _check_logprob_flags(flags: Flags) -> None:
    sampling = sampling_of(flags)
    if sampling.top_k >= flags.vocab_size:
        sampling = dataclasses.replace(sampling, top_k=0)
    if flags.skip_train:
        flags.no_effect(["rl_keep_sampling_mask"], "on an evaluation")
    elif not (flags.rl_replay_rollouts or sampling.truncates):
        reason = "without --rl-default-top-k or --rl-default-top-p" if sampling.temperature else "at temperature 0"
        flags.no_effect(["rl_keep_sampling_mask"], reason)
    elif flags.rl_keep_sampling_mask and sampling.top_k == 1 and not flags.rl_replay_rollouts:
        flags.warn("with --rl-default-top-k 1 a sampling set has one token, so there is no gradient; raise it")
    if not flags.rl_fp32_logits and (has_gpu() or not (flags.bf16 or flags.fp16)):
        flags.no_effect(["rl_fp32_logits"], "on a GPU or in a float32 run, where logits are never rounded")


def logprob_temperature(flags: Flags) -> float:
    """That of the trainer's log-probs, which a generator's must match."""
    is_raw = flags.inference_dynamic_batching_logprobs_mode == "raw_logprobs"
    return 1.0 if is_raw else sampling_of(flags).logprob_temperature
