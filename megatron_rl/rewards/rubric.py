"""An environment's rewards: which of them apply to a row, and how their scores combine."""

import dataclasses
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from megatron_rl.errors import UserError, suggestion
from megatron_rl.rewards.classifier import Classifier
from megatron_rl.rewards.reward import RESERVED_ARGUMENTS, Reward
from megatron_rl.rewards.verdict import Failure, Score, Verdict
from megatron_rl.rollout import EPISODE, TURN_REWARDS, Rollout

_GOLD_COLUMNS = (
    *("answer", "answers", "gold", "gold_answer", "gold_answers", "expected_answer", "solution", "solutions"),
    *("ground_truth", "ground_truths", "reward_model", "target", "label"),
)


@dataclass(frozen=True)
class Rubric:
    rewards: dict[str, Reward]
    routes: dict[str, list[str]]
    """Rewards' names by `data_source`; `*` stands for any other source."""
    gold_columns: Collection[str] = ()
    """A reward that takes one of these can know the right answer."""

    @classmethod
    def of(
        cls,
        entries: Sequence[str | dict[str, object]],
        folder: Path,
        weights: Sequence[float] | None = None,
        routes: dict[str, list[str]] | None = None,
        answer_column: str | None = None,
    ) -> "Rubric":
        rewards = [Reward.of(entry, folder) for entry in entries]
        if weights is not None:
            if len(weights) != len(rewards):
                raise UserError(f"{len(weights)} reward_weights for {len(rewards)} rewards; give one for each")
            if any(isinstance(entry, dict) and "weight" in entry for entry in entries):
                raise UserError("a reward has a weight of its own beside reward_weights; keep one of the two")
            rewards = [dataclasses.replace(each, weight=weight) for each, weight in zip(rewards, weights, strict=True)]
        by_name: dict[str, Reward] = {}
        for reward in rewards:
            if by_name.setdefault(reward.name, reward) is not reward or reward.name == EPISODE:
                raise UserError(f"the name {reward.name} is taken; write {{function: …, name: another}}")
        if unknown := [name for names in (routes or {}).values() for name in names if name not in by_name]:
            raise UserError(f"routes names the unknown reward {unknown[0]!r}; {suggestion(unknown[0], by_name)}")
        own = [answer_column.partition(".")[0].strip().casefold()] if answer_column else []
        return cls(by_name, routes or {}, (*_GOLD_COLUMNS, *own))

    @property
    def classifiers(self) -> list[Classifier]:
        return [reward.classifier for reward in self.rewards.values() if reward.classifier is not None]

    def route(self, source: str | None) -> list[Reward]:
        """The source's own rewards in their order, then those that no route names. None at all if it has no route."""
        if not self.routes:
            return list(self.rewards.values())
        own = self.routes.get(source or "*", self.routes.get("*"))
        if own is None:
            return []
        routed = {name for names in self.routes.values() for name in names}
        return [self.rewards[name] for name in dict.fromkeys([*own, *(n for n in self.rewards if n not in routed)])]

    def combine(self, rollout: Rollout, scores: dict[str, Score | Failure]) -> None:
        """Set the reward to the weighted sum of the scores that apply, or to None if one of them failed."""
        values = {name: s.score if isinstance(s, Verdict) else s for name, s in scores.items()}
        rollout.rewards = {name: None if isinstance(value, Failure) else value for name, value in values.items()}
        rollout.reward = rollout.correct = None
        for name, score in scores.items():
            if isinstance(score, Failure):
                rollout.failure = f"{name if name == EPISODE else f'reward {name}'} {score.cause}"
                return
        weights = {EPISODE: 1.0} | {name: reward.weight for name, reward in self.rewards.items()}
        rollout.reward_weights = {name: weights[name] for name in scores if weights[name] != 1}
        terms = {name: weights[name] * value for name, value in rollout.rewards.items() if value is not None}
        if rollout.turn_rewards:
            rollout.rewards[TURN_REWARDS] = terms[TURN_REWARDS] = math.fsum(rollout.turn_rewards)
        if terms:
            rollout.reward = math.fsum(terms.values())
            rollout.correct = self._correct(scores)

    def describe_verifiers(self) -> str:
        """What makes a response correct. Call it only if there are rewards."""
        rules = (
            " and ".join(f"{each.name} is above {each.correct_above:g}" for each in deciders)
            if len(deciders) > 1 or deciders[0].role != "verifier" or deciders[0].correct_above
            else f"{deciders[0].name} says so"
            for deciders in self._deciders_by_route()
        )
        return "if " + ", or by route if ".join(dict.fromkeys(rules))

    def decides(self, reward: Reward) -> bool:
        """Whether it decides what is correct on some route."""
        return any(reward in deciders for deciders in self._deciders_by_route())

    def shows_gold_to(self, reward: Reward) -> bool:
        """Whether its role or its code says that it gets the right answer, by a parameter or through `**kwargs`."""
        looks_it_up = any(name.casefold() in self.gold_columns for name in reward.keywords_looked_up())
        return reward.role == "verifier" or bool(reward.verl_arguments) or self._sees_gold(reward) or looks_it_up

    def doubt(self) -> str | None:
        """A warning, if nothing tells which of several rewards checks the answer."""
        for deciders in self._deciders_by_route():
            if len(deciders) > 1 and deciders[0].role == "plain":
                return (
                    f"nothing tells which of the rewards {', '.join(each.name for each in deciders)} checks the "
                    "answer, so a response is correct only if all of them are positive; set verifier: true on that one"
                )
        return None

    def _deciders_by_route(self) -> list[list[Reward]]:
        routes = filter(None, map(self.route, self.routes or [None]))
        return [[each for each in route if each.may_give_verdicts][:1] or self._deciders(route) for route in routes]

    def _deciders(self, rewards: list[Reward]) -> list[Reward]:
        """Of the rewards that are there: the first verifier; else those that take the gold answer; else any."""
        plain = [each for each in rewards if each.role == "plain"]
        plain = [each for each in plain if each.weight >= 0] or plain  # a penalty checks no answer
        return (
            [each for each in rewards if each.role == "verifier"][:1]
            or [*filter(self._sees_gold, plain)]
            or plain
            or rewards
        )

    def _sees_gold(self, reward: Reward) -> bool:
        return any(
            name.casefold() in self.gold_columns for name in reward.signature.parameters.keys() - reward.options.keys()
        )

    def _correct(self, scores: dict[str, Score | Failure]) -> bool | None:
        """Scores are never added up for this, or a bonus would make a wrong answer correct."""
        given = {name: score for name, score in scores.items() if score is not None}
        for name, score in given.items():
            role = self.rewards[name].role if name != EPISODE else "plain"
            if role == "verifier" or (isinstance(score, Verdict) and role != "shaping"):
                return score.correct if isinstance(score, Verdict) else self.rewards[name].accepts(score)
        routed = [self.rewards[name] for name in scores if name != EPISODE]
        applied = [each for each in routed if each.name in given]
        if EPISODE in scores or any(each.role != "shaping" for each in routed):
            applied = [each for each in applied if each.role != "shaping"]
        if any(each.role == "verifier" or self._sees_gold(each) for each in self._deciders(routed)):
            # Where those abstain, a function that sees only the response cannot know better.
            applied = [each for each in applied if self._sees_gold(each) or set(each.needs) - set(RESERVED_ARGUMENTS)]
        deciders = self._deciders(applied)
        # A penalty's weight turns its sense round.
        verdicts = [each.accepts(_signed(given[each.name], each.weight)) for each in deciders]
        if isinstance(own := given.get(EPISODE), float) and not any(map(self._sees_gold, deciders)):
            verdicts.append(own > 0)
        return all(verdicts) if verdicts else None


def _signed(score: Score | Failure, weight: float) -> Score | Failure:
    return -score if isinstance(score, float) and weight < 0 else score
