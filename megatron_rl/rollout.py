"""The records that every part shares.

An environment gives a `Prompt`, and a generator answers each model call with a `Completion`. Those make up a
`Rollout`, which rewards score. An algorithm compares the rollouts of a `Group`. `rollout_json.py` stores them, and
`calls.py` turns calls into a rollout's tree of tokens, and back.
"""

import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

type Messages = list[dict[str, Any]]
"""A chat as transformers' templates take it: each message has a `role` and a `content`."""
type Row = dict[str, Any]
"""A dataset's row: its values by column."""
type FinishReason = Literal["stop", "length"]
"""Whether sampling ended at a stop token or stop word, or was cut off at a limit."""

EPISODE = "episode"
"""Among a rollout's `rewards`, the name of the score that an episode itself returns."""
TURN_REWARDS = "turn_rewards"
"""Among a rollout's `rewards`, the name of the sum of those that an episode gave its turns."""


@dataclass(frozen=True)
class Grid:
    """How an image's placeholders lie, row by row, for a model whose RoPE has three axes of position."""

    rows: int
    columns: int
    axes: tuple[int, ...]
    """For each of RoPE's frequencies, the axis that turns it: 0 for time, 1 for the row and 2 for the column."""


@dataclass(frozen=True)
class Image:
    """An image in a prompt. Two are equal if their files are.

    `tokens`, `placeholder`, `features` and `grid` come from the model, and are never stored.
    """

    digest: str
    """The SHA-256 of `data`."""
    data: bytes = field(compare=False, repr=False)
    """An upright RGB picture, as PNG or JPEG."""
    tokens: tuple[int, ...] = field(default=(), compare=False, repr=False)
    """The tokens that stand for the image in a prompt: placeholders, and the marks around its tiles."""
    placeholder: int = field(default=-1, compare=False, repr=False)
    """The id of the token whose embeddings `features` replace."""
    features: Any = field(default=None, compare=False, repr=False)
    """The vision encoder's output, kept to be computed only once: a host tensor of [placeholders, hidden size].

    If it is [placeholders, 1 + layers, hidden size], the further ones are added to the outputs of the first layers.
    """
    grid: Grid | None = field(default=None, compare=False, repr=False)
    """None if its tokens take positions as text does."""

    @classmethod
    def of(cls, data: bytes) -> "Image":
        return cls(hashlib.sha256(data).hexdigest(), data)


def image_places(tokens: Sequence[int], images: Sequence[Image]) -> list[int]:
    """The positions in `tokens` that take the images' features. A later placeholder was sampled, and takes none."""
    count, placeholder = sum(len(image.features) for image in images), images[0].placeholder
    places = [place for place, token in enumerate(tokens) if token == placeholder][:count]
    assert len(places) == count, "the prompt was made for other images"
    return places


@dataclass(frozen=True)
class Prompt:
    """One dataset row, ready to be answered."""

    env_id: str
    row: int
    """The row's number in the dataset, from 0."""
    content: str | Messages
    """The prompt as the dataset holds it."""
    tokens: list[int]
    columns: Row
    """The row's columns apart from the prompt and its images, which reward functions receive."""
    gold: Any = None
    """The right answer. Text, unless the dataset holds a structure there."""
    source: str | None = None
    """The row's `data_source`, by which rewards are routed."""
    skipped: int = 0
    """How many over-long rows were passed over to reach this prompt."""
    images: tuple[Image, ...] = ()
    """The prompt's images, in the order of their placeholders in `tokens`."""
    opening: str = ""
    """The start of the assistant's turn, if `tokens` hold it: a prefill, or reasoning that the template opened."""
    template_variables: dict[str, object] = field(default_factory=dict)
    """What the row gives the chat template beside its messages, such as `tools`."""


@dataclass(frozen=True, eq=False)
class SamplingMask:
    """For each of some tokens, the set that it was drawn from: the ids that top-k and top-p left."""

    sizes: np.ndarray
    """Of each token's set. 0 if it has none: its log-prob is then over the whole vocabulary."""
    ids: np.ndarray
    """The sets, end to end."""

    @classmethod
    def of(cls, sets: Sequence[Sequence[int]]) -> "SamplingMask":
        return cls(np.fromiter(map(len, sets), np.int32), np.fromiter(itertools.chain.from_iterable(sets), np.int32))

    @classmethod
    def absent(cls, tokens: int) -> "SamplingMask":
        return cls(np.zeros(tokens, np.int32), np.empty(0, np.int32))

    @classmethod
    def joined(cls, parts: Sequence["SamplingMask"]) -> "SamplingMask":
        return cls(np.concatenate([part.sizes for part in parts]), np.concatenate([part.ids for part in parts]))

    def between(self, start: int, stop: int) -> "SamplingMask":
        sizes, first = self.sizes[start:stop], self.sizes[:start].sum()
        return SamplingMask(sizes, self.ids[first : first + sizes.sum()])

    def where(self, chosen: np.ndarray) -> "SamplingMask":
        """`chosen` has a bool for each token."""
        return self if chosen.all() else SamplingMask(self.sizes[chosen], self.ids[chosen.repeat(self.sizes)])

    def first_outside(self, tokens: Sequence[int]) -> int | None:
        """The index of the first of these tokens that has a set, and is not in it."""
        is_outside = self.sizes > 0
        hits = np.flatnonzero(self.ids == np.repeat(tokens, self.sizes))
        is_outside[self.sizes.cumsum().searchsorted(hits, side="right")] = False
        return int(is_outside.argmax()) if is_outside.any() else None

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, SamplingMask)
            and np.array_equal(self.sizes, other.sizes)
            and np.array_equal(self.ids, other.ids)
        )


