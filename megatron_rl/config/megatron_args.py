"""From `Flags` to what Megatron reads. This is the one place that makes or changes its argument `Namespace`."""

import argparse
import contextlib
import copy
import dataclasses
from collections.abc import Iterator, Mapping

from megatron.core import tuning
from megatron.core.config import set_experimental_flag
from megatron.core.jit import disable_jit_fuser
from megatron.core.tokenizers.base_tokenizer import MegatronTokenizerBase
from megatron.core.transformer.enums import AttnBackend
from megatron.training import argument_utils, global_vars
from megatron.training.arguments import validate_args
from megatron.training.checkpointing import load_args_from_checkpoint
from megatron.training.config import PretrainConfigContainer
from megatron.training.config.inference_config import InferenceSetupConfig
from megatron.training.models.base import ModelConfig

from megatron_rl.config.flags import Flags
from megatron_rl.errors import UserError

# Megatron sees these at their defaults, because this package carries them out.
_WITHHELD = (
    # Background saves, pruning and stopping must wait for the checkpoint's commit: training/saving.py.
    *("async_save", "save_retain_interval", "exit_signal_handler_for_training"),
    # Only the models that need CUDA graphs are built for them: `Graphs.enable`.
    *("enable_cuda_graph", "cuda_graph_impl", "inference_cuda_graph_scope", "rl_training_cuda_graphs"),
    *("cuda_graph_modules", "cuda_graph_scope_deprecated", "moe_pad_experts_for_cuda_graph_inference"),
    # Megatron would refuse it without torch_memory_saver, which only graphs need: rollouts/offload.py.
    "rl_offload_inference_model_weights",
)


@contextlib.contextmanager
def megatron_checks() -> Iterator[None]:
    """Megatron's assertions about flags become a user's mistake."""
    try:
        yield
    except UserError:
        raise
    except (AssertionError, ValueError, RuntimeError) as error:
        if not str(error):
            raise  # only the traceback says what was wrong
        raise UserError(f"Megatron refuses these flags: {error}") from error


def validated(flags: Flags) -> Flags:
    """Run Megatron's checks, and add what they derive. The configs below are made from the result."""
    args = _namespace(flags.without(_WITHHELD))
    if flags.attention_backend == AttnBackend.local:  # it would ask for --spec, and the layers are this package's
        args.attention_backend = AttnBackend.auto
    with megatron_checks():
        validate_args(args)
    args.attention_backend = flags.attention_backend
    return _updated(flags, args)


def from_checkpoint(flags: Flags, load_arg: str) -> tuple[Flags, Mapping[str, object]]:
    """The flags with the architecture of the checkpoint in `load_arg`, and all the arguments that it stored."""
    args = _namespace(flags)
    loaded = load_args_from_checkpoint(args, load_arg=load_arg)
    return _updated(flags, args), vars(loaded[1]) if isinstance(loaded, tuple) else {}


def build_tokenizer(flags: Flags) -> MegatronTokenizerBase:
    args = _namespace(flags)
    only_tokenizer = argparse.Namespace(model=None, tokenizer=argument_utils.tokenizer_config_from_args(args))
    return global_vars.rebuild_tokenizer(only_tokenizer, args)


def model_config(flags: Flags) -> ModelConfig:
    if flags.hybrid_layer_pattern is None:
        return argument_utils.gpt_config_from_args(_namespace(flags))
    return argument_utils.hybrid_config_from_args(_namespace(flags))


def engine_config(flags: Flags) -> InferenceSetupConfig:
    return argument_utils.inference_cfg_from_args(_namespace(flags))


def apply_to_process(flags: Flags) -> None:
    """The flags that act on a whole process, for one that never reaches `initialize_megatron`."""
    set_experimental_flag(flags.enable_experimental)
    if flags.disable_jit_fuser:
        disable_jit_fuser()
    policy = argument_utils._triton_autotune_config_from_args(_namespace(flags))
    tuning.install(policy, deterministic=flags.deterministic_mode)


def set_run_config(flags: Flags, policy: ModelConfig, frees_gradients: bool) -> PretrainConfigContainer:
    """Make the config for `pretrain`, and set Megatron's globals."""
    args = _namespace(flags)
    global_vars.set_args(args)
    config = argument_utils.pretrain_cfg_container_from_args(args, policy)
    config.ddp.grad_buffer_offload |= frees_gradients  # --use-nccl-ub then gives them a pool of their own
    # Weights are gathered before each step. A virtual schedule would start further gathers, which end when a module is
    # called. An adapter's is never called, so its gather would stay open and be taken for that of the next update.
    config.ddp.align_param_gather = False
    config.validate()
    global_vars.set_run_config(config)
    return config


def _namespace(flags: Flags) -> argparse.Namespace:
    """A new one for each call into Megatron, whose functions change what they are given."""
    return argparse.Namespace(**copy.deepcopy(dict(flags.values)))


def _updated(flags: Flags, args: argparse.Namespace) -> Flags:
    return dataclasses.replace(flags, values=vars(args))
