"""A range of a table's rows as prompts. Every row is checked when it is opened; only a few are tokenised."""

import array
import contextlib
import functools
import hashlib
import json
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from pathlib import Path

import numpy as np

from megatron_rl.digests import digest
from megatron_rl.envs.images import Vision, check_images, marked, read_images, required
from megatron_rl.envs.layouts import Field, Layout, label, value_at, without_nulls
from megatron_rl.envs.prompting import Prompting
from megatron_rl.envs.row_cache import cached
from megatron_rl.envs.tables import Table
from megatron_rl.errors import UserError, located
from megatron_rl.rewards.reward import RESERVED_ARGUMENTS
from megatron_rl.rewards.rubric import Rubric
from megatron_rl.rollout import Messages, Prompt, Row

_MESSAGE_TOKENS, _TOOLS_TOKENS = 32, 1024  # more than a template spends on one, and on explaining tools
_ROWS_WORTH_KEEPING = 10_000
_SHOWN_APART = {"tool_calls", "reasoning_content"}
_SURVEY_ROWS, _SURVEY_BYTES = 4000, 4_000_000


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


@dataclass(eq=False)
class Split:
    table: Table
    rows: range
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

    def __post_init__(self) -> None:
        self.findings = found = self._scan()
        self.broken = dict(found.broken)
        self.hidden_columns = [name for name in found.columns if name.strip().casefold() in RESERVED_ARGUMENTS]
        self.columns = [name for name in found.columns if name not in self.hidden_columns]
        with located(self.table.name):
            for reward in self.rubric.rewards.values():
                reward.check_columns(self.columns)
        self.examples = [prompt for index in found.examples if (prompt := self.prompt(index))]
        self._survey()

    def prompt(self, index: int) -> Prompt | None:
        """`index` counts from the table's start. None if the prompt is over-long, or the row a skipped broken one."""
        if index in self.broken:
            return None
        layout, row = self.layout, self.table[index]
        # Keys that Arrow added would show in the prompt, as a tool call's arguments do.
        fields = (*self.fields, layout.tools, layout.template_variables) if self.table.is_padded(index) else ()
        own = row | {name: without_nulls(row[name]) for name, *_ in fields if name in row}
        try:
            images = self.prompting.place(read_images(layout.image_cell(row), self.table.folder(index)))
            content = marked(self.content(own), len(images)) if images else self.content(own)
            columns = {name: row.get(name) for name in self.columns}
            gold, source, variables = layout.gold(row), layout.data_source(row), layout.variables(own)
            return self.encoded(
                Prompt(self.env_id, index, content, [], columns, gold, source, 0, images, "", variables)
            )
        except UserError as error:
            raise UserError(f"{self.table.where(index)}: {error}") from error

    def encoded(self, prompt: Prompt) -> Prompt | None:
        """The prompt with its tokens, or None if it is over-long."""
        encoded = self.prompting.with_variables(prompt.template_variables).encode(prompt.content, prompt.images)
        return encoded and replace(prompt, tokens=encoded.tokens, opening=encoded.opening)

    def fingerprint(self, table: Table) -> str:
        """A digest of the rows as `table` holds them, and of their images, whose files it may only name."""
        images = [self.findings.image_digest] if self.findings.image_digest else []
        return digest([table.fingerprint(), len(self.rows), *images])

    def _scan(self) -> Findings:
        """The findings for a large dataset are kept for the next start."""
        if len(self.rows) < _ROWS_WORTH_KEEPING or self.content_name is None or self.layout.images:
            return _Scan(self).run()
        rewards = [(each.name, each.path, each.role, each.needs_gold) for each in self.rubric.rewards.values()]
        key = [
            *(self.table.cache_key(), repr(self.rows), repr(self.layout), self.content_name, self.prompting.turn_mark),
            *(rewards, self.rubric.routes, self.needs_scores, self.pass_rate, self.skips_broken_rows),
        ]
        try:
            return Findings.load(cached(key, ".npz", lambda path: _Scan(self).run().save(path)))
        except OSError:  # a saved dataset needs no cache, so there may be none to write to
            return _Scan(self).run()

    def _survey(self) -> None:
        """Count the over-long prompts. A token holds a byte or more, so short ones need no tokenising."""
        prompting, sizes = self.prompting, self.findings.sizes
        self.overlong: list[int] = []
        self.overlong_estimate = 0
        """How many prompts are over-long; more than `overlong` lists if only a sample could be tokenised."""
        if prompting.tokenizer is None:
            return
        empty = prompting.tokens("?")
        overhead = prompting.max_length if empty is None else len(empty)
        suspects = np.random.default_rng(0).permutation(np.flatnonzero(sizes + overhead >= prompting.max_length))
        cost = np.cumsum(np.where(sizes[suspects] > 100 * prompting.max_length, 0, sizes[suspects]))
        sample = np.sort(suspects[: min(_SURVEY_ROWS, 100 + np.searchsorted(cost, _SURVEY_BYTES))]) + self.rows.start
        self.overlong = [index for index in sample.tolist() if index not in self.broken and self.prompt(index) is None]
        self.overlong_estimate = round(len(self.overlong) * len(suspects) / max(1, len(sample)))
        self.is_estimate = len(sample) < len(suspects)


