"""Parsing the command line with Megatron's parser, under defaults that suit RL."""

import argparse
import contextlib
import difflib
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

from megatron.core.transformer.enums import AttnBackend
from megatron.training.arguments import parse_args, validate_args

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


@dataclass
class Flags:
    """Megatron's argument namespace while it is being completed."""

    args: argparse.Namespace
    given: dict[str, str]
    """What the user typed: each argument's name, and the flag as they spelled it."""
    defaults: dict[str, Any]
    sections: dict[str, str]
    """Each argument's group in Megatron's parser."""
    warnings: list[str] = field(default_factory=list)
    typed: dict[str, Any] = field(default_factory=dict)
    """The values of those given, before anything was changed to fit."""
    recorded: dict[str, Any] = field(default_factory=dict)
    """Defaults that depend on the machine and change the results. A checkpoint keeps them as if they were typed."""
    chosen: list[str] = field(default_factory=list)
    """What the defaults that depend on a GPU's memory came to."""
    asides: list[str] = field(default_factory=list)
    """The defaults that could not apply, and why."""

    def changed(self, name: str) -> bool:
        return name in self.given and getattr(self.args, name) != self.defaults[name]

    def refuse(self, names_by_reason: dict[str, str], where: str = "") -> None:
        """Any of these that is not at its default. By value, since `--use-checkpoint-args` sets arguments too."""
        for reason, names in names_by_reason.items():
            for name in names.split():
                if getattr(self.args, name) != self.defaults[name]:
                    flag = self.given.get(name, f"the checkpoint's {name}")
                    raise UserError(f"{flag} is not supported{where}: {reason}; remove it")

    def require(self, name: str, lack: str | None) -> None:
        """Refuse a flag for what this machine lacks. A dry run may be on a login node, so there it warns."""
        if lack is not None:
            text = f"{self.given.get(name, name)} {lack}"
            if self.args.rl_dry_run is None:
                raise UserError(text)
            self.warnings.append(f"a real run would stop here: {text}")

    def supply(self, **values: Any) -> None:
        """Set the arguments that the user did not."""
        for name, value in values.items():
            if name not in self.given:
                setattr(self.args, name, value)

    def step_aside(self, instead: str, obstacle: str) -> None:
        self.asides.append(f"{instead}, because of {obstacle}")

    def no_effect(self, names: list[str], reason: str) -> None:
        if unused := [self.given[name] for name in names if name in self.given]:
            self.warnings.append(f"{', '.join(unused)} {'has' if len(unused) == 1 else 'have'} no effect {reason}")


def first_obstacle(obstacles: dict[str, Any]) -> str | None:
    """The first name whose value is true."""
    return next(filter(obstacles.get, obstacles), None)


@contextlib.contextmanager
def megatron_checks() -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (AssertionError, ValueError, RuntimeError) as error:
        if not str(error):
            raise  # only the traceback says what was wrong
        raise UserError(f"Megatron refuses these flags: {error}") from error


def validate(args: argparse.Namespace) -> argparse.Namespace:
    """Megatron's checks, which also fill in what follows from the flags."""
    backend = args.attention_backend
    if backend == AttnBackend.local:  # it would ask for --spec, and the layers are this package's
        args.attention_backend = AttnBackend.auto
    validate_args(args)
    args.attention_backend = backend
    return args


def parse_flags() -> Flags:
    parsers: list[argparse.ArgumentParser] = []

    def extend(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        def refuse(message: str) -> NoReturn:
            unknown = message.partition("unrecognized arguments: ")[2].partition(" ")[0].partition("=")[0]
            close = difflib.get_close_matches(unknown, parser._option_string_actions, n=1)
            raise UserError(f"{message}; " + (f"did you mean {close[0]}?" if close else "see --help"))

        add_flags(parser)
        parser._option_string_actions["--rl-sequence-packing-algo"].choices = ["balanced", "fifo", "round-robin"]
        parser.set_defaults(**_DEFAULTS, **({} if machine.has_gpu() else _CPU_DEFAULTS))
        parser.error = refuse  # type: ignore[method-assign]
        parsers.append(parser)
        return parser

    if any(word.partition("=")[0] == "--yaml-cfg" for word in sys.argv):
        raise UserError("--yaml-cfg is not supported; pass its settings as flags")
    args = parse_args(extend)
    (parser,) = parsers
    options = parser._option_string_actions
    typed = [word.partition("=")[0] for word in sys.argv[1:]]
    flags = Flags(
        args,
        given={options[flag].dest: flag for flag in typed if flag in options},
        defaults=vars(parser.parse_args([])),
        sections={action.dest: group.title or "" for group in parser._action_groups for action in group._group_actions},
    )
    flags.typed = {name: getattr(args, name) for name in flags.given}
    if args.rl_dry_run is not None:
        args.rank, args.world_size = 0, args.rl_dry_run
    flags.supply(bf16=machine.has_gpu() and not args.fp16)
    if machine.gpu_lack() is None:  # on a CPU nothing overlaps, and a request would compute a token past its end
        flags.supply(inference_dynamic_batching_async_sched_mode="async")
    return flags
