"""The quickstart's reward."""

import re


def right_and_finished(
    completions: list[str], answer: list[int], finish_reasons: list[str], **other: object
) -> list[float]:
    """1 if the model stopped by itself and the last number it wrote is the answer."""
    return [
        float(reason == "stop" and re.findall(r"\d+", text)[-1:] == [str(gold)])
        for text, gold, reason in zip(completions, answer, finish_reasons, strict=True)
    ]
