"""The built-in rewards for mathematics. They are apart from the rest because sympy is slow to import."""

from megatron_rl.rewards import answers
from megatron_rl.rewards.equivalence import equivalent, is_rounding
from megatron_rl.rewards.verdict import Verdict


def math(
    final_turns: list[str], gold_answers: list[str | None], finish_reasons: list[str], *, require_stop: bool = True
) -> list[float | None]:
    """1 if the response ended by itself and its final answer equals the gold one, else 0."""

    def score(text: str, gold: str, reason: str) -> float:
        if (reason != "stop" and require_stop) or (answer := answers.final_answer(text)) is None:
            return 0.0
        if equivalent(gold, answer):
            return 1.0
        marked = answers.marked_answer(text)
        if marked and marked.answer == gold and answers.stated_after(marked) is None:  # such as "March 3"
            return 1.0
        boxed = answers.value_in(marked.answer) if marked else answer
        return float(boxed != answer and _restates(gold, boxed, answer) and equivalent(gold, boxed))

    rows = zip(final_turns, gold_answers, finish_reasons, strict=True)
    return [None if gold is None else score(text, gold, reason) for text, gold, reason in rows]


def marked_math(
    final_turns: list[str],
    gold_answers: list[str | None],
    finish_reasons: list[str],
    *,
    partial_end_reward: float = 0.0,
    format_reward: float = 0.0,
    negative_reward: float = 0.0,
    answer_line: bool = False,
) -> list[Verdict | None]:
    """Megatron-LM's grades. The answer must be in tags or a box, or with `answer_line` after `Answer:`."""

    def grade(text: str, gold: str, reason: str) -> Verdict:
        marked = answers.marked_answer(text, answer_line)
        if marked is None:
            return Verdict(negative_reward, False)
        answer, stated = answers.value_in(marked.answer), answers.stated_after(marked)
        is_kept = stated is None or _restates(gold, answer, stated) or equivalent(gold, stated)
        if reason != "stop" or not (is_kept and (marked.answer == gold or equivalent(gold, answer))):
            return Verdict(format_reward, False)
        # Closing the formula or the sentence around a box is no trailing text.
        return Verdict(partial_end_reward if marked.rest.strip("$\\])}.* \t\n") else 1.0, True)

    rows = zip(final_turns, gold_answers, finish_reasons, strict=True)
    return [None if gold is None else grade(text, gold, reason) for text, gold, reason in rows]


def _restates(gold: str, marked: str, stated: str) -> bool:
    """Whether a later statement keeps a right marked answer valid, though it is not equal to it."""
    return answers.are_a_choice_and_its_text(marked, stated) or is_rounding(gold, stated)
