"""The record of one failure, and the kinds that there are."""

from dataclasses import dataclass

TITLES = {
    "reward_collapse": "Reward collapse",
    "entropy_collapse": "Entropy collapse",
    "entropy_blow_up": "Entropy blow-up",
    "gradient_spike": "Gradient spike",
    "growing_mismatch": "Growing mismatch",
    "runaway_length": "Runaway length",
    "reward_hacking": "Reward hacking",
    "held_out_decline": "Held-out decline",
    "dead_groups": "Constant groups",
    "failing_tools": "Failing tools",
    "growing_memory": "Growing memory",
    "loss_blow_up": "Loss blow-up",
    "unscored_responses": "Unscored responses",
    "nothing_to_train_on": "Nothing to train on",
    "not_finite": "Values that are not finite",
    # These are only ever notes.
    "falling_reward": "Falling reward",
    "mostly_cut_off": "Mostly cut off",
    "large_mismatch": "Large mismatch",
    "unfinished_step": "Unfinished step",
}


@dataclass(eq=False)
class Finding:
    """A failure; or, without a step, a note on how the run stands at its end."""

    kind: str
    evidence: str
    remedy: str
    where: str = ""
    """An environment or a metric."""
    cause: str = ""
    step: int | None = None
    """The first that shows it."""
    noticed_at: int = 0
    over_at: int | None = None
    good_until: int | None = None
    """The last step whose weights are known to be from before it. None if it was there from the start."""
    shown_at: int = 0
    """The step that shows it best."""
    rollout_batch: int = 0
    """The first step of that step's rollout batch, which names its file."""
    worst_token: tuple[float, float] | None = None
    """At that step, the trainer's and the generator's log-prob where they differ most."""

    @property
    def title(self) -> str:
        return TITLES[self.kind]

    @property
    def span(self) -> str:
        if self.step is None:
            return ""
        return f"from step {self.step:,}" + ("" if self.over_at is None else f", over by step {self.over_at:,}")

    @property
    def heading(self) -> str:
        return " ".join(filter(None, [self.title, self.where and f"({self.where})", self.span]))

    def __str__(self) -> str:
        return " ".join(filter(None, [f"{self.heading}:", self.evidence, self.cause, self.remedy]))

    def lasts_at(self, step: int) -> bool:
        return self.step is not None and self.step <= step and (self.over_at is None or step < self.over_at)
