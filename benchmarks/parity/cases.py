"""Each case: a TRL trainer with its settings, and the flags that docs/porting.md gives for them.

TRL's interpreter imports this too, so it imports nothing of this package.
"""

from dataclasses import dataclass, field
from typing import Any

STEPS, PROMPTS, GROUP, NEW_TOKENS = 4, 4, 4, 12
REWARD_WEIGHTS = {"right": 1.0, "style": 0.5}
# Large steps, so that the ratio leaves its clip range in a second pass.
TRL_COMMON = {"max_steps": STEPS, "learning_rate": 2e-3}
COMMON = f"--train-iters {STEPS} --lr 2e-3 --weight-decay 0"


@dataclass(frozen=True)
class Case:
    settings: dict[str, Any]
    """For TRL's config."""
    flags: str
    trainer: str = "GRPOTrainer"
    """A key of `TRAINERS` in trl_side.py, whose function leaves rollout files or a dataset for this package."""
    mismatch: float = 0.3
    """The std of the noise that is added to the policy's log-probs, to stand for the generator's."""
    rows: str = ""
    """For SFT, the dataset's form."""
    environment: dict[str, Any] = field(default_factory=dict)
    """For SFT, further keys of the environment."""


def grpo(flags: str = "", mismatch: float = 0.3, **settings: Any) -> Case:
    """Two passes over each of two rollout batches, unless the case says otherwise. Later flags win."""
    defaults = "--grpo-clamp-eps-lower 0.2 --grpo-clamp-eps-upper 0.2 --rl-advantage-std sample --grpo-kl-beta 0"
    return preset(f"{defaults} {flags}", mismatch, **settings)


def preset(flags: str, mismatch: float = 0.3, **settings: Any) -> Case:
    sizes = f"--grpo-prompts-per-step {PROMPTS} --grpo-group-size {GROUP} --rl-max-new-tokens {NEW_TOKENS}"
    return Case({"num_iterations": 2} | settings, f"{sizes} {flags}", mismatch=mismatch)


def correction(flags: str, mode: str, low: float | None, high: float) -> Case:
    bounds = {"vllm_importance_sampling_clip_min": low, "vllm_importance_sampling_clip_max": high}
    return grpo(flags, use_vllm=True, vllm_importance_sampling_mode=mode, **bounds)


def sft(rows: str, environment: dict[str, Any] | None = None, **settings: Any) -> Case:
    flags = f"--rl-algorithm sft --grpo-prompts-per-step {PROMPTS}"
    return Case(settings, flags, "SFTTrainer", rows=rows, environment=environment or {})


def distill(trainer: str, flags: str, **settings: Any) -> Case:
    sizes = f"--grpo-prompts-per-step {PROMPTS} --grpo-group-size 1"
    return Case(settings, f"--rl-algorithm distill --rl-teacher-model {{teacher}} {sizes} {flags}", trainer)


BASELINE = "dapo loss"
CASES = {
    BASELINE: grpo(),
    "grpo loss": grpo("--rl-loss-aggregation sequence", loss_type="grpo"),
    "Dr. GRPO": grpo(
        "--rl-loss-aggregation constant --rl-advantage dr-grpo", loss_type="dr_grpo", scale_rewards="none"
    ),
    "clip higher": grpo("--grpo-clamp-eps-upper 0.5", epsilon_high=0.5),
    "dual clip": grpo("--rl-dual-clip 1.25", delta=1.25),
    "GSPO": grpo("--rl-policy-loss gspo", importance_sampling_level="sequence"),
    "CISPO": grpo("--rl-policy-loss cispo --grpo-clamp-eps-lower 1", loss_type="cispo", epsilon_high=1.2),
    "k3": grpo("--grpo-kl-beta 0.5", beta=0.5, use_bias_correction_kl=False),
    "entropy": grpo("--grpo-entropy-term-weight 0.5 --rl-entropy true", entropy_coef=0.5),
    "cut-off responses": grpo("--rl-mask-cut-off", mask_truncated_completions=True),
    "SAPO": preset("--rl-algorithm sapo --rl-advantage-std sample", loss_type="sapo"),
    "SAPO's temperatures": preset(
        "--rl-algorithm sapo --rl-advantage-std sample --sapo-temperature-positive 2 --sapo-temperature-negative 4",
        loss_type="sapo",
        sapo_temperature_pos=2,
        sapo_temperature_neg=4,
    ),
    "GDPO": grpo("--rl-algorithm gdpo", multi_objective_aggregation="normalize_then_sum"),
    "batch scaling": grpo("--rl-batch-scaling rewards", scale_rewards="batch"),
    "TRL's ScaleRL": preset(
        "--rl-algorithm scalerl --rl-loss-aggregation token --no-rl-drop-constant-groups",
        loss_type="cispo",
        epsilon_high=5,
        scale_rewards="batch",
    ),
    "simple-grpo": preset(
        "--rl-algorithm simple-grpo --rl-advantage-std sample",
        mismatch=0,
        loss_type="grpo",
        beta=0.04,
        num_iterations=1,
    ),
    "token, truncated": correction("--rl-correction token:truncate:0.8:1.3", "token_truncate", 0.8, 1.3),
    "token, masked": correction("--rl-correction token:mask:0.8:1.3", "token_mask", 0.8, 1.3),
    "token, capped": correction(
        "--rl-inference-logprobs-is-correction --rl-importance-sampling-truncation-coef 1.3",
        "token_truncate",
        None,
        1.3,
    ),
    "sequence, truncated": correction("--rl-correction sequence:truncate:0.5:2", "sequence_truncate", 0.5, 2),
    "sequence, masked": grpo("--rl-correction sequence-mask", mismatch=0.5, use_vllm=True),
    "DeepSeek's mask": grpo("--rl-off-policy-mask 0.05", off_policy_mask_threshold=0.05),
    "SFT on messages": sft("messages", assistant_only_loss=True),
    "SFT on completions": sft("completions"),
    "SFT on plain text": sft("text", {"raw_prompts": True}),
    "distillation, full": distill("DistillationTrainer", "--rl-distill-loss full", beta=1),
    "distillation, sampled": distill("IWOPDTrainer", "--rl-distill-loss sampled", iw_opd_gamma=0),
}
