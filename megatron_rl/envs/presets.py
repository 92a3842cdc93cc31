"""The environments that Megatron-LM's files name. Each is `DatasetAgent` with other defaults."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from megatron_rl.envs.agent import Context
from megatron_rl.envs.dataset import DatasetAgent
from megatron_rl.envs.layouts import Field, Layout, as_text, find_field, require_field
from megatron_rl.envs.tables import has_splits
from megatron_rl.errors import UserError
from megatron_rl.rewards.builtin import numbers_in
from megatron_rl.rollout import Messages, Row

_INSTRUCTIONS = {
    "tagged": "Work through the problem, and end with the final answer alone in tags, like this: <answer>42</answer>",
    "boxed": "Work through the problem, and end with the final answer alone in a box, like this: \\boxed{42}",
}
_GRADES = ("partial_end_reward", "format_reward", "negative_reward")


class _Preset(DatasetAgent):
    dataset_file: str | None = None
    hf_dataset_name: str | None = None
    chat_mode: bool = True
    assistant_suffix: str | None = None
    _held_out_rows = 1024

    def configure(self, folder: Path) -> None:
        given = vars(self)
        if "dataset" in given and (self.dataset_file or self.hf_dataset_name):
            raise UserError("dataset goes with neither dataset_file nor hf_dataset_name; keep one of them")
        self.dataset = self.dataset_file or self.hf_dataset_name or self.dataset
        if self.dataset != type(self).dataset:  # the preset's config is that of its own dataset
            self.dataset_config = given.get("dataset_config")
        if self.eval_dataset or self.hold_out is not None or not has_splits(self.dataset or "", folder):
            self.eval_split = given.get("eval_split")
        is_on_the_hub = self.dataset == type(self).dataset  # nobody can correct a row on the Hub
        self.skip_broken_rows = given.get("skip_broken_rows", is_on_the_hub)
        self.raw_prompts = self.raw_prompts or not self.chat_mode
        super().configure(folder)

    def open(self, context: Context, trains: bool) -> None:
        super().open(context, trains)
        self.no_effect(["assistant_suffix"], "since the chat template opens the model's turn")
        if self.dataset_file:
            self.no_effect(["hf_dataset_name"], "beside dataset_file")

    def rows_to_hold_out(self, rows: int) -> int:
        """A small local file keeps nine tenths to train on."""
        if self.hold_out is not None or self.held_out is not None:
            return self.hold_out or 0
        return min(self._held_out_rows, rows // 10)


class _MathPreset(_Preset):
    answer_format: Literal["tagged", "boxed"] | None = "tagged"
    partial_end_reward: float = 0.0
    format_reward: float = 0.0
    negative_reward: float = 0.0
    _answer_line = False

    def configure(self, folder: Path) -> None:
        if self.rewards and (grades := [key for key in _GRADES if key in vars(self)]):
            raise UserError(f"{grades[0]} belongs to the preset's own reward, which rewards replaces; keep one")
        options = {key: getattr(self, key) for key in _GRADES} | {"answer_line": self._answer_line}
        self.rewards = self.rewards or [{"function": "marked_math", "name": "math", **options}]
        if self.instruction is None and self.answer_format:
            self.instruction = _INSTRUCTIONS[self.answer_format]
        super().configure(folder)


class GSM8KAgent(_MathPreset):
    env_id = "gsm8k"
    dataset, dataset_config, eval_split = "openai/gsm8k", "main", "test"
    answer_format = "boxed"


class DAPOAgent(_MathPreset):
    """Its prompts ask for a last line of "Answer: …", so nothing is added unless `answer_format` is given."""

    env_id = "dapo"
    dataset, max_rows = "BytedTsinghua-SIA/DAPO-Math-17k", 17_917
    answer_format, _answer_line = None, True

    def content(self, row: Row, layout: Layout) -> str | Messages:
        """A lone message is text, which also a tokenizer with no template can take."""
        content = layout.content(row)
        return content[0]["content"] if isinstance(content, list) and len(content) == 1 else content


class AIMEAgent(_MathPreset):
    env_id = "aime"
    dataset, _held_out_rows = "Maxwell-Jia/AIME_2024", 0

    def open(self, context: Context, trains: bool) -> None:
        super().open(context, trains)
        if self.held_out is None:
            self.held_out = self.training
            context.warn(f"{self.env_id} is evaluated on the rows that it trains on; set evaluation_only: true")


class OpenMathInstructAgent(_MathPreset):
    env_id = "openmath_instruct"
    dataset, max_rows = "nvidia/OpenMathInstruct-2", 328_704


class BigMathAgent(_MathPreset):
    env_id = "bigmath"
    dataset = "SynthLabsAI/Big-Math-RL-Verified"


class CountdownAgent(_Preset):
    env_id = "countdown"
    dataset = "Jiayi-Pan/Countdown-Tasks-3to4"

    def configure(self, folder: Path) -> None:
        self.rewards = self.rewards or ["countdown"]
        super().configure(folder)

    def layout(self, rows: Sequence[Row]) -> Layout:
        return Layout(None, None, find_field(rows, "data_source"))

    def prompt_fields(self, layout: Layout, rows: Sequence[Row]) -> list[Field]:
        return [require_field(rows, name, "Countdown") for name in ("nums", "target")]

    def content(self, row: Row, layout: Layout) -> str:
        cells = {name.strip().casefold(): value for name, value in row.items()}
        numbers, target = numbers_in(cells.get("nums")), as_text(cells.get("target"))
        if not numbers or not (isinstance(target, str) and target.strip().removeprefix("-").isdecimal()):
            raise UserError("nums must list numbers, and target must be a whole one; correct the row")
        return (
            f"Reach {target.strip()} from the numbers {', '.join(map(str, numbers))}. Use each of them exactly once, "
            "with + - * / and brackets. End with the expression alone in tags, like this: <answer>(2 + 3) * 4</answer>"
        )


PRESETS = {
    preset.__name__: preset
    for preset in (GSM8KAgent, DAPOAgent, AIMEAgent, OpenMathInstructAgent, BigMathAgent, CountdownAgent)
}
