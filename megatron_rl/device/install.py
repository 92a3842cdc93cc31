"""Readying Megatron for this machine. Entry points call `install`; importing this changes nothing."""

import functools
import io
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_inplace
from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject, ShardedObject
from megatron.core.dist_checkpointing.validation import parse_strict_flag
from megatron.core.fp8_utils import is_float8tensor
from megatron.core.safe_globals import safe_load_from_bytes
from megatron.training.global_vars import get_run_config

from megatron_rl.device import cpu, cpu_math, cpu_memory, cpu_products, gloo, gpu, optimizer_shards
from megatron_rl.device.expert_optimizer import from_any_number_of_optimizers
from megatron_rl.device.machine import has_gpu
from megatron_rl.device.optimizer_settings import with_free_settings
from megatron_rl.device.patching import nothing, replace, wrap
from megatron_rl.device.torch_adam import with_resumable_state


@functools.cache
def install() -> None:
    if has_gpu():
        gpu.adapt_megatron()
    else:
        cpu.adapt_torch()
        cpu.adapt_megatron()
        gloo.adapt_collectives()
        cpu_math.tune_operators()
        cpu_products.adapt_layers()
        cpu_memory.keep_freed_memory()

    # Megatron runs `make` to build its pretraining dataset helpers. The wheel has no Makefile, and RL no use.
    wrap(
        "megatron.training.training:initialize_megatron",
        lambda original: functools.partial(original, allow_no_cuda=not has_gpu(), skip_dependency_compilation=True),
    )
    wrap("megatron.training.training:get_megatron_optimizer", with_resumable_state)
    wrap("megatron.training.training:get_megatron_optimizer", with_free_settings)
    optimizer_shards.adapt_megatron()
    wrap("megatron.core.optimizer.optimizer:ChainedOptimizer.load_state_dict", from_any_number_of_optimizers)
    # Megatron reads its trackers even when told the step. A run that is saving, or was killed, has torn ones.
    wrap("megatron.training.checkpointing:_resolve_load_iteration", _without_trackers)
    # With --no-save-optim or --no-save-rng, Megatron does not ask a checkpoint for them either, and then needs them.
    wrap("megatron.training.checkpointing:generate_state_dict", _complete_when_loading)
    wrap("megatron.core.dist_checkpointing:load", _without_extra_state)
    # The fused Adam of torch counts on the GPU, and the ranks compare what they all save.
    wrap("megatron.core.optimizer.optimizer:MegatronOptimizer._extract_common_per_param_step", _step_on_the_host)
    # The output layer asks for Apex's kernel, though the head never calls that layer's backward pass.
    replace("megatron.core.tensor_parallel.layers:_grad_accum_fusion_available", True)
    # The engine's FP8 padding stays on in training, and reroutes sequence parallelism. models/quantised.py pads.
    engine_wrapper = "megatron.core.inference.model_inference_wrappers.abstract_model_inference_wrapper"
    replace(f"{engine_wrapper}:prepare_model_for_fp8_inference", lambda model: model)
    # The refit dequantises MXFP8 alone, and would send other formats' bytes.
    replace("megatron.core.resharding.execution:_requires_bf16_staging", is_float8tensor)
    # Ranks pickle tensors to one another while saving. Megatron unpickles them with `weights_only`, which
    # torch 2.16 allows for the zip format alone.
    replace("torch.storage:TypedStorage.__reduce__", _reduce_to_zip)
    # Generation and training share these buffers. Made in inference mode, training could not write to them.
    wrap("megatron.core.utils:GlobalMemoryBuffer.get_tensor", torch.inference_mode(False))
    wrap("megatron.core.transformer.cuda_graphs:_set_skip_fp8_weight_update_tensor", torch.inference_mode(False))
    # The warm-up compiles for one fixed shape and a full cross-entropy; bins have neither.
    replace("megatron.training.training:set_jit_fusion_options", nothing)
    replace("megatron.training.training:warmup_training_kernels", nothing)
    # Attention asserts that flash-attn is installed before it reaches the paged attention that replaces it.
    replace("megatron.core.transformer.attention:is_fa_min_version", lambda *args, **kwargs: True)


def around_saving(callback: Callable[[int, Callable[[], Any]], None], at_each_tensor: Callable[[], None]) -> None:
    """`callback` gets the iteration and Megatron's save of the policy. Megatron has no hook before a save."""

    def handed_over(save: Callable[..., Any]) -> Callable[..., Any]:
        return lambda iteration, *args, **kwargs: callback(iteration, lambda: save(iteration, *args, **kwargs))

    def announced(resolve: Callable[..., Any]) -> Callable[..., Any]:
        def resolving(*args: Any) -> Any:
            at_each_tensor()
            return resolve(*args)

        return resolving

    wrap("megatron.training.training:save_checkpoint", handed_over)
    wrap("megatron.core.dist_checkpointing.strategies.torch:MCoreSavePlanner.resolve_data", announced)


def outlast_wandb(warn: Callable[[str], None]) -> None:
    """SLURM's signal ends W&B's service too, and Megatron's next log line would raise before the run has saved."""
    warn_once = functools.cache(warn)

    def forgiving(call: Callable[..., Any]) -> Callable[..., Any]:
        def calling(*args: Any, **kwargs: Any) -> None:
            try:
                call(*args, **kwargs)
            except Exception as error:  # its errors have no common base
                warn_once(f"W&B no longer takes this run's metrics ({type(error).__name__}); metrics.jsonl has them")

        return calling

    for name in ("log", "finish"):
        wrap(f"wandb:{name}", forgiving)


def _without_trackers(resolve: Callable[..., Any]) -> Callable[..., Any]:
    return lambda folder, *, ckpt_step=None: (ckpt_step, False, "") if ckpt_step else resolve(folder)


def _complete_when_loading(generate: Callable[..., Any]) -> Callable[..., Any]:
    def generating(*args: Any, **kwargs: Any) -> Any:
        if "iteration" in kwargs:  # only a save gives that
            return generate(*args, **kwargs)
        with mock.patch.multiple(get_run_config().checkpoint, save_optim=True, save_rng=True):
            return generate(*args, **kwargs)

    return generating


def _without_extra_state(load: Callable[..., Any]) -> Callable[..., Any]:
    """Transformer Engine's norms ask for a key that local layers do not save. Nothing in any such key is used."""

    def keep_own(entry: Any) -> Any:
        is_extra = isinstance(entry, ShardedObject) and entry.key.endswith("_extra_state")
        return LocalNonpersistentObject(entry.data) if is_extra else entry

    def loading(wanted: Any, *args: Any, **kwargs: Any) -> Any:
        if not parse_strict_flag(kwargs.get("strict", "log_all")).value.endswith("_all"):  # those would miss them
            dict_list_map_inplace(keep_own, wanted)
        return load(wanted, *args, **kwargs)

    return loading


def _step_on_the_host(extract: Callable[[Any], Any]) -> Any:
    return staticmethod(lambda state: step.cpu() if torch.is_tensor(step := extract(state)) else step)


def _reduce_to_zip(storage: Any) -> tuple[Any, ...]:
    saved = io.BytesIO()
    torch.save(storage, saved)
    return safe_load_from_bytes, (saved.getvalue(),)
