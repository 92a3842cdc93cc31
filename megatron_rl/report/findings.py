"""The usual failures. Each is judged on the run's last rollout batches, so one that is over raises no alarm."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean, median

from megatron_rl.report.history import History

_CONSTANT, _CUT_OFF, _UNSCORED, _FAILED = 0.8, 0.5, 0.5, 0.1
_SOLVED = 0.9
_MISMATCH_GROWTH, _MISMATCH_FLOOR, _MISMATCH_HIGH = 3, 0.02, 0.2
_ENTROPY_FALL, _ENTROPY_FLOOR = 10, 0.1
_SHORTEST_TREND = 3


@dataclass(frozen=True)
class Finding:
    title: str
    evidence: str
    remedy: str
    where: str = ""
    """An environment or a metric. It alone holds users' text."""

    def __str__(self) -> str:
        return f"{self.title}{self.where and f' ({self.where})'}: {self.evidence} {self.remedy}"


def findings(history: History, last_sampled: int = 0) -> list[Finding]:
    overall = list(_outcomes(history, "rl/"))
    # One broken environment can hide in the mean of several.
    hidden = [
        finding
        for env_id in history.environments
        for finding in _outcomes(history, f"env/{env_id}/", env_id)
        if finding.title not in {each.title for each in overall}
    ]
    ending = [*_not_finite(history), *_untrained(history, last_sampled)]
    return [*ending, *overall, *hidden, *_mismatch(history), *_entropy(history)]


def _lately(history: History) -> str:
    return "in the last rollout batch" if history.window == 1 else f"in the last {history.window} rollout batches"


def _not_finite(history: History) -> Iterator[Finding]:
    broken = {name: curve.first_not_finite[0] for name, curve in history.curves.items() if curve.first_not_finite}
    if broken:
        first, count = min(broken.values()), history.not_finite_steps
        yield Finding(
            "Values that are not finite",
            f"NaN or infinity at step {first:,}" + (f", and at {count - 1:,} more." if count > 1 else "."),
            "Branch from an earlier checkpoint with --load and --ckpt-step, at a lower --lr.",
            ", ".join([name for name, step in broken.items() if step == first][:3]),
        )


def _untrained(history: History, last_sampled: int) -> Iterator[Finding]:
    """Failing rewards and a loss of NaN end a run before it writes that step's metrics."""
    if last_sampled > max(history.steps, default=0):
        yield Finding(
            "Unfinished step",
            f"Step {last_sampled:,} has responses but no metrics, and their advantages may not be computed.",
            "If the run is not still going, the end of logs/rank_0.log says why it stopped.",
        )


def _outcomes(history: History, prefix: str, where: str = "") -> Iterator[Finding]:
    constant, cut_off, unscored, failed, correct = (
        fmean(history.late(f"{prefix}{name}_share") or [0])
        for name in ("constant_group", "cut_off", "unscored", "failed", "correct")
    )
    lately = _lately(history)
    is_scored = history.is_meant_to_be_scored(prefix)
    if failed >= _FAILED or (is_scored and unscored > _UNSCORED):
        evidence = f"{unscored:.0%} of responses had no reward {lately}, and {failed:.0%} failed."
        remedy = "Try the rewards with megatron-rl score --details; a lower --rl-max-failed-share stops such a run."
        yield Finding("Unscored responses", evidence, remedy, where)
    has_rewards = is_scored and unscored <= _UNSCORED  # a group with no rewards counts as constant
    if has_rewards and constant >= _CONSTANT:
        evidence = f"{constant:.0%} of groups had equal rewards {lately}; {correct:.0%} of responses were right."
        remedy = "Raise --grpo-group-size or --rl-default-temperature, or resample with --rl-filter-groups reward."
        if correct >= _SOLVED:
            remedy = "The prompts are too easy now: use harder ones, or resample with --rl-filter-groups reward."
        elif correct <= 1 - _SOLVED:
            remedy = "Try the rewards with megatron-rl check; then use easier prompts, or raise --grpo-group-size."
        yield Finding("Constant groups", evidence, remedy, where)
    elif has_rewards and (kept := history.late(f"{prefix}kept_share")) and not any(kept):
        evidence = f"The filter kept no response {lately}; {correct:.0%} were right."
        yield Finding("Nothing to train on", evidence, "Use prompts that it solves some of the time.", where)
    if cut_off > _CUT_OFF:
        evidence = f"{cut_off:.0%} of responses hit the length limit {lately}."
        remedy = "Raise --rl-max-new-tokens and --inference-max-seq-length, or add --rl-overlong-penalty."
        if not is_scored:
            remedy = "Raise --rl-max-new-tokens and --inference-max-seq-length."
        if max(history.late(f"{prefix}turns_mean"), default=1) > 1:
            evidence = f"{cut_off:.0%} of episodes ran out of tokens or turns {lately}."
            remedy += " For more turns, raise the environment's max_turns."
        yield Finding("Mostly cut off", evidence, remedy, where)


def _mismatch(history: History) -> Iterator[Finding]:
    """Medians, since under a generation lag single rollout batches swing between fresh and stale."""
    early, late = history.early("rl/logprob_mismatch_mean"), history.late("rl/logprob_mismatch_mean")
    if not late:
        return
    is_stale = any(history.late("rl/staleness_max"))
    remedy = "Weight tokens with --rl-inference-logprobs-is-correction and lower --lr"
    remedy += " or --rl-generation-lag." if is_stale else "; megatron-rl preflight tests the sampler."
    now = median(late)
    gap = f"Trainer and generator differ by {now:.2g} in a token's log-prob {_lately(history)}"
    has_trend = min(len(early), len(late)) >= _SHORTEST_TREND
    if has_trend and now >= max(_MISMATCH_GROWTH * median(early), _MISMATCH_FLOOR):
        yield Finding("Growing mismatch", f"{gap}, up from {median(early):.2g}.", remedy)
    elif now >= _MISMATCH_HIGH:
        yield Finding("Large mismatch", f"{gap}.", remedy)


def _entropy(history: History) -> Iterator[Finding]:
    """Entropy falls in every run that learns. It has collapsed only if next to none is left for an unsolved task."""
    early, late, correct = history.early("rl/entropy"), history.late("rl/entropy"), history.late("rl/correct_share")
    if min(len(early), len(late), len(correct)) < _SHORTEST_TREND or not history.is_meant_to_be_scored("rl/"):
        return
    before, now = median(early), median(late)
    if now < min(before / _ENTROPY_FALL, _ENTROPY_FLOOR) and fmean(correct) < _SOLVED:
        yield Finding(
            "Entropy collapse",
            f"Entropy fell from {before:.2g} to {now:.2g}, with only {fmean(correct):.0%} of responses right.",
            "Lower --lr, or raise --grpo-kl-beta or --grpo-entropy-term-weight.",
        )
