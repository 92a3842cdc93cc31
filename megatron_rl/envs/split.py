"""A range of a table's rows as prompts. Every row is checked when it is opened; only a few are tokenised."""

import array
import functools
import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from megatron_rl.envs.images import check_images, marked, read_images, required
from megatron_rl.envs.layouts import Field, Layout, label, value_at
from megatron_rl.envs.prompting import Prompting
from megatron_rl.envs.tables import Row, Table
from megatron_rl.errors import UserError, located
from megatron_rl.rewards.reward import RESERVED_ARGUMENTS
from megatron_rl.rewards.rubric import Rubric
from megatron_rl.rollout import Messages, Prompt

_MESSAGE_TOKENS = 32  # more than a template spends on one
_SURVEY_ROWS, _SURVEY_BYTES = 4000, 4_000_000


@dataclass(frozen=True)
class Reading:
    """How an environment reads its rows."""

    env_id: str
    layout: Layout
    content: Callable[[Row], str | Messages]
    prompting: Prompting
    rubric: Rubric
    needs_scores: bool
    """False if the episode may give a score itself."""
    fields: Sequence[Field]
    """Those that `content` reads."""
    pass_rate: Field | None = None
    skips_broken_rows: bool = False


class Split:
    def __init__(self, table: Table, rows: range, reading: Reading) -> None:
        self.table, self.rows, self.reading = table, rows, reading
        self.unscored: Counter[str] = Counter()
        """Rows that no reward will score, by cause."""
        self.broken: dict[int, str] = {}
        self.doubtful: list[int] = []
        """Rows whose gold answer a reward is unlikely ever to accept."""
        self._images = hashlib.sha256()
        self._scan()
        self._survey()

    def prompt(self, index: int) -> Prompt | None:
        """`index` counts from the table's start. None if the prompt is over-long, or the row a skipped broken one."""
        if index in self.broken:
            return None
        reading, row = self.reading, self.table[index]
        try:
            images = reading.prompting.place(read_images(reading.layout.image_cell(row), self.table.folder))
            content = marked(reading.content(row), len(images)) if images else reading.content(row)
            tokens = reading.prompting.tokens(content, images)
        except UserError as error:
            raise UserError(f"{self.table.where(index)}: {error}") from error
        if tokens is None:
            return None
        columns = {name: row.get(name) for name in self.columns}
        gold, source = reading.layout.gold(row), reading.layout.data_source(row)
        return Prompt(reading.env_id, index, content, tokens, columns, gold, source, images=images)

    @property
    def image_digests(self) -> list[str]:
        """One for all the images, whose files a table may only name. Empty if there are none."""
        return [] if self._images.digest() == hashlib.sha256().digest() else [self._images.hexdigest()]

    def _scan(self) -> None:
        reading, layout = self.reading, self.reading.layout
        fields = [*reading.fields, layout.answer, layout.source, layout.images, reading.pass_rate]
        names = dict.fromkeys(self.table[self.rows[0]])
        sizes, rates = array.array("q"), array.array("d")
        self._examples: dict[Any, int] = {}  # a row for each sequence of roles, as a template may refuse some
        check_gold = functools.cache(self._gold_check)
        default_source, tokenizer = layout.data_source({}), reading.prompting.tokenizer
        for index, row in zip(self.rows, self.table.scan(self.rows, {f[0] for f in fields if f}), strict=True):
            if layout.images and tokenizer and tokenizer.vision is None and layout.image_cell(row):
                fix = "use a SmolVLM model, or set image_column: false"  # the row is not broken, so it is not skipped
                raise UserError(f"{self.table.where(index)}: it has an image, and the model reads only text; {fix}")
            try:
                content = reading.content(row)
                if isinstance(content, str):
                    shape, size = None, len(content.encode())
                else:
                    shape = tuple(message["role"] for message in content[:8])
                    size = sum(len(str(message["content"]).encode()) + _MESSAGE_TOKENS for message in content)
                size += self._check_images(row, content) if layout.images else 0
                check_gold(layout.data_source(row) if layout.source else default_source)(index, row)
                rate = _pass_rate(value_at(row, reading.pass_rate)) if reading.pass_rate else 0.0
                self._examples.setdefault(shape, index)
            except (UserError, UnicodeError) as error:
                cause = str(error) if isinstance(error, UserError) else "the prompt holds half a character; correct it"
                if not reading.skips_broken_rows or len(self.broken) >= len(self.rows) // 2:
                    raise UserError(f"{self.table.where(index)}: {cause}") from error
                self.broken[index], size, rate = cause, 0, 0.0
            rates.append(rate)
            sizes.append(size)
            if not row.keys() <= names.keys():
                names |= dict.fromkeys(row)
        self.sizes, self.pass_rates = np.array(sizes), np.array(rates)
        self.hidden_columns = [name for name in layout.columns(names) if name.strip().casefold() in RESERVED_ARGUMENTS]
        self.columns = [name for name in layout.columns(names) if name not in self.hidden_columns]
        with located(self.table.name):
            for reward in reading.rubric.rewards.values():
                reward.check_columns(self.columns)

    def _check_images(self, row: Row, content: str | Messages) -> int:
        """No fewer than the tokens that the row's images take, whichever way up they turn out to be."""
        found = check_images(self.reading.layout.image_cell(row), self.table.folder)
        tokenizer = self.reading.prompting.tokenizer
        if found or (tokenizer and tokenizer.vision):  # to any other model, a mark is text
            marked(content, len(found))
        self._images.update("".join(digest for digest, _ in found).encode())
        if tokenizer is None:
            return 0
        return sum(len(required(tokenizer.vision).tokens(size)) + _MESSAGE_TOKENS for _, size in found)

    @property
    def has_system_messages(self) -> bool:
        return any(roles and roles[0] == "system" for roles in self._examples)

    def _gold_check(self, source: str | None) -> Callable[[int, Row], None]:
        """The check for this source's rows: a gold answer must be there if a score depends on it alone."""
        layout, rewards = self.reading.layout, self.reading.rubric.route(source)
        users = [reward for reward in rewards if reward.needs_gold]
        is_essential = self.reading.needs_scores and all(r.needs_gold or r.role == "shaping" for r in rewards)

        def check(index: int, row: Row) -> None:
            if not rewards and self.reading.rubric.routes:
                self.unscored[f"their data_source {source!r} has no route"] += 1
            if not users:
                return
            gold = layout.gold(row)
            if gold is None and (is_essential or layout.answer is None):
                what = f"{label(layout.answer)!r} is empty" if layout.answer else "there is no gold answer"
                raise UserError(f"{what}, and reward {users[0].name} needs one; add it, or set answer_column")
            for reward in users:
                reward.check_gold(gold)
            if users[0].doubts_gold(gold):
                self.doubtful.append(index)

        return check

    def _survey(self) -> None:
        """Count the over-long prompts. A token holds a byte or more, so short ones need no tokenising."""
        prompting = self.reading.prompting
        self.overlong: list[int] = []
        self.overlong_estimate = 0
        """How many there are; more than `overlong` lists if only a sample could be tokenised."""
        for index in self._examples.values():
            self.prompt(index)
        if prompting.tokenizer is None:
            return
        empty = prompting.tokens("?")
        overhead = prompting.max_length if empty is None else len(empty)
        suspects = np.random.default_rng(0).permutation(np.flatnonzero(self.sizes + overhead >= prompting.max_length))
        cost = np.cumsum(np.where(self.sizes[suspects] > 100 * prompting.max_length, 0, self.sizes[suspects]))
        sample = np.sort(suspects[: min(_SURVEY_ROWS, 100 + np.searchsorted(cost, _SURVEY_BYTES))]) + self.rows.start
        self.overlong = [index for index in sample.tolist() if index not in self.broken and self.prompt(index) is None]
        self.overlong_estimate = round(len(self.overlong) * len(suspects) / max(1, len(sample)))
        self.is_estimate = len(sample) < len(suspects)


def _pass_rate(value: Any) -> float:
    try:
        if 0 <= float(value) <= 1:
            return float(value)
    except (TypeError, ValueError):
        pass
    raise UserError(f"pass_rate is {value!r:.60}; difficulty balancing needs a number from 0 to 1")
