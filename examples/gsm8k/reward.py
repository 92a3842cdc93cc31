"""A reward for GSM8K, whose gold answer is the number after `#### `."""

import re
from decimal import Decimal

_BOX = re.compile(r"\\boxed\{(.*)")
_NUMBER = re.compile(r"(?<![\d)])-?\d[\d,]*(?:\.\d+)?")


def final_number(completions: list[str], answer: list[str], finish_reasons: list[str], **other: object) -> list[float]:
    """1 if the model stopped by itself, and its boxed number (or else its last one) is the gold answer."""
    return [
        float(reason == "stop" and _stated(text) == _stated(gold.rpartition("#### ")[2]))
        for text, gold, reason in zip(completions, answer, finish_reasons, strict=True)
    ]


def _stated(text: str) -> Decimal | None:
    text = text.rpartition("</think>")[2].replace("{,}", ",").replace("\\!", "")
    boxes = _BOX.findall(text)
    numbers = _NUMBER.findall(boxes[-1])[:1] if boxes else _NUMBER.findall(text)[-1:]
    return Decimal(numbers[0].replace(",", "")) if numbers else None
