"""Checking every row of a dataset before a run starts. The findings for a large one are kept for the next start."""

import array
import contextlib
import functools
import hashlib
import json
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path

import numpy as np

from megatron_rl.envs.images import check_images, marked, required
from megatron_rl.envs.layouts import Field, Layout, label, value_at
from megatron_rl.envs.prompting import Prompting
from megatron_rl.envs.row_cache import cached
from megatron_rl.envs.tables import Table
from megatron_rl.errors import UserError
from megatron_rl.rewards.rubric import Rubric
from megatron_rl.rollout import Messages, Row

_MESSAGE_TOKENS, _TOOLS_TOKENS = 32, 1024  # more than a template spends on one, and on explaining tools
_ROWS_WORTH_KEEPING = 10_000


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
    """The fields that `content` reads."""
    pass_rate: Field | None = None
    skips_broken_rows: bool = False
    content_name: str | None = None
    """None if `content` is a user's own code, whose result may change at any start."""


@dataclass
class Findings:
    """Rows are named by their index in the table."""

    columns: list[str]
    sizes: np.ndarray = field(default_factory=lambda: np.zeros(0))
    """An upper bound on each prompt's tokens."""
    pass_rates: np.ndarray = field(default_factory=lambda: np.zeros(0))
    examples: list[int] = field(default_factory=list)
    """A row for each sequence of roles, with tools and without, as a template may refuse some."""
    broken: list[tuple[int, str]] = field(default_factory=list)
    unscored: dict[str, int] = field(default_factory=dict)
    """How many rows no reward will score, by cause."""
    doubtful: list[int] = field(default_factory=list)
    """Rows whose gold answer a reward is unlikely ever to accept."""
    rendered: int | None = None
    """The first row whose prompt has been through the chat template already."""
    odd_tools: int | None = None
    """The first row whose `tools` are no tools' schemas."""
    image_digest: str | None = None

    def save(self, path: Path) -> None:
        record = dict(vars(self))
        arrays = {name: record.pop(name) for name in ("sizes", "pass_rates")}
        with path.open("wb") as file:
            np.savez(file, rest=np.frombuffer(json.dumps(record).encode(), np.uint8), **arrays)

    @classmethod
    def load(cls, path: Path) -> "Findings":
        with np.load(path) as file:
            return cls(sizes=file["sizes"], pass_rates=file["pass_rates"], **json.loads(file["rest"].tobytes()))


def scan(table: Table, rows: range, reading: Reading) -> Findings:
    if len(rows) < _ROWS_WORTH_KEEPING or reading.content_name is None or reading.layout.images:
        return _Scan(table, rows, reading).run()
    rewards = [(each.name, each.path, each.role, each.needs_gold) for each in reading.rubric.rewards.values()]
    key = [
        *(table.cache_key(), repr(rows), repr(reading.layout), reading.content_name, reading.prompting.turn_mark),
        *(rewards, reading.rubric.routes, reading.needs_scores, reading.pass_rate, reading.skips_broken_rows),
    ]
    try:
        return Findings.load(cached(key, ".npz", lambda path: _Scan(table, rows, reading).run().save(path)))
    except OSError:  # a saved dataset needs no cache, so there may be none to write to
        return _Scan(table, rows, reading).run()


