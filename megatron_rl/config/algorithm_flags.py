"""The flags that choose and tune the algorithm, the field that each fills, and the presets. No torch is imported."""

import argparse
from typing import Any

_SWITCH = {"action": argparse.BooleanOptionalAction}


def _number(metavar: str, kind: type = float, **options: Any) -> dict[str, Any]:
    return {"type": kind, "metavar": metavar, **options}


def _choice(names: str) -> dict[str, Any]:
    return {"choices": names.split()}


# Flag: (the algorithm's field, argparse's options, help). A flag that is not given leaves its field's default.
GENERAL: dict[str, tuple[str, dict[str, Any], str]] = {
    "--rl-advantage": (
        "baseline.estimator",
        _choice("grpo dr-grpo rloo"),
        "(R - mean) / std, R - mean, or leave-one-out",
    ),
    "--rl-advantage-std": (
        "baseline.std",
        _choice("population sample"),
        "the variance's divisor: G (default) or G - 1",
    ),
    "--rl-advantage-eps": ("baseline.eps", _number("E"), "added to the std (default: 1e-4)"),
    "--rl-policy-loss": (
        "policy_loss",
        _choice("clip gspo cispo"),
        "clip each token's ratio, the response's, or the weight",
    ),
    "--rl-loss-aggregation": ("aggregation", _choice("token sequence constant"), "the loss's denominator"),
    "--rl-dual-clip": ("dual_clip", _number("C"), "bound the ratio at C where the advantage is negative; 0 is off"),
    "--rl-kl-estimator": ("kl_estimator", _choice("k1 k2 k3"), "how the KL term is estimated (default: k3)"),
    "--rl-entropy": ("entropy", _choice("sampled true"), "the sampled token's summand (default), or the whole entropy"),
    "--rl-ratio-against": (
        "ratio_against",
        _choice("old generator"),
        "whose log-probs divide the ratio (default: old)",
    ),
    "--rl-ratio-clamp": ("ratio_clamp", _number("L"), "bound on the log-ratio against the generator (default: 10)"),
    "--rl-importance-sampling-mask": ("importance_mask", _SWITCH, "drop the tokens above the truncation coefficient"),
    "--rl-overlong-penalty": ("overlong_penalty", _number("A"), "taken off the reward of a response at the limit"),
    "--rl-overlong-buffer": ("overlong_buffer", _number("N", int), "tokens over which it grows (default: a fifth)"),
    "--rl-mask-cut-off": ("mask_cut_off", _SWITCH, "cut-off responses carry no loss"),
    "--rl-filter-groups": ("filter.constant", _choice("none reward accuracy"), "replace groups where this is constant"),
    "--rl-filter-rounds": ("filter.rounds", _number("N", int), "rounds of sampling to replace them in (default: 10)"),
    "--rl-oversample-factor": (
        "filter.oversample",
        _number("F"),
        "sample F times the prompts, and keep the best groups",
    ),
    "--rl-accuracy-bounds": (
        "filter.accuracy_bounds",
        _number("A", nargs=2),
        "the best groups' accuracy lies in these",
    ),
    "--rl-filter-cut-off": ("filter.cut_off", _SWITCH, "the best groups have no response near the limit"),
}
REWARD_MODEL: dict[str, tuple[str, dict[str, Any], str]] = {
    "--rl-reward-model-lr": ("optimisation.lr", _number("LR"), "its peak learning rate"),
    "--rl-reward-model-min-lr": ("optimisation.min_lr", _number("LR"), "the floor of its cosine schedule"),
    "--rl-reward-model-warmup-iters": ("optimisation.warmup", _number("N", int), "its warm-up (default: 0)"),
    "--rl-reward-model-weight-decay": ("optimisation.weight_decay", _number("W"), "its weight decay"),
    "--rl-reward-model-clip-grad": ("optimisation.clip_grad", _number("C"), "the limit on its gradient's norm"),
    "--oreal-reward-model": ("uses_reward_model", _SWITCH, "without one, nothing is filtered or frozen by default"),
    "--oreal-trajectories": (
        "trajectories",
        _choice("pair mixed all"),
        "keep a pair or all of each mixed group, or all",
    ),
    "--oreal-freeze-steps": ("freeze_steps", _number("N", int), "steps in which only the reward model trains"),
    "--oreal-positive-weight": ("positive_weight", _number("W"), "of cloning right answers (default: 1)"),
    "--oreal-negative-weight": ("negative_weight", _number("W"), "of the gradient on wrong ones (default: 0.5)"),
    "--oreal-pos-mult-adv": ("scales_positives", _SWITCH, "multiply cloning by the advantage (default: on)"),
    "--oreal-token-weights": ("token_weights", _choice("threshold top-k"), "how confidence becomes a token's weight"),
    "--oreal-positive-level": (
        "positive_level",
        _number("X"),
        "that threshold or share, for right answers (default: 0.5)",
    ),
    "--oreal-negative-level": ("negative_level", _number("X"), "likewise, for wrong ones"),
    "--prime-beta": ("beta", _number("B"), "the scale of process rewards (default: 0.05)"),
    "--prime-reference": ("reference", _choice("frozen old"), "what the reward model is compared with"),
    "--prime-lambda": ("discount", _number("L"), "a token's reward includes later ones, at this discount (default: 0)"),
    "--prime-use-gt": ("uses_ground_truth", _SWITCH, "make a response's rewards sum to its accuracy first"),
    "--prime-granularity": ("granularity", _choice("token whole"), "a reward for each token, or one at the end"),
    "--prime-norm": ("norm", _choice("batch_norm none"), "divide them by the collection's largest return"),
    "--prime-loss": ("reward_loss", _choice("ce dpo bon_acc bon_rm"), "the reward model's loss (default: ce)"),
    "--prime-update": ("update", _choice("none before after reverse"), "when it learns, relative to scoring"),
    "--prime-batch-size": ("reward_batch_size", _number("N", int), "responses in one of its steps (default: 64)"),
    "--prime-outcome-weight": ("outcome_weight", _number("C"), "of the verifier's advantage (default: 5)"),
    "--prime-process-weight": ("process_weight", _number("C"), "of the process rewards' (default: 5)"),
}
MEGATRON_FIELDS = {
    "grpo_clamp_eps_lower": "clip_low",
    "grpo_clamp_eps_upper": "clip_high",
    "grpo_kl_beta": "kl_beta",
    "grpo_entropy_term_weight": "entropy_weight",
    "rl_inference_logprobs_is_correction": "importance_sampling",
    "rl_importance_sampling_truncation_coef": "importance_cap",
}
FIELDS = MEGATRON_FIELDS | {flag[2:].replace("-", "_"): entry[0] for flag, entry in (GENERAL | REWARD_MODEL).items()}
"""By argument name."""

