"""Which fields of a row hold the prompt, the gold answer and the source, in other trainers' layouts."""

import ast
import json
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from megatron_rl.envs.images import MARK, NO_VIDEO
from megatron_rl.errors import UserError, suggestion
from megatron_rl.rewards.answers import gold_in
from megatron_rl.rewards.code_tests import holds_tests
from megatron_rl.rollout import Messages, Row

PROMPT_COLUMNS = ("prompt", "question", "problem")
_ANSWERS = ("reward_model.ground_truth", "gold_answer", "answer", "ground_truth", "expected_answer", "solution")
_MESSAGE_KEYS = {"role", "name", "tool_calls", "reasoning", "reasoning_content", "thinking"}
_IMAGES = ("images", "image")
_NAMES = {
    ("prompt", "reward_model.ground_truth"): "verl",
    ("question", "gold_answer"): "OREAL",
    ("question", "answer"): "GSM8K",
    ("problem", "answer"): "MATH",
    ("problem", "solution"): "MATH",
}
_MESSAGES_AS_TEXT = re.compile(r"""\[\s*\{\s*["'](role|content|tool_calls)["']\s*:""")

type Field = tuple[str, ...]
"""A column's name as the dataset spells it, then any keys or positions inside it."""


@dataclass(frozen=True)
class Layout:
    prompt: Field | None
    answer: Field | None
    source: Field | None
    images: Field | None = None
    tools: Field = ("tools",)
    template_variables: Field = ("chat_template_kwargs",)

    @classmethod
    def of(
        cls,
        rows: Sequence[Row],
        prompt: str | None = None,
        answer: str | None = None,
        images: str | bool = True,
    ) -> "Layout":
        """The named columns, or else the first known ones that these rows have."""
        wanted = [
            ("prompt_column", prompt, PROMPT_COLUMNS),
            ("answer_column", answer, _ANSWERS),
            ("image_column", images if isinstance(images, str) else None, _IMAGES if images else ()),
        ]
        found = [
            require_field(rows, name, key) if name else next(filter(None, (find_field(rows, n) for n in known)), None)
            for key, name, known in wanted
        ]
        tools, variables = (find_field(rows, name) or (name,) for name in ("tools", "chat_template_kwargs"))
        return cls(found[0], found[1], find_field(rows, "data_source"), found[2], tools, variables)

    @property
    def name(self) -> str:
        prompt, answer = (label(field).strip().lower() for field in (self.prompt, self.answer))
        return _NAMES.get((prompt, answer), "TRL" if prompt == "prompt" else "custom")

    def content(self, row: Row) -> str | Messages:
        value = value_at(row, self.prompt)
        if type(value) is str and value and value[0] != "[" and not value.isspace():
            return value
        if isinstance(value, str) and _MESSAGES_AS_TEXT.match(value):
            value = _literal(value)
        if isinstance(value, list):
            value = list(map(self._with_parts_joined, value))
        if isinstance(value, list) and value and all(map(_is_message, value)):
            # Arrow gives every message the fields of all the others.
            messages = [{key: field for key, field in message.items() if field is not None} for message in value]
            return [message | {"content": as_text(message.get("content"))} for message in messages]
        if isinstance(text := as_text(value), str) and text.strip():
            return text
        if value is None:
            has = ", ".join(name for name, cell in row.items() if cell is not None) or "nothing"
            raise UserError(f"it has no {label(self.prompt)!r} (it has {has}); add it, or set prompt_column")
        raise UserError(
            f"{label(self.prompt)!r} is {value!r:.60}; give text, or a list of messages with role and content"
        )

    def variables(self, row: Row) -> dict[str, object]:
        """What the row gives the chat template beside its messages."""
        if value_at(row, self.tools) is None and value_at(row, self.template_variables) is None:
            return {}
        variables, tools = (structure(value_at(row, field)) for field in (self.template_variables, self.tools))
        if not isinstance(variables, dict | None):
            raise UserError(f"{label(self.template_variables)!r} is {variables!r:.60}; give a mapping, or its JSON")
        if isinstance(tools, str) and tools.startswith(("[", "{")):
            raise UserError(f"{label(self.tools)!r} is not valid JSON ({tools:.60}); correct it")
        tools = [structure(tool) for tool in (tools if isinstance(tools, list) else [tools])]
        are_schemas = tools and all(isinstance(tool, dict) for tool in tools)
        return (variables or {}) | ({"tools": tools} if are_schemas else {})

    def lists_tools(self, row: Row) -> bool:
        return bool(structure(value_at(row, self.tools)))

    def image_cell(self, row: Row) -> object:
        value = value_at(row, self.images)
        if (isinstance(value, float) and math.isnan(value)) or (isinstance(value, dict) and not any(value.values())):
            return None  # as pandas and `datasets` write an empty cell
        return _literal(value) if isinstance(value, str) and value.startswith("[") else value  # a CSV cell

    def _with_parts_joined(self, message: object) -> object:
        """TRL's list of typed parts, as text with verl's marks."""
        if not (isinstance(message, dict) and isinstance(parts := message.get("content"), list) and parts):
            return message
        texts = []
        for part in parts:
            given = {key: value for key, value in part.items() if value is not None} if isinstance(part, dict) else {}
            if given.get("type") == "text" and isinstance(given.get("text"), str):
                texts.append(given["text"])
            elif given.get("type") in ("video", "video_url"):
                raise UserError(f"a message has a video, and {NO_VIDEO}")
            elif given.get("type") not in ("image", "image_url"):
                return message
            elif self.images is None or given.keys() & {"image", "image_url", "url", "path", "base64"}:
                raise UserError('a message has an image; put it in a column named images, and leave {"type": "image"}')
            else:
                texts.append(MARK)
        return message | {"content": "".join(texts)}

    def gold(self, row: Row) -> object:
        value = value_at(row, self.answer)
        value = as_text(value[0] if isinstance(value, list) and len(value) == 1 else value)
        return (gold_in(value) or None) if isinstance(value, str) and not holds_tests(value) else value

    def data_source(self, row: Row) -> str | None:
        if self.source is None:
            return "math" if label(self.answer).strip().lower() == "gold_answer" else None
        return None if (value := row.get(self.source[0])) is None else str(value).strip()

    def columns(self, names: Iterable[str]) -> list[str]:
        """The columns that rewards receive: all but the prompt's own and its images."""
        return [name for name in names if (name,) not in (self.prompt, self.images)]


