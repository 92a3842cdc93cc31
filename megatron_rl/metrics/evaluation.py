"""Held-out groups to metrics. The result is the same whichever rank sampled a group."""

from dataclasses import dataclass
from statistics import fmean

from megatron_rl.envs.pass_at_k import held_out_scores, interval
from megatron_rl.metrics.rollouts import GroupSummary


@dataclass(frozen=True)
class HeldOut:
    """One environment's results. A response that could not be scored counts as wrong."""

    env_id: str
    prompts: int
    samples: int
    scores: dict[str, float]

    @classmethod
    def by_environment(cls, groups: list[GroupSummary]) -> list["HeldOut"]:
        results = []
        for env_id in dict.fromkeys(group.env_id for group in groups):
            own = [group for group in groups if group.env_id == env_id]
            samples, rewards = len(own[0].lengths), [reward for group in own for reward in group.rewards]
            scores = held_out_scores([group.correct for group in own], samples)
            scores |= {"reward_mean": fmean(rewards)} if rewards else {}
            scores["cut_off_share"] = fmean(group.cut_off / samples for group in own)
            scores["unscored_share"] = 1 - len(rewards) / (samples * len(own))
            results.append(cls(env_id, len(own), samples, scores))
        return results

    @staticmethod
    def ranking(shares: list[float]) -> dict[str, float]:
        """From the reward model's share of rightly ordered pairs, for each prompt with right and wrong answers."""
        mean, name = fmean(shares), "reward_model_accuracy"
        low, high = interval(mean, len(shares))
        return {name: mean, f"{name}_low": low, f"{name}_high": high, "reward_model_prompts": len(shares)}

    @property
    def metrics(self) -> dict[str, float]:
        return {f"eval/{self.env_id}/{name}": value for name, value in self.scores.items()}

    def __str__(self) -> str:
        scores = self.scores
        passes = [
            f"{name} {value:.3f} ({scores[f'{name}_low']:.3f} to {scores[f'{name}_high']:.3f})"
            for name, value in scores.items()
            if f"{name}_low" in scores
        ]
        size = f"{self.prompts} prompts" + (f" × {self.samples}" if self.samples > 1 else "")
        unscored = [f"unscored {share:.0%}"] if (share := scores["unscored_share"]) else []
        return "  ".join([self.env_id, *passes, *unscored, f"cut off {scores['cut_off_share']:.0%}", size])
