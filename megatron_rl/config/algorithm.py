"""From `--rl-algorithm` and its flags to an algorithm. Flags that it has no use for, or that clash, are refused."""

import dataclasses
from pathlib import Path
from typing import Any

from megatron_rl import algorithms
from megatron_rl.algorithms import Algorithm
from megatron_rl.config.algorithm_flags import FIELDS, MEGATRON_FIELDS, PRESETS
from megatron_rl.config.flags import Flags
from megatron_rl.errors import UserError, describe, located, suggestion
from megatron_rl.loading import is_import_path, load_object
from megatron_rl.rollouts.data_cursor import Schedule

# The reruns and the two caches belong to the process, and would mix the models up. The last would part their steps.
_FOR_ONE_MODEL = (
    "rerun_mode",
    "ckpt_assume_constant_structure",
    "ckpt_pg_tensors_cache_path",
    "override_ckpt_iteration",
)


def adopt_preset(flags: Flags) -> tuple[Flags, type[Algorithm]]:
    """Give the arguments that the user did not the algorithm's defaults."""
    name = flags.rl_algorithm
    if name in PRESETS:
        kind, defaults = getattr(algorithms, PRESETS[name][0]), PRESETS[name][1]
    elif is_import_path(name):
        kind = _users_class(name)
        defaults = _users_defaults(kind)
    else:
        raise UserError(f"unknown --rl-algorithm {name!r}; {suggestion(name, PRESETS)} (or write file.py:Class)")
    for unknown in defaults.keys() - flags.values.keys():
        raise UserError(f"{name} has a default for the unknown argument {unknown!r}; {suggestion(unknown, FIELDS)}")
    flags = flags.with_defaults(**defaults)

    own = {field.name for field in dataclasses.fields(kind)}
    for argument, path in FIELDS.items():
        if argument in flags.given and path.partition(".")[0] not in own:
            if argument not in MEGATRON_FIELDS or (flags.changed(argument) and flags[argument]):
                raise UserError(f"{flags.given[argument]} does not go with --rl-algorithm {name}; remove one of them")
            flags.no_effect([argument], f"with --rl-algorithm {name}")  # launch scripts spell out Megatron's defaults
    if "kl_beta" not in own:
        flags = flags.with_values(grpo_kl_beta=0.0)
    if flags.grpo_filter_groups_with_same_reward:
        flags = flags.with_defaults(rl_filter_groups="reward")
    if flags.oreal_reward_model is False:
        flags = flags.with_defaults(oreal_trajectories="all", oreal_freeze_steps=0)
    if issubclass(kind, algorithms.OREAL) and "rl_reward_model_min_lr" not in defaults:
        flags = flags.with_defaults(rl_reward_model_min_lr=flags.rl_reward_model_lr / 5)  # as published
    if flags.rl_overlong_buffer and not flags.rl_overlong_penalty:
        flags = flags.with_defaults(rl_overlong_penalty=1.0)
    return flags, kind


def build_algorithm(kind: type[Algorithm], flags: Flags, schedule: Schedule) -> Algorithm:
    try:
        plain = kind()
    except Exception as error:
        raise UserError(f"--rl-algorithm {flags.rl_algorithm} {describe(error)}; give every field a default") from error
    values: dict[str, Any] = {"max_new_tokens": flags.rl_max_new_tokens or flags.inference_max_seq_length}
    values["max_length"] = flags.inference_max_seq_length
    own = {field.name for field in dataclasses.fields(kind)}
    for argument, path in FIELDS.items():
        name, _, part = path.partition(".")
        if name in own and (value := flags[argument]) is not None:
            values[name] = (
                dataclasses.replace(values.get(name, getattr(plain, name)), **{part: value}) if part else value
            )
    algorithm = kind(**values)
    _refuse_contradictions(flags, algorithm, schedule)
    _note_idle_flags(flags, algorithm, schedule)
    return algorithm


def _users_class(name: str) -> type[Algorithm]:
    with located("--rl-algorithm"):
        kind = load_object(name, Path.cwd())
    if not (isinstance(kind, type) and issubclass(kind, Algorithm)):
        raise UserError(
            f"--rl-algorithm {name} is no algorithm; subclass Algorithm or GRPO, from megatron_rl.algorithms"
        )
    for method in ("advantages", "loss"):
        if getattr(kind, method) is getattr(Algorithm, method):
            raise UserError(f"--rl-algorithm {name} has no {method} method; define it")
    shadowed = ({field.name for field in dataclasses.fields(kind)} & vars(kind).keys()) - set(FIELDS.values())
    if shadowed and "__dataclass_fields__" not in vars(kind):
        raise UserError(f"--rl-algorithm {name} sets {shadowed.pop()}, which flags fill; put those in flag_defaults")
    return kind


def _users_defaults(kind: type[Algorithm]) -> dict[str, Any]:
    """Those of the method that it extends, then the fields that it sets, then its `flag_defaults`."""
    extended = (preset for base, preset in PRESETS.values() if issubclass(kind, getattr(algorithms, base)))
    own = {name for base in kind.__mro__ if not base.__module__.startswith("megatron_rl.") for name in vars(base)}
    fields = {argument: getattr(kind, path) for argument, path in FIELDS.items() if path in own}
    return next(extended, {}) | fields | dict(kind.flag_defaults)


