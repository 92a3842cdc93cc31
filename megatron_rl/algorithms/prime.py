"""PRIME: a language model trained on outcomes gives each token a reward, its log-ratio to a reference."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING, ClassVar, Literal

import numpy as np

from megatron_rl.algorithms.auxiliary import (
    AuxiliaryModel,
    ModelRunner,
    Optimisation,
    Outputs,
    optimizer_flags,
    pair_accuracy,
)
from megatron_rl.algorithms.clipped import Clipped
from megatron_rl.algorithms.flags import FRACTION, NOT_NEGATIVE, POSITIVE, FlagValues, RunPlan, flag
from megatron_rl.algorithms.returns import set_advantages, whitened
from megatron_rl.algorithms.tokens import Responses
from megatron_rl.rollout import Group, Rollout

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class PRIME(Clipped):
    presets: ClassVar[Mapping[str, FlagValues]] = {
        "prime": {
            "grpo_iterations": 1,
            "grpo_prompts_per_step": 64,
            "grpo_group_size": 4,
            "lr_decay_style": "constant",
            "grpo_clamp_eps_lower": 0.2,
            "grpo_clamp_eps_upper": 0.2,
            "grpo_kl_beta": 0.0,
            "rl_dual_clip": 3.0,
            "rl_entropy": "true",
            "grpo_entropy_term_weight": 0.001,
            "rl_oversample_factor": 4.0,
            "rl_accuracy_bounds": [0.2, 0.8],
            "rl_filter_cut_off": True,
            "rl_reward_model_lr": 1e-6,
            "rl_reward_model_clip_grad": 10.0,
        }
    }

    beta: float = flag("--prime-beta B", 0.05, "the scale of process rewards", POSITIVE)
    reference: Literal["frozen", "old"] = flag("--prime-reference", "frozen", "what the reward model is compared with")
    discount: float = flag("--prime-lambda L", 0.0, "a token's reward includes later ones, at this discount", FRACTION)
    uses_ground_truth: bool = flag("--prime-use-gt", False, "make a response's rewards sum to its accuracy first")
    granularity: Literal["token", "whole"] = flag(
        "--prime-granularity", "token", "a reward for each token, or one at the end"
    )
    norm: Literal["batch_norm", "none"] = flag("--prime-norm", "batch_norm", "divide them by the largest return")
    reward_loss: Literal["ce", "dpo", "bon_acc", "bon_rm"] = flag("--prime-loss", "ce", "the reward model's loss")
    update: Literal["none", "before", "after", "reverse"] = flag(
        "--prime-update", "before", "when it learns, relative to scoring"
    )
    reward_batch_size: int = flag("--prime-batch-size N", 64, "responses in one of its steps", POSITIVE)
    outcome_weight: float = flag("--prime-outcome-weight C", 5.0, "of the verifier's advantage", NOT_NEGATIVE)
    process_weight: float = flag("--prime-process-weight C", 5.0, "of the process rewards' advantage", NOT_NEGATIVE)
    optimisation: Optimisation = optimizer_flags("reward_model")

    @property
    def reward_model(self) -> AuxiliaryModel:
        return AuxiliaryModel(
            output="logprobs",
            optimisation=None if self.update == "none" else self.optimisation,
            batch_size=self.reward_batch_size,
            needs_reference=self.reference == "frozen",
        )

    def advantages(self, group: Group) -> list[float]:
        """`prepare` gives each token its own."""
        return [0.0] * len(group.rollouts)

    def keep(self, group: Group, rng: np.random.Generator) -> list[Rollout]:
        judged = [rollout for rollout in group.rollouts if rollout.correct is not None and rollout.loss_tokens]
        return judged if len(judged) > 1 else []

    def prepare(self, groups: list[Group], runner: ModelRunner) -> dict[str, float]:
        self._note_reference(groups, runner)
        report: dict[str, float] = {}
        if self.update != "none":
            if self.reward_loss != "ce":
                before = self._log_ratios(groups, runner.run("reward_model", groups))
                for group, own in zip(groups, before, strict=True):
                    self.note_rivals(group, [ratios.sum() for ratios in own])
            logprobs, report = runner.train(groups, self.reward_model_loss)
        if self.update in ("none", "before"):
            logprobs = runner.run("reward_model", groups)
        ratios = self._log_ratios(groups, logprobs)

        scores = [
            [self.process_rewards(*pair) for pair in zip(own, _accuracies(g), strict=True)]
            for g, own in zip(groups, ratios, strict=True)
        ]
        if self.norm == "batch_norm":
            largest = max(runner.gather([abs(_to_go(own)).max() for group in scores for own in group]), default=0)
            scores = [[own / (largest + 1e-6) for own in group] for group in scores]
        returns = [self.returns(own, _accuracies(group)) for group, own in zip(groups, scores, strict=True)]
        rollouts = [rollout for group in groups for rollout in group.rollouts]
        set_advantages(rollouts, whitened([own for group in returns for own in group], runner))
        return _metrics(groups, ratios, scores, report, runner)

    def note_rivals(self, group: Group, sums: list[float]) -> None:
        """What the pairwise losses need of the rest of the group, from the Q of a pass before the update."""
        accuracies, size = _accuracies(group), len(group.rollouts)
        for member, (rollout, own) in enumerate(zip(group.rollouts, accuracies, strict=True)):
            rivals = [q for q, other in zip(sums, accuracies, strict=True) if other != own]
            rollout.notes |= {
                "rival_q": fmean(rivals) if rivals else 0.0,
                "others_q": [*sums[:member], *sums[member + 1 :]],
                "group_size": size,
                "accuracy_rank": sum(other <= own for other in accuracies) / size,
            }

    def reward_model_loss(self, logprobs: Tensor, responses: Responses) -> Tensor:
        import torch.nn.functional as F

        notes, total = responses.notes, responses.sum(logprobs - responses.token_notes["reference"])
        if self.reward_loss == "ce":
            return F.binary_cross_entropy_with_logits(self.beta * total, notes["accuracy"], reduction="none")
        loss = F.softplus(-(2 * notes["accuracy"] - 1) * self.beta * (total - notes["rival_q"]))
        if self.reward_loss == "dpo":
            return loss
        size, rank = notes["group_size"], notes["accuracy_rank"]
        if self.reward_loss == "bon_rm":  # a response always counts itself, whatever the rounding
            rank = (1 + (notes["others_q"] <= total.detach()[:, None]).sum(dim=1)) / size
        return loss * size * rank ** (size - 1)

    def process_rewards(self, log_ratios: np.ndarray, accuracy: float) -> np.ndarray:
        """p, before normalisation."""
        rewards = self.beta * log_ratios
        if self.granularity == "whole":
            return np.append(np.zeros(len(rewards) - 1), rewards.sum())
        if self.discount:
            if self.uses_ground_truth:
                rewards[-1] = accuracy - rewards[:-1].sum()
            backwards = itertools.accumulate(rewards[::-1].tolist(), lambda later, own: own + self.discount * later)
            rewards = np.array(list(backwards))[::-1]
        return np.append(rewards[:-1], 0.0)

    def returns(self, scores: list[np.ndarray], accuracies: list[float]) -> list[np.ndarray]:
        """Leave-one-out, for the outcome and for the process rewards still to come."""
        size, baseline = len(scores), sum(own.mean() for own in scores)
        return [
            self.outcome_weight * (size * accuracy - sum(accuracies)) / (size - 1)
            + self.process_weight * _to_go((size * own - baseline) / (size - 1))
            for own, accuracy in zip(scores, accuracies, strict=True)
        ]

    def rate(self, groups: list[Group], runner: ModelRunner) -> list[list[float]]:
        self._note_reference(groups, runner)
        return [[own.sum() for own in group] for group in self._log_ratios(groups, runner.run("reward_model", groups))]

    def check_settings(self, run: RunPlan) -> None:
        super().check_settings(run)
        if self.granularity == "whole":
            run.no_effect(["prime_lambda", "prime_use_gt"], "with --prime-granularity whole")
        elif not self.discount:
            run.no_effect(["prime_use_gt"], "with --prime-lambda 0")
        if self.update == "none":
            run.no_effect(["prime_loss"], "with --prime-update none")

    def _note_reference(self, groups: list[Group], runner: ModelRunner) -> None:
        logprobs = runner.run("reference" if self.reference == "frozen" else "policy", groups)
        for group, outputs in zip(groups, logprobs, strict=True):
            for rollout, own, accuracy in zip(group.rollouts, outputs, _accuracies(group), strict=True):
                rollout.token_notes["reference"], rollout.notes["accuracy"] = own, accuracy

    def _log_ratios(self, groups: list[Group], logprobs: Outputs) -> Outputs:
        return [
            [own - rollout.token_notes["reference"] for rollout, own in zip(group.rollouts, outputs, strict=True)]
            for group, outputs in zip(groups, logprobs, strict=True)
        ]


def _accuracies(group: Group) -> list[float]:
    return [float(bool(rollout.correct)) for rollout in group.rollouts]


def _to_go(values: np.ndarray) -> np.ndarray:
    return values[::-1].cumsum()[::-1]


def _metrics(
    groups: list[Group], ratios: Outputs, scores: Outputs, report: dict[str, float], runner: ModelRunner
) -> dict[str, float]:
    mine = [
        ([own.sum() for own in rewards], [own.sum() for own in raw], [bool(r.correct) for r in group.rollouts])
        for group, raw, rewards in zip(groups, ratios, scores, strict=True)
    ]
    if not (everyone := runner.gather(mine)):
        return {}
    rewards, raw, correct = (np.concatenate(column) for column in zip(*everyone, strict=True))
    ordered = [pair_accuracy(own, verdicts, tie=0) for own, _, verdicts in everyone]
    metrics = {("dpo_loss" if name == "loss" else name): value for name, value in report.items()} | {
        "reward": rewards.mean(),
        "raw_reward": raw.mean(),
        "dpo_acc": fmean(0.5 if share is None else share for share in ordered),
        "dpo_acc_abs": np.mean(np.sign(rewards) == 2 * correct - 1),
    }
    return {f"reward_model/{name}": float(value) for name, value in metrics.items()}
