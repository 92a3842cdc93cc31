"""`Agent`: an environment. A subclass says where its prompts come from, and may write its own episode."""

import inspect
import re
import typing
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from megatron_rl.digests import digest
from megatron_rl.envs.conversation import ChatStyle
from megatron_rl.envs.episode import Budget, Episode, OpenSession, Sampler
from megatron_rl.envs.images import marked, read_images
from megatron_rl.envs.layouts import Layout, as_text
from megatron_rl.envs.prompting import Prompting, Tokenizer
from megatron_rl.envs.tool_calls import named_format
from megatron_rl.envs.tools import Toolbox, ToolKeys
from megatron_rl.errors import UserError, located
from megatron_rl.keys import parameter_kinds
from megatron_rl.rewards.rubric import Rubric
from megatron_rl.rewards.verdict import Score
from megatron_rl.rollout import Messages, Prompt

_PROMPTS_FOR_A_FINGERPRINT = 8


@dataclass(frozen=True)
class Context:
    """What a command brings to its environments."""

    tokenizer: Tokenizer | None
    """None when only the data is being checked."""
    max_length: int
    """The limit on prompt and response together."""
    warn: Callable[[str], None]


class Agent:
    """Every annotated class attribute, a subclass's too, is a key of `agent_args`. docs/environments.md lists them."""

    env_id: str = ""
    rewards: list[str | dict[str, object]] | None = None
    reward_weights: list[float] | None = None
    routes: dict[str, list[str]] | None = None
    system_prompt: str | None = None
    instruction: str | None = None
    raw_prompts: bool = False
    chat_template: str | None = None
    chat_template_kwargs: dict[str, object] | None = None
    stop: list[str] | None = None
    max_turns: int | None = None
    episode_timeout: float = 300.0
    cut_off_reward: float | None = None
    max_k: int = 1
    replay_calls: bool | None = None
    _own_attributes: tuple[str, ...] = ("folder", "context", "rubric", "prompting")
    # Mangled names, since a user's subclass may well have a `_toolbox`.
    __tool_keys = ToolKeys()
    __toolbox: Toolbox | None = None

    def __init__(self, **keys: Any) -> None:
        self.__tool_keys = ToolKeys(**{name: keys.pop(name) for name in self._tool_kinds() if name in keys})
        vars(self).update(keys)

    def train_prompt(self, position: int, seed: int) -> Prompt:
        """The prompt at this place in the endless training order; always the same for the same seed."""
        raise UserError(f"{type(self).__name__} has no prompts; define train_prompt, or subclass DatasetAgent")

    def epoch_order(self, epoch: int, seed: int) -> ArrayLike | None:
        """The `row` of each prompt that `train_prompt` gives in this epoch. None if epochs differ in their rows."""
        return None

    def eval_prompts(self, limit: int) -> list[Prompt]:
        """The held-out prompts, at most `limit`; empty if there are none."""
        return []

    async def episode(self, episode: Episode) -> Score:
        """Produce one rollout. A score that it returns is added to those of the rewards."""
        if self.__toolbox is not None:
            return await self.__toolbox.play(episode, scores_when_cut_off=self.cut_off_reward is None)
        await episode.generate()
        return None

    def prompt(
        self, content: str | Messages, gold: object = None, row: int = 0, images: object = None, **columns: Any
    ) -> Prompt:
        """For `train_prompt` and `eval_prompts` to build their results with. `images` is like a dataset's cell."""
        with located(f"{self.env_id} row {row + 1}"):
            shown = self.prompting.place(read_images(images, self.folder))
            content = marked(content, len(shown)) if shown else content
            variables = Layout.of([columns]).variables(columns)
        if (encoded := self.prompting.with_variables(variables).encode(content, shown)) is None:
            raise UserError(f"a prompt of {self.env_id} leaves no room to answer; raise --seq-length")
        (tokens, opening), source = encoded, columns.get("data_source")
        return Prompt(self.env_id, row, content, tokens, columns, as_text(gold), source, 0, shown, opening, variables)

    @classmethod
    def keys(cls) -> dict[str, object]:
        return cls._own_kinds() | cls._tool_kinds()

    @classmethod
    def _tool_kinds(cls) -> dict[str, object]:
        """These are no attributes, so that a subclass with `tools` or `history` of its own keeps them."""
        own = cls._own_kinds()
        return {name: kind for name, kind in typing.get_type_hints(ToolKeys).items() if name not in own}

    @classmethod
    def _own_kinds(cls) -> dict[str, object]:
        kinds = {name: kind for name, kind in typing.get_type_hints(cls).items() if not name.startswith("_")}
        for base in cls.__mro__[:-1]:
            kinds = parameter_kinds(base.__init__) | kinds  # type: ignore[misc]
        for name in kinds:
            if name in cls._own_attributes or any(inspect.isroutine(vars(base).get(name)) for base in cls.__mro__):
                raise UserError(f"{cls.__name__} has a key {name}, a name that its base class uses; rename it")
        return kinds

    @property
    def is_one_turn(self) -> bool:
        return type(self).episode is Agent.episode and self.__toolbox is None

    @property
    def replays_calls(self) -> bool:
        """Whether a restart plays an episode again from its recorded model calls, for which its tools run again."""
        return self.is_one_turn if self.replay_calls is None else self.replay_calls

    def can_be_scored(self) -> bool:
        """Whether a reward, the episode or a tool can give a rollout a score."""
        return bool(self.rewards) or Agent.may_score_itself(self)

    def may_score_itself(self) -> bool:
        """Whether the episode or a tool can give a rollout a score, without any reward."""
        own_episode = type(self).episode is not Agent.episode
        return own_episode or (self.__toolbox is not None and self.__toolbox.may_score)

    def budget(self, tokens: int) -> Budget:
        if self.is_one_turn:
            return Budget(tokens)
        # An episode that gives the only score cannot return it once it is cut off.
        score = 0.0 if self.cut_off_reward is None and not self.rewards else self.cut_off_reward
        return Budget(tokens, self.max_turns, self.episode_timeout, score)

    def configure(self, folder: Path) -> None:
        """Check the keys and find the rewards, without touching any data. `folder` holds the environment file."""
        self.folder = folder
        self.env_id = self.env_id or type(self).__name__.removesuffix("Agent").lower()
        for key in ("max_turns", "episode_timeout", "max_k"):
            if getattr(self, key) is not None and getattr(self, key) <= 0:
                raise UserError(f"{key} must be positive")
        if re.search("[\a\b\f\v]", f"{self.system_prompt}{self.instruction}"):
            raise UserError("in double quotes, YAML reads \\boxed and \\frac as control characters; use single quotes")
        if "" in (self.stop or ()):
            raise UserError("a stop word is empty; remove it")
        self.__toolbox = Toolbox.of(self.__tool_keys, folder)
        if self.__toolbox and not self._plays_the_base_episode():
            raise UserError(
                f"{type(self).__name__} has an episode of its own, which would not run these tools; "
                "remove tools and environment_factory, or await super().episode(episode) in it"
            )
        answer_column = getattr(self, "answer_column", None)
        self.rubric = Rubric.of(self.rewards or [], folder, self.reward_weights, self.routes, answer_column)

    def open(self, context: Context, trains: bool) -> None:
        """Get ready to give prompts. `trains` is false for an entry that is only evaluated."""
        self.context = context
        self.prompting = Prompting(
            context.tokenizer,
            context.max_length,
            self.raw_prompts,
            self.system_prompt,
            self.instruction,
            self._template(),
            self.chat_template_kwargs or {},
        )
        self._open_chats()
        if doubt := self.rubric.doubt():
            context.warn(f"{self.env_id}: {doubt}")
        if not self.prompting.is_chat:
            self.no_effect(["chat_template", "chat_template_kwargs"], "on prompts that go through no template")
        if self.is_one_turn:
            idle = ["episode_timeout", "cut_off_reward"]
            if self.max_turns != 1:
                idle.append("max_turns")
            self.no_effect(idle, "as its episodes have one turn")
            for key in (key for key, value in vars(self.__tool_keys).items() if value):
                context.warn(f"{self.env_id}: {key} has no effect as its episodes have one turn")

    def new_episode(
        self, prompt: Prompt, sampler: Sampler, tokens: int, open_session: OpenSession | None = None
    ) -> Episode:
        """One that may sample so many tokens."""
        style = getattr(self, "_chat_style", None)
        return Episode(prompt, self.prompting, sampler, self.budget(tokens), self.stop or (), style, open_session)

    @classmethod
    def _plays_the_base_episode(cls) -> bool:
        code = getattr(inspect.unwrap(cls.episode), "__code__", None)
        return cls.episode is Agent.episode or code is None or "episode" in code.co_names

    def _open_chats(self) -> None:
        keys, toolbox = self.__tool_keys, self.__toolbox
        self._chat_style = style = ChatStyle(
            self.prompting,
            keys.history,
            named_format(keys.response_template) if keys.response_template else None,
            lambda line: self.context.warn(f"{self.env_id}: {line}"),
        )
        if toolbox is not None:
            if "tools" in self.prompting.variables:
                raise UserError("tools are given in chat_template_kwargs too; remove them there")
            toolbox.check(style)
            if toolbox.functions and self.prompting.tokenizer is not None:  # so that a prompt's length counts them
                self.prompting = style.prompting = self.prompting.with_variables(
                    {"tools": style.schemas(toolbox.functions)}
                )

    def facts(self) -> dict[str, str]:
        """What `check` and a run's summary say about the opened environment."""
        return {}

    def fingerprint(self) -> str:
        """Changes with the training data. A run does not continue from a checkpoint that was trained on other data."""
        prompts = (self.train_prompt(position, 0) for position in range(_PROMPTS_FOR_A_FINGERPRINT))
        return digest([(prompt.content, prompt.gold, *(image.digest for image in prompt.images)) for prompt in prompts])

    def former_fingerprint(self) -> str | None:
        """What an earlier release called the same data, if that differs."""
        return None

    def no_effect(self, keys: Collection[str], reason: str) -> None:
        for key in keys:
            if vars(self).get(key) is not None:
                self.context.warn(f"{self.env_id}: {key} has no effect {reason}")

    def _template(self) -> str | None:
        if self.chat_template is None or "{" in self.chat_template:
            return self.chat_template
        path = self.folder / Path(self.chat_template).expanduser()
        try:
            return path.read_text(encoding="utf-8-sig")
        except (OSError, ValueError):
            raise UserError(
                f"cannot read the chat_template {path}; give a Jinja file, or the template itself"
            ) from None
