"""`SFTAgent`: a dataset of conversations, which are read and not sampled."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from megatron_rl.calls import TokenTree
from megatron_rl.envs.agent import Context
from megatron_rl.envs.conversation import normalised
from megatron_rl.envs.dataset import DatasetAgent
from megatron_rl.envs.demonstration import Demonstrator, first_trained, is_trained
from megatron_rl.envs.layouts import Field, Layout, as_text, find_field, label, require_field, structure, value_at
from megatron_rl.envs.split import Split
from megatron_rl.envs.tables import Table
from megatron_rl.errors import UserError
from megatron_rl.rollout import Messages, Prompt, Rollout, Row

_CONVERSATIONS = ("messages", "conversations", "conversation")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_ROLES = ("system", "user", "assistant", "tool", "ipython")
_FOR_SAMPLING = ("rewards", "reward_weights", "routes", "answer_column", "stop", "max_k")


@dataclass(frozen=True)
class Demonstration(Prompt):
    """`content` is the whole conversation, and `tokens` its last turn with all that comes before."""

    rollout: Rollout = field(default_factory=lambda: Rollout([], []))


class _Conversations(Split):
    def __post_init__(self) -> None:
        self.refused: dict[int, str] = {}
        """Rows that the template cannot show. One that start-up does not meet is passed over like a long one."""
        super().__post_init__()
        self.broken |= self.refused
        self.overlong = [index for index in self.overlong if index not in self.refused]

    def encoded(self, prompt: Prompt) -> Demonstration | None:
        prompting = self.prompting.with_variables(prompt.template_variables)
        if prompting.tokenizer is None:
            return Demonstration(**vars(prompt))
        assert not isinstance(prompt.content, str)
        try:
            rollout = Demonstrator(prompting).rollout(prompt.content, prompt.images)
        except UserError as error:
            if not self.skips_broken_rows:
                raise
            rollout, self.refused[prompt.row] = None, str(error)
        if rollout is None:
            return None
        first = first_trained(prompt.content)
        rollout.env_id, rollout.row, rollout.prompt = prompt.env_id, prompt.row, prompt.content[:first]
        rollout.response = prompt.content[-1]["content"]
        rollout.turns = prompt.content[first:] if first < len(prompt.content) - 1 else None
        tokens = TokenTree(rollout).sequence(len(rollout.prompt_tokens) + len(rollout.response_tokens) - 1)
        return dataclasses.replace(Demonstration(**vars(prompt)), tokens=tokens, rollout=rollout)


class SFTAgent(DatasetAgent):
    """Its rows have `messages`, or `prompt` and `completion`."""

    completion_column: str | None = None
    loss_weight: float = 1.0
    _split_type = _Conversations
    _too_long = "{} conversations are longer than {} tokens"

    def configure(self, folder: Path) -> None:
        if not self.loss_weight > 0:
            raise UserError(f"loss_weight is {self.loss_weight:g}; make it positive")
        self._idle = [key for key in _FOR_SAMPLING if vars(self).pop(key, None) is not None]
        super().configure(folder)
        if not self.is_one_turn:
            raise UserError("its conversations are read, so no tool or episode runs; give the tools in a column")

    def open(self, context: Context, trains: bool) -> None:
        for key in self._idle:
            context.warn(f"{self.env_id}: {key} has no effect on conversations, which are read and not sampled")
        super().open(context, trains)

    def demonstration(self, prompt: Prompt) -> Rollout:
        """A rollout whose advantage is the weight of its loss."""
        assert isinstance(prompt, Demonstration)
        return dataclasses.replace(prompt.rollout, advantage=self.loss_weight)

    def layout(self, rows: Sequence[Row]) -> Layout:
        """`answer` is the completion, or None if `prompt` is a whole conversation."""
        whole = next(filter(None, (find_field(rows, name) for name in _CONVERSATIONS)), None)
        layout = Layout.of(rows, self.prompt_column, None, self.image_column)
        if self.completion_column:
            return dataclasses.replace(layout, answer=require_field(rows, self.completion_column, "completion_column"))
        completion = find_field(rows, "completion")
        if whole and not self.prompt_column:
            if completion and layout.prompt:
                raise UserError(
                    f"it has {label(whole)} and {label(completion)}; choose by prompt_column or completion_column"
                )
            return dataclasses.replace(layout, prompt=whole, answer=completion)
        return dataclasses.replace(layout, answer=None if layout.prompt == whole else completion)

    def prompt_fields(self, layout: Layout, rows: Sequence[Row]) -> list[Field]:
        if layout.prompt is None or (layout.answer is None and not any(_messages(row, layout.prompt) for row in rows)):
            names = ", ".join(dict.fromkeys(name for row in rows for name in row))
            raise UserError(
                f"SFT needs a column of messages, or prompt and completion (there are {names:.200}); "
                "set prompt_column and completion_column"
            )
        return [layout.prompt, *([layout.answer] if layout.answer else [])]

    def content(self, row: Row, layout: Layout) -> Messages:
        messages = _turns(row, layout, layout.prompt, "user")
        if isinstance(system := row.get("system"), str) and system.strip() and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})  # ShareGPT keeps it in a column
        if layout.answer is not None:
            # Only the completion is trained on, also if the prompt has turns of the assistant's.
            messages = [each | {"weight": 0} if each["role"] == "assistant" else each for each in messages]
            messages += _turns(row, layout, layout.answer, "assistant")
        for number, message in enumerate(messages, 1):
            if message["role"] not in _ROLES:
                raise UserError(f"message {number} has the role {message['role']!r:.40}; use {', '.join(_ROLES[:4])}")
            if "function_call" in message:
                raise UserError(
                    f"message {number} has a function_call, which no template shows; write it as tool_calls"
                )
            if message.get("weight", 1) not in (0, 1):
                raise UserError(f"message {number} has the weight {message['weight']!r:.20}; give 0 or 1")
        trained = [place for place in range(len(messages)) if is_trained(messages, place)]
        if not trained:
            raise UserError("it has no turn of the assistant's to train on; add one, or set skip_broken_rows")
        for place in trained:
            if not (messages[place]["content"].strip() or messages[place].keys() & {"tool_calls", "reasoning_content"}):
                raise UserError(f"message {place + 1} is the assistant's, and empty; fill it in, or give it weight: 0")
        return messages[: trained[-1] + 1]

    def facts(self) -> dict[str, str]:
        split = self.training or self.held_out
        assert split is not None
        layout = f"conversations from {' and '.join(map(label, split.fields))}"
        return {"rows": super().facts()["rows"], "layout": layout}

    def _split(self, table: Table, rows: range, balances: bool = False) -> Split:
        tokenizer = self.context.tokenizer
        if (
            tokenizer
            and self.prompting.is_chat
            and (end := Demonstrator(self.prompting).unknown_end_of_turn()) is not None
        ):
            tokenizer.stop_tokens.add(end)
            self.context.warn(
                f"{self.env_id}: the chat template ends a turn with {tokenizer.decode([end], special=True)}, at which "
                "the model does not stop; it is a stop token in this run and its exports"
            )
        split = super()._split(table, rows, balances)
        if "input" in split.columns and ("input",) not in split.fields:
            self.context.warn(f"{table.name}: the column 'input' is not shown to the model; join it to the prompt")
        return split


def _turns(row: Row, layout: Layout, column: Field | None, role: str) -> Messages:
    """A cell's messages. Text is one message of this role."""
    cell = value_at(row, column)
    if role == "assistant" and not (isinstance(cell, str) and cell.strip()) and not as_text(cell):
        raise UserError(f"its {label(column)!r} is empty; fill it in, or set skip_broken_rows")
    if (messages := _messages(row, column)) is not None and column:
        row, column = {label(column): [_from_sharegpt(each) for each in messages]}, (label(column),)
    elif role == "assistant" and isinstance(cell, str):
        return normalised([{"role": role, "content": cell}])
    content = dataclasses.replace(layout, prompt=column).content(row)
    return normalised([{"role": role, "content": content}] if isinstance(content, str) else content)


def _messages(row: Row, column: Field | None) -> list[dict[str, object]] | None:
    """None if the cell holds anything else, such as a completion that is a JSON list."""
    cell = value_at(row, column)
    cell = structure(cell) if isinstance(cell, str) and cell.lstrip().startswith("[") else cell
    if isinstance(cell, list) and cell and all(map(_looks_like_a_message, cell)):
        return cell
    return None


def _looks_like_a_message(item: object) -> bool:
    if not isinstance(item, dict):
        return False
    return item.keys() >= {"from", "value"} or ("role" in item and bool(item.keys() & {"content", "tool_calls"}))


def _from_sharegpt(message: dict[str, object]) -> dict[str, object]:
    if "role" in message or "value" not in message:
        return message
    rest = {key: value for key, value in message.items() if key not in ("from", "value")}
    return rest | {"role": _SHAREGPT_ROLES.get(str(message["from"]), message["from"]), "content": message["value"]}
