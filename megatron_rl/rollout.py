"""The records that every part shares."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

type Messages = list[dict[str, Any]]
type FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Image:
    """Two are equal if their files are. The last three fields come from the model, and are never stored."""

    digest: str
    data: bytes = field(compare=False, repr=False)
    """An upright RGB picture, as PNG or JPEG."""
    tokens: tuple[int, ...] = field(default=(), compare=False, repr=False)
    """What stands for it in a prompt: placeholders, and the marks around its tiles."""
    placeholder: int = field(default=-1, compare=False, repr=False)
    features: Any = field(default=None, compare=False, repr=False)
    """A tensor in host memory, [placeholders, hidden size]. It travels with the image, to be computed only once."""

    @classmethod
    def of(cls, data: bytes) -> "Image":
        return cls(hashlib.sha256(data).hexdigest(), data)


def image_places(tokens: Sequence[int], images: Sequence[Image]) -> list[int]:
    """Where the images' features go. Any later placeholder was sampled, and is a token like any other."""
    count, placeholder = sum(len(image.features) for image in images), images[0].placeholder
    places = [place for place, token in enumerate(tokens) if token == placeholder][:count]
    assert len(places) == count, "the prompt was made for other images"
    return places


@dataclass(frozen=True)
class Prompt:
    """One dataset row, ready to be answered."""

    env_id: str
    row: int
    """Its place in the dataset, from 0."""
    content: str | Messages
    """The prompt as the dataset holds it."""
    tokens: list[int]
    columns: dict[str, Any]
    """The row's other fields, which reward functions receive."""
    gold: Any = None
    """The right answer. Text, unless the dataset holds a structure there."""
    source: str | None = None
    """The row's `data_source`, by which rewards are routed."""
    skipped: int = 0
    """Over-long rows that were passed over to reach this one."""
    images: tuple[Image, ...] = ()
    """In the order of their places in `tokens`."""
    opening: str = ""
    """The start of the assistant's turn, if `tokens` hold it: a prefill, or reasoning that the template opened."""
    template_variables: dict[str, Any] = field(default_factory=dict)
    """The row's own, such as its `tools`."""


@dataclass(frozen=True)
class Completion:
    """What a generator sampled for one request."""

    id: int
    tokens: list[int]
    logprobs: list[float]
    """After temperature, before top-k and top-p. NaN if the generator cannot give those."""
    finish_reason: FinishReason
    policy_version: int = 0
    routes: np.ndarray | None = None
    """As in `Rollout`."""
    later_versions: tuple[tuple[int, int], ...] = ()
    """`policy_version` sampled the first token. Each pair is (a later token's index, the version from there on)."""


@dataclass
class Rollout:
    """One response to a prompt. The sampled token ids are the truth; the text is for people."""

    prompt_tokens: list[int]
    response_tokens: list[int]
    """Includes the stop token, when one was sampled."""
    reward: float | None = None
    """None if no reward applied or one failed: the rollout then stays out of its group's statistics."""
    loss_mask: list[int] | None = None
    """1 for each response token that carries a loss. None means all of them."""
    logprobs: list[float] | None = None
    """The generator's log-prob of each response token, after temperature and before top-k and top-p."""
    finish_reason: FinishReason | None = None
    correct: bool | None = None
    env_id: str = "default"
    row: int | None = None
    columns: dict[str, Any] = field(default_factory=dict)
    rewards: dict[str, float | None] = field(default_factory=dict)
    """Each reward function's own score."""
    failure: str | None = None
    """Why the episode or one of its rewards failed."""
    advantage: float = 0.0
    """Where each token has its own, their mean."""
    kept: bool = True
    """False if the algorithm's filters left it out of training."""
    policy_versions: list[tuple[int, int]] = field(default_factory=list)
    """Runs of (first response token, training iterations done when it was sampled)."""
    prompt: str | Messages | None = None
    response: str | None = None
    turns: Messages | None = None
    """The response as messages, if the environment took a turn in it."""
    routes: np.ndarray | None = None
    """For router replay, the experts that generation chose: [tokens but the last, expert layers, top-k]."""
    notes: dict[str, float | list[float]] = field(default_factory=dict)
    """What an algorithm's `prepare` leaves for its losses. All rollouts of a collection have the same names."""
    token_notes: dict[str, np.ndarray] = field(default_factory=dict)
    """Likewise, with a number for each loss token. The one named `advantage` replaces the rollout's."""
    old_logprobs: np.ndarray | None = None
    """The trainer's own for each loss token, if the rollout comes from a checkpoint taken inside its collection."""
    images: tuple[Image, ...] = ()
    """The prompt's."""
    logged: dict[str, Any] = field(default_factory=dict)
    """What rewards reported beside their scores."""

    @property
    def sampled_tokens(self) -> int:
        """The response's length, without the environment's turns."""
        return self.loss_tokens if self.turns else len(self.response_tokens)

    @property
    def loss_tokens(self) -> int:
        return len(self.response_tokens) if self.loss_mask is None else sum(self.loss_mask)

    @property
    def final_turn(self) -> str:
        """What the model said last."""
        return (self.turns[-1]["content"] if self.turns else self.response) or ""


@dataclass
class Group:
    """The responses to one prompt, which are compared with one another."""

    index: int
    """Its place in the collection, from 0."""
    rollouts: list[Rollout]
