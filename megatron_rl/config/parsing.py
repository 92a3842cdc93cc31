"""Parsing the command line with Megatron's parser, under defaults that suit RL."""

import argparse
import difflib
import functools
from collections.abc import Sequence
from typing import NoReturn

from megatron.training.arguments import parse_args

from megatron_rl.config import algorithm
from megatron_rl.config.file import CommandLine, add_opposites, repeatable
from megatron_rl.config.flags import Flags
from megatron_rl.config.options import add_flags
from megatron_rl.device import machine
from megatron_rl.errors import UserError

_DEFAULTS = {
    "perform_rl_step": True,
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
    "calculate_per_token_loss": True,
    "micro_batch_size": 1,
    "moe_aux_loss_coeff": [0.0],
    "rl_use_sequence_packing": True,
    "rl_sequence_packing_algo": "balanced",
    "auto_detect_ckpt_format": True,
    "dist_ckpt_optim_fully_reshardable": True,  # or the distributed optimizer could not continue under another layout
    "log_interval": 1,
    "enable_one_logger": False,
    # With reruns on, Megatron checks nothing in the first step, not even for NaN.
    "rerun_mode": "disabled",
    # The local layers, without the fusions that need Transformer Engine, Apex or a compiler.
    "transformer_impl": "local",
    "apply_rope_fusion": False,
    "bias_swiglu_fusion": False,
    "bias_gelu_fusion": False,
    "bias_dropout_fusion": False,
    "masked_softmax_fusion": False,
    "gradient_accumulation_fusion": False,
    "no_persist_layer_norm": True,
    "moe_grouped_gemm": False,
    # Bins differ in length, which the all-gather dispatcher can only meet by padding.
    "moe_token_dispatcher_type": "alltoall",
    "inference_moe_token_dispatcher_type": "nccl",  # "nvls" would allocate for any layers; `InferenceModel` chooses it
    # Prefix caching is what shares a group's prompt. Blocks are freed with their last request.
    "inference_dynamic_batching": True,
    "inference_dynamic_batching_enable_prefix_caching": True,
    "inference_dynamic_batching_prefix_caching_eviction_policy": "ref_zero",
    "inference_dynamic_batching_block_size": 16,
    "inference_dynamic_batching_sampling_backend": "torch",
    "inference_dynamic_batching_async_sched_mode": "legacy",
    "inference_dynamic_batching_logprobs_mode": "processed_logprobs",
    "coordinator_host": "127.0.0.1",  # never bound, but left unset Megatron looks for a routable address
}
_CPU_DEFAULTS = {
    "distributed_backend": "gloo",
    "use_cpu_initialization": True,
}


def parse_flags(words: Sequence[str]) -> Flags:
    command_line = CommandLine.read(words)
    parsed: list[tuple[argparse.ArgumentParser, list[str]]] = []

    def extend(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        def refuse(message: str) -> NoReturn:
            unknown = message.partition("unrecognized arguments: ")[2].partition(" ")[0].partition("=")[0]
            close = difflib.get_close_matches(unknown, parser._option_string_actions, n=1)
            raise UserError(f"{message}; " + (f"did you mean {close[0]}?" if close else "see --help"))

        add_flags(parser, algorithm.named_in(words))
        parser._option_string_actions["--rl-sequence-packing-algo"].choices = ["balanced", "fifo", "round-robin"]
        parser.set_defaults(**_DEFAULTS, **({} if machine.has_gpu() else _CPU_DEFAULTS))
        add_opposites(parser)
        all_words = command_line.words(parser)
        parser.error = refuse  # type: ignore[method-assign]
        parser.parse_args = functools.partial(parser.parse_args, all_words)  # type: ignore[assignment]
        parsed.append((parser, all_words))
        return parser

    if any(word.partition("=")[0] == "--yaml-cfg" for word in words):
        raise UserError("--yaml-cfg is not supported; pass its settings as flags")
    values = vars(parse_args(extend))
    ((parser, words),) = parsed
    options = parser._option_string_actions
    spelled = [word.partition("=")[0] for word in words]
    given = {options[flag].dest: flag for flag in spelled if flag in options}
    flags = Flags(
        values,
        given,
        typed={name: values[name] for name in given},
        defaults=vars(parser.parse_known_args([])[0]),
        sections={action.dest: group.title or "" for group in parser._action_groups for action in group._group_actions},
        as_config=repeatable(words, parser),
    )
    flags = flags.with_values(generates=flags.langrl_env_config is not None)  # until the file says otherwise
    if flags.rl_dry_run is not None:
        flags = flags.with_values(rank=0, world_size=flags.rl_dry_run)
    if machine.gpu_lack() is None:  # on a CPU nothing overlaps, and a request would compute a token past its end
        flags = flags.with_defaults(inference_dynamic_batching_async_sched_mode="async")
    return flags.with_defaults(bf16=machine.has_gpu() and not flags.fp16, exit_signal_handler=not flags.skip_train)