# Name: (class, defaults by argument name). What a preset leaves out has Megatron's default.
PRESETS: dict[str, tuple[str, dict[str, Any]]] = {
    "grpo": ("GRPO", {}),
    "rloo": ("GRPO", {"rl_advantage": "rloo"}),
    "dr-grpo": ("GRPO", {"rl_advantage": "dr-grpo", "rl_loss_aggregation": "constant", "grpo_kl_beta": 0.0}),
    "dapo": (
        "GRPO",
        {"grpo_clamp_eps_lower": 0.2, "grpo_clamp_eps_upper": 0.28, "grpo_kl_beta": 0.0}
        | {"rl_filter_groups": "accuracy", "rl_overlong_penalty": 1.0},
    ),
    "gspo": (
        "GRPO",
        {"rl_policy_loss": "gspo", "rl_loss_aggregation": "sequence"}
        | {"grpo_clamp_eps_lower": 3e-4, "grpo_clamp_eps_upper": 4e-4},
    ),
    "cispo": ("GRPO", {"rl_policy_loss": "cispo", "grpo_clamp_eps_lower": 1.0, "grpo_clamp_eps_upper": 0.2}),
    "oreal": (
        "OREAL",
        {"grpo_iterations": 1, "grpo_kl_beta": 0.01, "lr_decay_style": "cosine", "oreal_freeze_steps": 10}
        | {"grpo_group_size": 16, "rl_reward_model_lr": 2e-6, "rl_reward_model_weight_decay": 0.01},
    ),
    "prime": (
        "PRIME",
        {"grpo_iterations": 1, "grpo_clamp_eps_lower": 0.2, "grpo_clamp_eps_upper": 0.2, "grpo_kl_beta": 0.0}
        | {"grpo_prompts_per_step": 64, "grpo_group_size": 4, "lr_decay_style": "constant"}
        | {"rl_dual_clip": 3.0, "rl_entropy": "true", "grpo_entropy_term_weight": 0.001}
        | {"rl_oversample_factor": 4.0, "rl_accuracy_bounds": [0.2, 0.8], "rl_filter_cut_off": True}
        | {"rl_reward_model_lr": 1e-6, "rl_reward_model_clip_grad": 10.0},
    ),
}


def options(table: dict[str, tuple[str, dict[str, Any], str]]) -> dict[str, dict[str, Any]]:
    return {flag: parsing | {"help": text} for flag, (_, parsing, text) in table.items()}
