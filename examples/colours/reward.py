"""The example's reward."""

import re


def names_the_colour(completions: list[str], answer: list[str], **other: object) -> list[float]:
    """1 if the first word is the answer."""
    return [
        float(re.findall(r"[a-z]+", text.lower())[:1] == [gold]) for text, gold in zip(completions, answer, strict=True)
    ]
