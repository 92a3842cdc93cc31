"""The built-in rewards, which have the signature of users' own. Their keyword-only arguments are their options."""

import re
from fractions import Fraction

from megatron_rl.errors import UserError
from megatron_rl.rewards import answers, arithmetic
from megatron_rl.rewards.verdict import Verdict

VERIFIERS = {
    "math": "megatron_rl.rewards.math_answers:math",
    "marked_math": "megatron_rl.rewards.math_answers:marked_math",
    "exact_match": f"{__name__}:exact_match",
    "countdown": f"{__name__}:countdown",
    "code": "megatron_rl.rewards.code:code",
    "judge": f"{__name__}:left_to_the_judge",
}
SHAPING = {
    "format": f"{__name__}:well_formed",
    "length": f"{__name__}:length",
    "classifier": f"{__name__}:left_to_the_classifier",
}


def exact_match(
    final_turns: list[str],
    gold_answers: list[str | None],
    finish_reasons: list[str],
    *,
    ignore_case: bool = False,
    require_stop: bool = True,
) -> list[float | None]:
    """1 if the marked answer, or else the whole conclusion, is the gold one apart from white space."""

    def words(text: str) -> list[str]:
        return (text.casefold() if ignore_case else text).split()

    def score(text: str, gold: str, reason: str) -> float:
        marked = answers.marked_answer(text)
        given = [answers.conclusion(text) if marked is None else marked.answer]
        if marked and (stated := answers.stated_after(marked)):
            is_its_first_clause = re.match(rf"{re.escape(stated)}[.!,](\s|$)", marked.answer)
            is_the_same = is_its_first_clause or answers.are_a_choice_and_its_text(marked.answer, stated)
            given = [*given, stated] if is_the_same else [stated]
        return float((reason == "stop" or not require_stop) and words(gold) in map(words, given))

    rows = zip(final_turns, gold_answers, finish_reasons, strict=True)
    return [None if gold is None else score(text, gold, reason) for text, gold, reason in rows]


def countdown(final_turns: list[str], nums: list[object], target: list[object]) -> list[Verdict | None]:
    """1 if the tagged expression uses each number once and equals the target; 0.1 if it is only tagged."""

    def grade(text: str, numbers: object, goal: object) -> Verdict:
        if (tagged := answers.last_tagged(answers.conclusion(text))) is None:
            return Verdict(0.0, False)
        expression, *claims = (answers.last_box(tagged.answer) or tagged).answer.replace("$", "").split("=")
        reaches = all(arithmetic.evaluate(side) == Fraction(str(goal)) for side in (expression, *claims))
        right = reaches and sorted(numbers_in(expression)) == sorted(numbers_in(numbers))
        return Verdict(1.0 if right else 0.1, right)

    rows = zip(final_turns, nums, target, strict=True)
    return [None if numbers is None or goal is None else grade(text, numbers, goal) for text, numbers, goal in rows]


def left_to_the_judge(final_turns: list[str]) -> list[float]:
    """A rule that accepts nothing, so that the reward's judge sees every finished response."""
    return [0.0] * len(final_turns)


def left_to_the_classifier(prompts: list[object], completions: list[object]) -> list[None]:
    """Says what a classifier reads. The scorer asks the reward's model in its place."""
    return [None] * len(completions)


def numbers_in(value: object) -> list[Fraction]:
    """From a list, or from the text that a CSV file has in its place."""
    return [Fraction(number) for number in re.findall(r"[0-9]*\.[0-9]+|[0-9]+", str(value))]


def well_formed(final_turns: list[str], *, pattern: str | None = None) -> list[float]:
    """1 if the whole response matches the regular expression; without one, if it marks an answer."""
    if pattern is None:
        return [float(bool((marked := answers.marked_answer(text)) and marked.answer)) for text in final_turns]
    try:
        compiled = re.compile(pattern, re.DOTALL)
    except re.error as error:
        raise UserError(f"pattern is no regular expression ({error}); correct it") from None
    return [float(bool(compiled.fullmatch(text.strip()))) for text in final_turns]


def length(completion_ids: list[list[int]], *, free_tokens: int = 0, per_tokens: int = 1000) -> list[float]:
    """−1 for every `per_tokens` tokens beyond the first `free_tokens`."""
    if per_tokens <= 0 or free_tokens < 0:
        raise UserError("per_tokens must be positive, and free_tokens 0 or more")
    if None in completion_ids:
        raise UserError("needs token ids; pass --hf-model, or give each row its completion_ids")
    return [min(0, free_tokens - len(ids)) / per_tokens for ids in completion_ids]
