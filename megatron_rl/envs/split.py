"""A range of a table's rows as prompts. Every row is checked when it is opened; only a few are tokenised."""

from collections import Counter

import numpy as np

from megatron_rl.envs.images import marked, read_images
from megatron_rl.envs.layouts import without_nulls
from megatron_rl.envs.scan import Reading, scan
from megatron_rl.envs.tables import Table
from megatron_rl.errors import UserError, located
from megatron_rl.rewards.reward import RESERVED_ARGUMENTS
from megatron_rl.rollout import Prompt

_SURVEY_ROWS, _SURVEY_BYTES = 4000, 4_000_000


class Split:
    def __init__(self, table: Table, rows: range, reading: Reading) -> None:
        self.table, self.rows, self.reading = table, rows, reading
        self.findings = found = scan(table, rows, reading)
        self.broken, self.unscored = dict(found.broken), Counter(found.unscored)
        self.hidden_columns = [name for name in found.columns if name.strip().casefold() in RESERVED_ARGUMENTS]
        self.columns = [name for name in found.columns if name not in self.hidden_columns]
        with located(table.name):
            for reward in reading.rubric.rewards.values():
                reward.check_columns(self.columns)
        self.examples = [prompt for index in found.examples if (prompt := self.prompt(index))]
        self._survey()

    def prompt(self, index: int) -> Prompt | None:
        """`index` counts from the table's start. None if the prompt is over-long, or the row a skipped broken one."""
        if index in self.broken:
            return None
        reading, layout, row = self.reading, self.reading.layout, self.table[index]
        # Keys that Arrow added would show in the prompt, as a tool call's arguments do.
        fields = (*reading.fields, layout.tools, layout.template_variables) if self.table.is_padded(index) else ()
        own = row | {name: without_nulls(row[name]) for name, *_ in fields if name in row}
        try:
            images = reading.prompting.place(read_images(layout.image_cell(row), self.table.folder(index)))
            content = marked(reading.content(own), len(images)) if images else reading.content(own)
            variables = layout.variables(own)
            encoded = reading.prompting.with_variables(variables).encode(content, images)
        except UserError as error:
            raise UserError(f"{self.table.where(index)}: {error}") from error
        if encoded is None:
            return None
        columns = {name: row.get(name) for name in self.columns}
        (tokens, opening), gold, source = encoded, layout.gold(row), layout.data_source(row)
        return Prompt(reading.env_id, index, content, tokens, columns, gold, source, 0, images, opening, variables)

    @property
    def image_digests(self) -> list[str]:
        """One digest of all the images, whose files a table may only name. Empty if there are none."""
        return [self.findings.image_digest] if self.findings.image_digest else []

    @property
    def has_system_messages(self) -> bool:
        return any(not isinstance(each.content, str) and each.content[0]["role"] == "system" for each in self.examples)

    def _survey(self) -> None:
        """Count the over-long prompts. A token holds a byte or more, so short ones need no tokenising."""
        prompting, sizes = self.reading.prompting, self.findings.sizes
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