class _Scan:
    def __init__(self, table: Table, rows: range, reading: Reading) -> None:
        self._table, self._rows, self._reading = table, rows, reading
        self._found = Findings([])
        self._images = hashlib.sha256()
        self._examples: dict[Hashable, int] = {}

    def run(self) -> Findings:
        reading, layout, found = self._reading, self._reading.layout, self._found
        fields = [*reading.fields, layout.answer, layout.source, layout.images, reading.pass_rate]
        wanted = {each[0] for each in (*fields, layout.tools, layout.template_variables) if each}
        names = dict.fromkeys(self._table[self._rows[0]])
        sizes, rates = array.array("q"), array.array("d")
        check_gold = functools.cache(self._gold_check)
        default_source, tokenizer = layout.data_source({}), reading.prompting.tokenizer
        for index, row in zip(self._rows, self._table.scan(self._rows, wanted), strict=True):
            if layout.images and tokenizer and tokenizer.vision is None and layout.image_cell(row):
                fix = "use a vision model, or set image_column: false"  # the row is not broken, so it is not skipped
                raise UserError(f"{self._table.where(index)}: it has an image, and the model reads only text; {fix}")
            try:
                shape, size = self._check_prompt(index, row)
                check_gold(layout.data_source(row) if layout.source else default_source)(index, row)
                rate = _pass_rate(value_at(row, reading.pass_rate)) if reading.pass_rate else 0.0
                self._examples.setdefault(shape, index)
            except (UserError, UnicodeError) as error:
                cause = str(error) if isinstance(error, UserError) else "the prompt holds half a character; correct it"
                if not reading.skips_broken_rows or len(found.broken) >= len(self._rows) // 2:
                    raise UserError(f"{self._table.where(index)}: {cause}") from error
                found.broken.append((index, cause))
                size, rate = 0, 0.0
            rates.append(rate)
            sizes.append(size)
            if not row.keys() <= names.keys():
                names |= dict.fromkeys(row)
        found.columns, found.examples = layout.columns(names), list(self._examples.values())
        found.sizes, found.pass_rates = np.array(sizes), np.array(rates)
        found.image_digest = None if self._images.digest() == hashlib.sha256().digest() else self._images.hexdigest()
        return found

    def _check_prompt(self, index: int, row: Row) -> tuple[Hashable, int]:
        """The prompt's roles and template variables, and an upper bound on its tokens."""
        reading, layout, found = self._reading, self._reading.layout, self._found
        content, variables, mark = reading.content(row), layout.variables(row), reading.prompting.turn_mark
        if isinstance(content, str):
            roles, size, first = None, len(content.encode()), content
        else:
            roles, first = tuple(message["role"] for message in content[:8]), str(content[0]["content"])
            size = sum(len(str(part).encode()) for message in content for part in message.values())
            size += _MESSAGE_TOKENS * len(content)
        if mark and found.rendered is None and mark in first:
            found.rendered = index
        if found.odd_tools is None and "tools" not in variables and layout.lists_tools(row):
            found.odd_tools = index
        size += len(str(variables).encode()) + _TOOLS_TOKENS if variables else 0
        size += self._check_images(index, row, content) if layout.images else 0
        return (roles, *variables), size

    def _check_images(self, index: int, row: Row, content: str | Messages) -> int:
        """An upper bound on the tokens that the row's images take, whichever way up they turn out to be."""
        found = check_images(self._reading.layout.image_cell(row), self._table.folder(index))
        tokenizer = self._reading.prompting.tokenizer
        if found or (tokenizer and tokenizer.vision):  # to any other model, a mark is text
            marked(content, len(found))
        self._images.update("".join(digest for digest, _ in found).encode())
        if tokenizer is None:
            return 0
        return sum(len(required(tokenizer.vision).tokens(size)) + _MESSAGE_TOKENS for _, size in found)

    def _gold_check(self, source: str | None) -> Callable[[int, Row], None]:
        """The check for this source's rows: a gold answer must be there if a score depends on it alone."""
        layout, rewards = self._reading.layout, self._reading.rubric.route(source)
        users = [reward for reward in rewards if reward.needs_gold]
        is_essential = self._reading.needs_scores and all(r.needs_gold or r.role == "shaping" for r in rewards)

        def check(index: int, row: Row) -> None:
            if not rewards and self._reading.rubric.routes:
                cause = f"their data_source {source!r} has no route"
                self._found.unscored[cause] = self._found.unscored.get(cause, 0) + 1
            if not users:
                return
            gold = layout.gold(row)
            if gold is None and (is_essential or layout.answer is None):
                what = f"{label(layout.answer)!r} is empty" if layout.answer else "there is no gold answer"
                raise UserError(f"{what}, and reward {users[0].name} needs one; add it, or set answer_column")
            for reward in users:
                reward.check_gold(gold)
            if users[0].doubts_gold(gold):
                self._found.doubtful.append(index)

        return check


def _pass_rate(value: object) -> float:
    with contextlib.suppress(TypeError, ValueError):
        if isinstance(value, str | int | float | Decimal) and 0 <= float(value) <= 1:
            return float(value)
    raise UserError(f"pass_rate is {value!r:.60}; difficulty balancing needs a number from 0 to 1")