def find_field(rows: Sequence[Row], name: str) -> Field | None:
    """Letter case and spaces around a column's name do not matter. `a.b` is the key b inside the column a."""
    names = list(dict.fromkeys(key for row in rows for key in row))
    for column, *inside in ([name], name.split(".")):
        for candidate in sorted(names, key=lambda each: each != column):
            field = (candidate, *inside)
            is_named = candidate.strip().casefold() == column.casefold()
            if is_named and (not inside or any(value_at(row, field) is not None for row in rows)):
                return field
    return None


def require_field(rows: Sequence[Row], name: str, purpose: str) -> Field:
    if field := find_field(rows, name):
        return field
    raise UserError(f"there is no column {name!r} for {purpose}; {suggestion(name, {k for row in rows for k in row})}")


def value_at(row: Row, field: Field | None) -> Any:
    if field is None:
        return None
    value = row.get(field[0])
    for key in field[1:]:
        if isinstance(value, str):  # a CSV cell
            value = _literal(value)
        if isinstance(value, list) and key.isdigit():
            value = value[int(key)] if int(key) < len(value) else None
        else:
            value = value.get(key) if isinstance(value, dict) else None
    return value


def label(field: Field | None) -> str:
    return ".".join(field or ())


def as_text(value: object) -> object:
    """Numbers as a person would type them: 18.0 is "18". NaN is how pandas writes a missing value."""
    if type(value) is str or not isinstance(value, int | float | Decimal):
        return value
    if isinstance(value, int):
        return str(value)
    if not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    text = format(Decimal(str(value)), "f")
    return text.rstrip("0").removesuffix(".") if "." in text else text


def without_nulls(value: object) -> object:
    """Arrow gives every mapping in a column the keys of all the others, with None as their value."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def _is_message(turn: object) -> bool:
    if not isinstance(turn, dict) or not isinstance(turn.get("role"), str):
        return False
    if (content := as_text(turn.get("content"))) is None:
        return turn["role"] == "assistant" and (
            "content" in turn or "tool_calls" in turn or turn.keys() <= _MESSAGE_KEYS
        )
    return isinstance(content, str) or (isinstance(content, dict) and turn["role"] == "tool")


def structure(cell: object) -> object:
    """The list or mapping that a cell holds, perhaps as text. None for an empty cell."""
    cell = as_text(cell)
    return (_literal(cell.strip()) if cell.strip() else None) if isinstance(cell, str) else cell


def _literal(text: str) -> object:
    """A structure that was saved into a text cell, as JSON or by pandas."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return [text] if _MESSAGES_AS_TEXT.match(text) else text