def _refuse_contradictions(flags: Flags, algorithm: Algorithm, schedule: Schedule) -> None:
    second = algorithm.reward_model
    low, high = algorithm.filter.accuracy_bounds
    optimisation = second.optimisation if second else None
    levels = [level for level in (flags.oreal_positive_level, flags.oreal_negative_level) if level is not None]
    clashes = {
        "--rl-ratio-against generator is a correction itself; remove --rl-inference-logprobs-is-correction": (
            flags.rl_ratio_against == "generator" and flags.rl_inference_logprobs_is_correction
        ),
        "--rl-importance-sampling-mask has no weights to mask; add --rl-inference-logprobs-is-correction and "
        "--rl-importance-sampling-truncation-coef": flags.rl_importance_sampling_mask
        and not (flags.rl_inference_logprobs_is_correction and flags.rl_importance_sampling_truncation_coef),
        "--rl-dual-clip does not go with the cispo loss, which clips only a weight; remove it": (
            flags.rl_policy_loss == "cispo" and flags.rl_dual_clip and "rl_dual_clip" in flags.given
        ),
        "--grpo-filter-groups-with-same-reward contradicts --rl-filter-groups; remove one of them": (
            flags.grpo_filter_groups_with_same_reward and algorithm.filter.constant != "reward"
        ),
        "with --grpo-group-size 1 every group is constant, and would be filtered out; raise it": (
            schedule.group_size == 1
            and (algorithm.filter.constant != "none" or second is not None)
            and not flags.skip_train
        ),
        "--rl-accuracy-bounds must be two numbers from 0 to 1, the lower first": not 0 <= low <= high <= 1,
        f"--rl-overlong-buffer exceeds the limit of {algorithm.max_new_tokens} tokens; lower it": (
            (flags.rl_overlong_buffer or 0) > algorithm.max_new_tokens
        ),
        f"--rl-algorithm {flags.rl_algorithm} takes one step a collection; remove --grpo-iterations and "
        "--global-batch-size": algorithm.is_on_policy and schedule.steps_per_rollout_batch > 1,
        "--oreal-freeze-steps would train nothing under --no-oreal-reward-model; remove one of them": (
            second is None and flags.oreal_freeze_steps
        ),
        "a threshold of 1 or a top-k share of 0 leaves no token; change --oreal-positive-level or -negative-level": (
            (0 if flags.oreal_token_weights == "top-k" else 1) in levels
        ),
        "--rl-reward-model-min-lr may not exceed --rl-reward-model-lr; lower it": (
            optimisation and (optimisation.min_lr or 0) > optimisation.lr
        ),
    }
    for message, holds in clashes.items():
        if holds:
            raise UserError(message)
    for name in filter(flags.changed, _FOR_ONE_MODEL if optimisation else ()):
        raise UserError(f"{flags.given[name]} does not go with a second trained model; remove it")
    if second is not None and type(algorithm).rate is Algorithm.rate and flags.langrl_env_config and flags.eval_iters:
        raise UserError(f"--rl-algorithm {flags.rl_algorithm} has a reward model but no rate method; define it")
    if second is None:
        for name in flags.given:
            if name.startswith(("rl_reward_model", "oreal_token_weights", "oreal_positive_l", "oreal_negative_l")):
                raise UserError(f"{flags.given[name]} needs a reward model, and this algorithm has none; remove it")


def _note_idle_flags(flags: Flags, algorithm: Algorithm, schedule: Schedule) -> None:
    second, groups = algorithm.reward_model, algorithm.filter
    estimator = getattr(getattr(algorithm, "baseline", None), "estimator", None)
    training = [name for name in FIELDS if name.startswith("rl_reward_model")]
    idle = [
        (
            not (algorithm.needs_reference or (second and second.needs_reference)),
            "rl_reference_model",
            "with --grpo-kl-beta 0",
        ),
        (flags.grpo_kl_beta == 0, "rl_kl_estimator", "with --grpo-kl-beta 0"),
        (estimator != "grpo", "rl_advantage_std rl_advantage_eps", f"with the {estimator} advantage"),
        (flags.rl_ratio_against != "generator", "rl_ratio_clamp", "without --rl-ratio-against generator"),
        (not flags.rl_overlong_penalty, "rl_overlong_buffer", "with --rl-overlong-penalty 0"),
        (groups.constant == "none", "rl_filter_rounds", "when constant groups are kept"),
        (not groups.is_active, "rl_accuracy_bounds rl_filter_cut_off", "without --rl-oversample-factor above 1"),
        (flags.prime_granularity == "whole", "prime_lambda prime_use_gt", "with --prime-granularity whole"),
        (not flags.prime_lambda and flags.prime_granularity != "whole", "prime_use_gt", "with --prime-lambda 0"),
        (flags.prime_update == "none", " ".join(["prime_loss", *training]), "with --prime-update none"),
    ]
    for holds, names, reason in idle:
        if holds:
            flags.no_effect(names.split(), reason)
    if groups.oversample > 1 and groups == dataclasses.replace(type(groups)(), oversample=groups.oversample):
        flags.warn("--rl-oversample-factor has no filter to choose by; add --rl-accuracy-bounds")
    if second and second.optimisation is None and flags.rl_reward_model is None:
        flags.warn("the reward model is the starting policy and never learns; pass --rl-reward-model")
    if schedule.iterations and not any(map(algorithm.trains_policy, range(schedule.iterations))):
        flags.warn(f"the policy is frozen in all {schedule.iterations} steps; lower --oreal-freeze-steps")