@dataclass(frozen=True)
class Completion:
    """What a generator sampled for one request."""

    id: int
    """The id of the request."""
    tokens: list[int]
    logprobs: list[float]
    """Each token's log-prob, after temperature and before top-k and top-p. NaN if the generator cannot give it."""
    finish_reason: FinishReason
    policy_version: int = 0
    """The training iterations that were done when the first token was sampled."""
    routes: np.ndarray | None = None
    """For router replay, the experts chosen: [prompt and response tokens but the last, expert layers, top-k]."""
    later_versions: tuple[tuple[int, int], ...] = ()
    """If the weights changed during sampling: pairs of (a token's index, the policy version from there on)."""
    sampling_mask: SamplingMask | None = None
    """If the request asked for it, each token's set. `logprobs` are then within those."""

    @property
    def versions(self) -> list[int]:
        """Those of the policy that sampled any of its tokens."""
        return [self.policy_version, *(version for _, version in self.later_versions)]


@dataclass
class Rollout:
    """One response to a prompt, made of one or more model calls. The token ids are the truth; the text is for people.

    Prompt and response together hold each token of the calls once. A token follows the one before it, except at
    `forks`. A token's *place* is its index in `prompt_tokens + response_tokens`.
    """

    prompt_tokens: list[int]
    response_tokens: list[int]
    """All tokens after the prompt: the environment's turns too, and the stop token if one was sampled."""
    reward: float | None = None
    """The weighted sum of `rewards`. None if none applied or one failed: the group's statistics then leave it out."""
    loss_mask: list[int] | None = None
    """1 for each response token that carries a loss. None means all of them."""
    logprobs: list[float] | None = None
    """The generator's log-prob of each response token, after temperature and before top-k and top-p."""
    finish_reason: FinishReason | None = None
    correct: bool | None = None
    """Whether the answer is right. pass@k and accuracy filters read this, and not `reward`."""
    env_id: str = "default"
    row: int | None = None
    """The number of the prompt's row in its dataset, from 0."""
    columns: Row = field(default_factory=dict)
    """The dataset row's columns apart from the prompt and its images."""
    rewards: dict[str, float | None] = field(default_factory=dict)
    """Each reward function's own score, by its name."""
    failure: str | None = None
    """Why the episode or one of its rewards failed."""
    advantage: float = 0.0
    """The rollout's advantage. If each token has its own, this is their mean."""
    kept: bool = True
    """False if the algorithm's filters left the rollout out of training."""
    policy_versions: list[tuple[int, int]] = field(default_factory=list)
    """Pairs of (a response token's index, the training iterations done when sampling reached it)."""
    prompt: str | Messages | None = None
    response: str | None = None
    turns: Messages | None = None
    """The response as messages, if the environment took a turn in it."""
    routes: np.ndarray | None = None
    """For router replay, the experts chosen: [prompt and response tokens but the last, expert layers, top-k]."""
    notes: dict[str, float | list[float]] = field(default_factory=dict)
    """Numbers that an algorithm's `prepare` leaves for its losses. The names are the same across a rollout batch."""
    token_notes: dict[str, np.ndarray] = field(default_factory=dict)
    """Arrays that `prepare` leaves, with a number for each loss token. One named `advantage` replaces `advantage`."""
    old_logprobs: np.ndarray | None = None
    """The trainer's log-prob of each loss token before any update. Set by a checkpoint, or for KL in the reward."""
    images: tuple[Image, ...] = ()
    """The prompt's images."""
    logged: dict[str, float | str | None] = field(default_factory=dict)
    """What rewards reported beside their scores."""
    forks: list[tuple[int, int]] = field(default_factory=list)
    """Pairs of (a response token's index, the place of the token that it follows, or -1 if it starts a sequence)."""
    call_spans: list[tuple[int, int]] = field(default_factory=list)
    """The (start, stop) of what each call sampled in `response_tokens`. Empty if that is all of them."""
    turn_rewards: list[float] = field(default_factory=list)
    """A reward for each call, if the episode gave any. Their sum is part of `reward`."""
    reward_weights: dict[str, float] = field(default_factory=dict)
    """The weights of those among `rewards` whose weight is not 1."""
    sampling_mask: SamplingMask | None = None
    """With `--rl-keep-sampling-mask`, each response token's set. All its log-probs are then within that set."""

    @property
    def sampled_tokens(self) -> int:
        """The response's length, without the environment's turns."""
        return self.loss_tokens if self.turns or self.call_spans else len(self.response_tokens)

    @property
    def loss_tokens(self) -> int:
        """How many response tokens carry a loss."""
        return len(self.response_tokens) if self.loss_mask is None else sum(self.loss_mask)

    @property
    def final_turn(self) -> str:
        """The text of the model's last turn."""
        return (self.turns[-1]["content"] if self.turns else self.response) or ""


@dataclass
class Group:
    """The responses to one prompt, which are compared with one another."""

    index: int
    """The group's place in its rollout batch, from 0."""
    rollouts: list[Rollout]
