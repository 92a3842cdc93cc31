"""`DatasetAgent`: prompts from a dataset's rows, in seeded epochs."""

import contextlib
import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from megatron_rl.envs.agent import Agent, Context
from megatron_rl.envs.images import MARK, NO_VIDEO, VIDEO_MARK
from megatron_rl.envs.layouts import Field, Layout, label, require_field
from megatron_rl.envs.split import Split
from megatron_rl.envs.tables import Table, as_the_library_reads, has_splits, open_table
from megatron_rl.errors import UserError, located
from megatron_rl.rollout import Messages, Prompt, Row

OREAL_BALANCE = [[0.0, 0.2, 6.0], [0.2, 0.4, 4.0], [0.4, 0.6, 4.0], [0.6, 0.8, 2.0]]
_ROWS_FOR_LAYOUT = 200
_SHUFFLES_KEPT = 4  # each round of sampling has its own


class DatasetAgent(Agent):
    dataset: str | list[str] | None = None
    eval_dataset: str | list[str] | None = None
    dataset_config: str | None = None
    split: str | None = None
    eval_split: str | None = None
    max_rows: int | None = None
    hold_out: int | None = None
    prompt_column: str | None = None
    answer_column: str | None = None
    image_column: str | bool = True
    difficulty_balancing: bool | list[list[float]] = False
    overlong_prompts: Literal["skip", "refuse"] | None = None
    skip_broken_rows: bool = False
    _own_attributes = (*Agent._own_attributes, "training", "held_out", "holds_out", "epoch_rows")
    _split_type = Split
    _too_long = "{} prompts leave no room to answer within {} tokens"

    def configure(self, folder: Path) -> None:
        if source := self.dataset or self.eval_dataset:
            first = source if isinstance(source, str) else source[0]
            self.env_id = self.env_id or Path(first.removesuffix(".gz")).stem
        if (self.max_rows is not None and self.max_rows < 1) or (self.hold_out or 0) < 0:
            raise UserError("max_rows must be positive, and hold_out 0 or more")
        if self.hold_out and (self.eval_dataset or self.eval_split):
            raise UserError("hold_out goes with neither eval_dataset nor eval_split; keep one of them")
        self._balance = OREAL_BALANCE if self.difficulty_balancing is True else self.difficulty_balancing or []
        if not all(len(row) == 3 and row[0] < row[1] and row[2] in range(1001) for row in self._balance):
            raise UserError("difficulty_balancing must be true, or list [from, below, repeats] like [[0, 0.5, 2]]")
        super().configure(folder)

    def open(self, context: Context, trains: bool) -> None:
        super().open(context, trains)
        self.training: Split | None = None
        self.held_out: Split | None = None
        self.holds_out = True  # false if the whole dataset is evaluated for want of held-out rows
        if self.eval_dataset or self.eval_split:
            source = self.eval_dataset or self.dataset or ""
            table = self._table(source, self.eval_split, "eval_split")
            self.held_out = self._split(table, range(len(table)))
            if not trains:
                return
        if self.dataset is None:
            raise UserError("dataset is missing; add it")
        table = self._table(self.dataset, self.split, "split")
        rows = range(min(len(table), self.max_rows or len(table)))
        if held := self.rows_to_hold_out(len(rows)):
            if held >= len(rows) and trains:
                raise UserError(f"hold_out leaves none of the {len(rows)} rows of {table.name} to train on; lower it")
            rows, self.held_out = rows[:-held], self._split(table, rows[-held:])
        if trains:
            self.training = self._split(table, rows, balances=bool(self._balance))
            self._fill_epoch(self.training)
        elif self.held_out is None:
            self.held_out, self.holds_out = self._split(table, rows), False

    def rows_to_hold_out(self, rows: int) -> int:
        return self.hold_out or 0

    def layout(self, rows: Sequence[Row]) -> Layout:
        return Layout.of(rows, self.prompt_column, self.answer_column, self.image_column)

    def prompt_fields(self, layout: Layout, rows: Sequence[Row]) -> list[Field]:
        """The fields that `content` reads."""
        if layout.prompt is None:
            names = ", ".join(dict.fromkeys(name for row in rows for name in row))
            fix = "put the header first, or set prompt_column"
            raise UserError(f"no column is named prompt, question or problem (there are {names:.200}); {fix}")
        return [layout.prompt]

    def content(self, row: Row, layout: Layout) -> str | Messages:
        return layout.content(row)

    def train_prompt(self, position: int, seed: int) -> Prompt:
        """An over-long row that the start-up survey did not reach gives its place to one drawn at random."""
        assert self.training is not None
        epoch, offset = divmod(position, len(self.epoch_rows))
        index, skipped = self._shuffle(seed, epoch)[offset], 0
        while (prompt := self.training.prompt(int(index))) is None:
            if self.overlong_prompts == "refuse":
                where = self.training.table.where(int(index))
                raise UserError(f"{where}: the prompt leaves no room to answer; raise --seq-length")
            skipped += 1
            index = np.random.default_rng([seed, position, skipped]).choice(self.epoch_rows)
        return dataclasses.replace(prompt, skipped=skipped)

    def epoch_order(self, epoch: int, seed: int) -> ArrayLike | None:
        return self._shuffle(seed, epoch)

    def eval_prompts(self, limit: int) -> list[Prompt]:
        if self.held_out is None:
            return []
        return list(itertools.islice(filter(None, map(self.held_out.prompt, self.held_out.rows)), limit))

    def facts(self) -> dict[str, str]:
        counts = []
        if self.training is not None:
            rows, epoch = len(self.training.rows), len(self.epoch_rows)
            counts.append(f"{rows:,} to train on" if epoch == rows else f"{rows:,} to train on ({epoch:,} an epoch)")
        counts.append(f"{len(self.held_out.rows) if self.held_out else 0:,} held out")
        split = self.training or self.held_out
        assert split is not None
        layout = split.layout
        roles = {"prompt": split.fields, "answer": [layout.answer], "routing": [layout.source]}
        roles["images"] = [layout.images]
        roles["tools"] = [layout.tools if any("tools" in each.template_variables for each in split.examples) else None]
        found = [f"{role} from {' and '.join(map(label, fields))}" for role, fields in roles.items() if all(fields)]
        return {
            "rows": ", ".join(counts),
            "layout": f"{layout.name}: {', '.join(found)}",
            "columns": ", ".join(split.columns) or "no others",
        }

    def fingerprint(self) -> str:
        if self.training is None:
            return super().fingerprint()
        return self.training.fingerprint(self.training.table)

    def former_fingerprint(self) -> str | None:
        """Checkpoints of the first release know a folder of data files by the rows that `datasets` read from it."""
        if self.training is None or not isinstance(self.dataset, str) or not Path(self.training.table.name).is_dir():
            return None
        with contextlib.suppress(Exception):  # then no such checkpoint exists
            table = as_the_library_reads(self.training.table.name, self.dataset_config, self.split)
            return self.training.fingerprint(table)
        return None

    def _table(self, source: str | list[str], split: str | None, key: str) -> Table:
        if not has_splits(source, self.folder):
            if key == "eval_split" and self.eval_dataset is None:
                raise UserError(f"{source} has no splits; replace eval_split with hold_out or eval_dataset")
            self.no_effect([key], f"as {source} has no splits")
        sources = filter(None, (self.dataset, self.eval_dataset, source))
        if key == "split" and not any(has_splits(each, self.folder) for each in sources):
            self.no_effect(["dataset_config"], f"as {source} is a local dataset")
        table = open_table(source, self.folder, self.dataset_config, split)
        for note in table.notes:
            self.context.warn(note)
        return table

    def _split(self, table: Table, rows: range, balances: bool = False) -> Split:
        first = [table[index] for index in rows[: 1 if table.is_padded(rows[0]) else _ROWS_FOR_LAYOUT]]
        content = type(self).content
        with located(table.name):
            layout = self.layout(first)
            fields = self.prompt_fields(layout, first)
            pass_rate = require_field(first, "pass_rate", "difficulty_balancing") if balances else None
        split = self._split_type(
            table,
            rows,
            self.env_id,
            layout,
            lambda row: self.content(row, layout),
            self.prompting,
            self.rubric,
            needs_scores=self.is_one_turn,
            fields=fields,
            pass_rate=pass_rate,
            skips_broken_rows=self.skip_broken_rows,
            content_name=content.__qualname__ if content.__module__.startswith("megatron_rl.") else None,
        )
        self._report(split)
        return split

    def _check_marks(self, split: Split) -> None:
        """To a model that has a mark of its own, ours are text. A file that they stand for would go unseen."""
        tokenizer, table = self.context.tokenizer, split.table
        if tokenizer is None or tokenizer.vision is None or tokenizer.vision.mark == MARK:
            return
        texts = " ".join(str(example.content) for example in split.examples)
        if VIDEO_MARK in texts and {"video", "videos"} & {name.strip().lower() for name in split.columns}:
            raise UserError(f"{table.name}: a prompt marks a video, and {NO_VIDEO}")
        if MARK in texts and self.image_column is True and split.layout.images is None:
            self.context.warn(f"{table.name}: no column is named images, so {MARK} is read as text; set image_column")

    def _report(self, split: Split) -> None:
        warn, table, total = self.context.warn, split.table, len(split.rows)
        if self.image_column is True and (late := Layout.of([dict.fromkeys(split.columns)]).images):
            if split.layout.images is None:
                raise UserError(f"{table.name}: only later rows have {label(late)!r}; give the first row an empty one")
            warn(f"{table.name}: the model is shown {label(split.layout.images)!r}, and not {label(late)!r}")
        self._check_marks(split)
        for name in split.hidden_columns:
            warn(f"{table.name}: rewards do not get the column {name!r}, as one of their arguments has that name")
        if split.broken:
            index, cause = next(iter(split.broken.items()))
            warn(
                f"{len(split.broken):,} of {total:,} rows are broken and skipped, such as {table.where(index)}: {cause}"
            )
        if doubtful := split.findings.doubtful:
            warn(
                f"{len(doubtful):,} of {total:,} gold answers are no value that a formula could equal, such as "
                f"{table.where(doubtful[0])}; set answer_column, or add a judge"
            )
        self._report_templating(split)
        if any(not isinstance(each.content, str) and each.content[0]["role"] == "system" for each in split.examples):
            self.no_effect(["system_prompt"], "on the rows that have a system message of their own")
        unscored = Counter(split.findings.unscored)
        if unscored.total() == total and self.is_one_turn:
            raise UserError(f"{table.name}: no row can be scored, as {next(iter(unscored))}; add it to routes")
        for cause, count in unscored.most_common(5):
            warn(f"{table.name}: {count:,} of {total:,} rows get no reward, as {cause}")
        if split.overlong:
            some = f"{'about ' if split.is_estimate else ''}{split.overlong_estimate:,} of {total:,}"
            problem = self._too_long.format(some, self.context.max_length)
            first = table.where(split.overlong[0])
            allowed = {"refuse": 1, None: total / 2, "skip": total}[self.overlong_prompts]
            if split.overlong_estimate >= allowed:
                skip = ", or set overlong_prompts: skip" if split.overlong_estimate < total else ""
                raise UserError(f"{first}: {problem}; raise --seq-length and --inference-max-seq-length{skip}")
            warn(f"{problem} and are skipped, such as {first}; raise --seq-length to keep them")

    def _report_templating(self, split: Split) -> None:
        warn, where, found = self.context.warn, split.table.where, split.findings
        if found.rendered is not None:
            warn(f"{where(found.rendered)} is in the chat template already, and gets it again; set raw_prompts: true")
        if found.odd_tools is not None:
            warn(f"{where(found.odd_tools)}: its tools are no list of JSON schemas, so only the rewards get them")
        for prompt in (each for each in split.examples if each.opening and self.prompting.is_chat):
            if self.prompting.with_variables(prompt.template_variables).closes_reasoning(prompt.content):
                warn(
                    f"{where(prompt.row)}: the template closes the reasoning before the prefill; "
                    "render the prompts yourself, and set raw_prompts"
                )
                break
        with_tools = [prompt for prompt in split.examples if "tools" in prompt.template_variables]
        if with_tools and self.prompting.tokenizer is not None:
            prompt = with_tools[0]
            given = self.prompting.with_variables(prompt.template_variables)
            if given.text(prompt.content) == given.with_variables({"tools": None}).text(prompt.content):
                warn(f"{where(prompt.row)}: its tools do not reach the prompt; set a chat_template that shows tools")
        if not self.prompting.is_chat and any(
            prompt.template_variables.keys() - {"tools"} for prompt in split.examples
        ):
            warn(f"{split.table.name}: chat_template_kwargs has no effect on prompts that go through no template")

    def _fill_epoch(self, split: Split) -> None:
        """An epoch has each row that fits once, or as often as the first interval that holds its pass rate says."""
        repeats = np.full(len(split.rows), 0 if self._balance else 1)
        for low, high, count in reversed(self._balance):
            repeats[(low <= split.findings.pass_rates) & (split.findings.pass_rates < high)] = count
        repeats[np.array([*split.overlong, *split.broken], dtype=int) - split.rows.start] = 0
        self.epoch_rows = np.repeat(np.arange(split.rows.start, split.rows.stop), repeats)
        self._shuffle = functools.lru_cache(_SHUFFLES_KEPT)(
            lambda seed, epoch: np.random.default_rng([seed, epoch]).permutation(self.epoch_rows)
        )
        if not any(split.prompt(int(index)) for index in self.epoch_rows):
            raise UserError(
                f"difficulty_balancing leaves no row of {split.table.name} to train on; widen its intervals"
            )