class _Scan:
    """One pass that checks every row."""

    def __init__(self, split: Split) -> None:
        self._split = split
        self._found = Findings([])
        self._images = hashlib.sha256()

    def run(self) -> Findings:
        split, layout, found = self._split, self._split.layout, self._found
        fields = [*split.fields, layout.answer, layout.source, layout.images, split.pass_rate]
        wanted = {each[0] for each in (*fields, layout.tools, layout.template_variables) if each}
        names = dict.fromkeys(split.table[split.rows[0]])
        sizes, rates = array.array("q"), array.array("d")
        examples: dict[Hashable, int] = {}
        check_gold = functools.cache(self._gold_check)
        default_source, tokenizer = layout.data_source({}), split.prompting.tokenizer
        for index, row in zip(split.rows, split.table.scan(split.rows, wanted), strict=True):
            if layout.images and tokenizer and layout.image_cell(row):
                self._demand_vision(index, tokenizer.vision)
            try:
                shape, size = self._check_prompt(index, row)
                check_gold(layout.data_source(row) if layout.source else default_source)(index, row)
                rate = _pass_rate(value_at(row, split.pass_rate)) if split.pass_rate else 0.0
                examples.setdefault(shape, index)
            except (UserError, UnicodeError) as error:
                cause = str(error) if isinstance(error, UserError) else "the prompt holds half a character; correct it"
                if not split.skips_broken_rows or len(found.broken) >= len(split.rows) // 2:
                    raise UserError(f"{split.table.where(index)}: {cause}") from error
                found.broken.append((index, cause))
                size, rate = 0, 0.0
            rates.append(rate)
            sizes.append(size)
            if not row.keys() <= names.keys():
                names |= dict.fromkeys(row)
        found.columns, found.examples = layout.columns(names), list(examples.values())
        found.sizes, found.pass_rates = np.array(sizes), np.array(rates)
        found.image_digest = None if self._images.digest() == hashlib.sha256().digest() else self._images.hexdigest()
        return found

    def _demand_vision(self, index: int, vision: Vision | None) -> None:
        """The row is not broken if this fails, so it is not skipped."""
        if vision is None:
            fix = "use a vision model, or set image_column: false"
            raise UserError(f"{self._split.table.where(index)}: it has an image, and the model reads only text; {fix}")
        vision.put_in_use()

    def _check_prompt(self, index: int, row: Row) -> tuple[Hashable, int]:
        """The prompt's roles and template variables, and an upper bound on its tokens."""
        split, layout, found = self._split, self._split.layout, self._found
        content, variables, mark = split.content(row), layout.variables(row), split.prompting.turn_mark
        if isinstance(content, str):
            roles, size, first = None, len(content.encode()), content
        else:
            roles = tuple((message["role"], *sorted(message.keys() & _SHOWN_APART)) for message in content[:8])
            first = str(content[0]["content"])
            size = sum(len(str(part).encode()) for message in content for part in message.values())
            size += _MESSAGE_TOKENS * len(content)
        if mark and found.rendered is None and mark in first:
            found.rendered = index
        if found.odd_tools is None and "tools" not in variables and layout.lists_tools(row):
            found.odd_tools = index
        if variables:
            size += len(str(variables).encode()) + _TOOLS_TOKENS
        if layout.images:
            size += self._check_images(index, row, content)
        return (roles, *variables), size

    def _check_images(self, index: int, row: Row, content: str | Messages) -> int:
        """An upper bound on the tokens that the row's images take, whichever way up they turn out to be."""
        found = check_images(self._split.layout.image_cell(row), self._split.table.folder(index))
        tokenizer = self._split.prompting.tokenizer
        if found or (tokenizer and tokenizer.vision):  # to any other model, a mark is text
            marked(content, len(found))
        self._images.update("".join(sha256 for sha256, _ in found).encode())
        if tokenizer is None:
            return 0
        return sum(len(required(tokenizer.vision).tokens(size)) + _MESSAGE_TOKENS for _, size in found)

    def _gold_check(self, source: str | None) -> Callable[[int, Row], None]:
        """The check for this source's rows: a gold answer must be there if a score depends on it alone."""
        layout, rewards = self._split.layout, self._split.rubric.route(source)
        users = [reward for reward in rewards if reward.needs_gold]
        is_essential = self._split.needs_scores and all(r.needs_gold or r.role == "shaping" for r in rewards)

        def check(index: int, row: Row) -> None:
            if not rewards and self._split.rubric.routes:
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
