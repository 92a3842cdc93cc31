"""The built-in rewards for mathematics. They are apart from the rest because sympy is slow to import."""

import logging
import re
from math import gcd

import sympy
from latex2sympy2_extended import NormalizationConfig
from math_verify import LatexExtractionConfig, parse, verify

from megatron_rl.rewards import answers
from megatron_rl.rewards.verdict import Verdict

# LaTeX alone, as math-verify hands plain expressions to Python's eval. Its list of units would turn 2ab into 2.
_LATEX = [
    LatexExtractionConfig(
        normalization_config=NormalizationConfig(units=False, malformed_operators=True, nits=True, boxed="none")
    )
]
_RELATIVE_TOLERANCE = 1e-4
_NO_UNIT = r"(?![\s~]*(?:pi|e|i|or|and|[ap]\.?m|hundred|thousand|[mb]illion|trillion|squared|cubed|factorial)s?\b)"
_UNIT = re.compile(
    rf"(?<=[\w}})])(?:(?:\s|~|\\[ ,;])*\\(?:text(?:bf|it|rm|normal)?|mbox|mathrm)"
    rf"\{{{_NO_UNIT}[^{{}}\d]*\}}(?:\^\{{?\d\}}?)?)+$"
)
_NUMBER_AND_UNIT = re.compile(rf"(-?[\d.,/]*\d)\s{_NO_UNIT}(?:[A-Za-z]{{2}}[A-Za-z\s'/-]*|[mgsL](?:/\w+)?)(?:\^\d)?")
_PERCENT = re.compile(r"(?<=[\d}])\s*(?:\\?%|percent|\\text\{\s*(?:\\?%|percent)\})$")
_THOUSANDS = re.compile(r"(?:^|(?<==)) ?-?[1-9]\d{0,2}((, ?|\\,)0\d\d|(,|\\,| )\d{3})+(\.\d+)?$")
_TEXT_COMMAND = re.compile(r"\\(?:text\w*|math(?:rm|bf)|mbox)\{([^{}]*)\}")
_CHOICE = re.compile(
    r"(?:(?i:option|choice) )?(?:\(([A-J])\)|([A-J])(?:\)|:(?![A-Z]\b)|\.(?!\w)| [-–] (?=[A-Za-z]{2})|$))[.:\\ ~]*(.*)"
)
_FURTHER_CHOICE = re.compile(
    r"(?<![\w\\(])\(([A-J])\)|(?<![\w(,] )(?<![\w(])([A-J])[):]"
    r"|(?:\b(?i:or|maybe|perhaps|it is|it's)|^ (?:and|[,;/])) ?\(?([A-J])\b(?! [a-z])"
)
# As formulas, these would be worked out: 2020-01-02 would equal 2020-02-01.
_DATE_OR_SCORE = re.compile(r"\d+(?:-\d+)+|\d+([./])\d+\1\d+")
_DATE_PART = re.compile(r"[1-9]\d*|0(?!\d)|[^\d ]")
_TIME = re.compile(r"0?(\d{1,2})((?::[0-5]\d){1,2}) ?(?:([ap])\.?m\.?)?", re.I)
_LONGEST_ANSWER = 10_000
_SPELLINGS = [
    (r"^(-?[\d.]+)[eE]\+?(-?)0*(\d+)$", r"\1 \\times 10^{\2\3}"),
    (r"^(-?\d+) (\d+)/(\d+)$", r"\1\\frac{\2}{\3}"),
    (r"√(\d+|\w)|√\(([^()]*)\)", r"\\sqrt{\1\2}"),
    (r"π|(?<![\\A-Za-z])pi\b", r"\\pi "),
]
# As formulas, ABCD would equal DCBA, and a number would lose its base.
_COMPARED_AS_TEXT = re.compile(r"[A-Za-z]{2,}|\w+_\{?\d+\}?")

# Its own time limits need signals, which work only on a main thread, and it warns when they are off.
logging.getLogger("math_verify").setLevel(logging.ERROR)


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


def equivalent(gold: str, answer: str) -> bool:
    """By math-verify. A call may never return: run it in a worker."""
    if len(answer) > _LONGEST_ANSWER:
        return False
    if gold == answer:
        return True
    if (choice := _choice(answer)) is not None:  # "(C) 12" gives both
        letters, value = choice
        if len(letters) > 1:
            return not _choice(gold) and _values_agree(gold, answer)
        if (wanted := _choice(gold)) is not None and len(wanted[0]) == 1:
            return wanted[0] == letters
        if value:
            return _values_agree(gold, value)
    # The same value twice, as in "1/2 or 0.5", is no hedge.
    forms = re.split(r", | or ", answer)
    if _values_agree(gold, answer):
        return True
    others = [form for form in forms if not _values_agree(gold, form)] if 1 < len(forms) < 4 else forms
    return len(others) < len(forms) and all(is_rounding(gold, form) for form in others)


def is_rounding(gold: str, text: str) -> bool:
    """Whether it is a decimal that gives the gold fraction or root to two digits or more."""
    decimal = re.fullmatch(r"-?\d*\.(\d+)", text := text.strip("$ ."))
    if (
        not decimal
        or len(text.lstrip("-0.").replace(".", "")) < 2
        or re.fullmatch(r"-?[\d.,]+", gold := _bare(gold)[0])
    ):
        return False
    exact = _real_number(parse(f"$${gold}$$", _LATEX, parsing_timeout=None))
    return exact is not None and bool(abs(exact.evalf() - float(text)) <= 10 ** -len(decimal[1]))


def _choice(text: str) -> tuple[set[str], str] | None:
    """If it starts with a choice's letter: every choice that it names, and what follows the first."""
    if not (found := _CHOICE.fullmatch(_plain(text))):
        return None
    if re.fullmatch(r"(?:[A-J]\W+)+[A-J]\W*", found[3]):  # nothing but letters
        return {found[1] or found[2], *re.findall("[A-J]", found[3])}, found[3]
    further = [] if re.search(r"\bare (wrong|incorrect)", found[3]) else _FURTHER_CHOICE.findall(f" {found[3]}")
    return {found[1] or found[2], *map("".join, further)}, found[3]


def _plain(text: str) -> str:
    return " ".join(_TEXT_COMMAND.sub(r"\1", text).replace("$", "").replace("\\!", "").split()).strip("* ")


def _times_agree(gold: re.Match[str], answer: str) -> bool | None:
    """None if the gold one may well be a ratio, being in lowest terms, and the answer is no time."""
    if (given := _TIME.fullmatch(answer)) is None:
        is_ratio = not gold[3] and len(gold[2]) == 3 and gold[2][1] != "0" and gcd(int(gold[1]), int(gold[2][1:])) == 1
        return None if is_ratio else False
    halves = {half.lower() for half in (gold[3], given[3]) if half}
    return gold.group(1, 2) == given.group(1, 2) and len(halves) < 2


def _values_agree(gold: str, answer: str) -> bool:
    plain_gold, plain_answer = (
        _plain(text).replace("\\ ", " ").replace("–", "-").removesuffix(".") for text in (gold, answer)
    )
    if _DATE_OR_SCORE.fullmatch(plain_gold):
        return _DATE_PART.findall(plain_gold) == _DATE_PART.findall(plain_answer)
    if (time := _TIME.fullmatch(plain_gold)) and (verdict := _times_agree(time, plain_answer)) is not None:
        return verdict
    (gold, gold_is_percent), (answer, answer_is_percent) = _bare(gold), _bare(answer)
    if not gold or not answer:
        return False
    if gold_is_percent != answer_is_percent:  # 50% is 50, and also 0.5
        share, other = (gold, answer) if gold_is_percent else (answer, gold)
        if _equal(rf"\frac{{{share}}}{{100}}", other):
            return True
    return _equal(gold, answer)


def _bare(text: str) -> tuple[str, bool]:
    """Without dollar and degree signs, units and a final period; and whether it had a percent sign."""
    text = re.sub(r"\\?\$|(?<!\\)\\[()]|\\! ?|°[CF]?|[€£]", "", " ".join(text.split()))
    text = re.sub("[−–]", "-", text).replace("{,}", ",").strip(" *").removesuffix(".").strip(" *")
    text, percent_signs = _PERCENT.subn("", re.sub(r"^\\text(?:bf)?\{ ?(\d[^{}]*)\}$", r"\1", text))
    if measure := _NUMBER_AND_UNIT.fullmatch(text):
        text = measure[1]
    text = _THOUSANDS.sub(lambda number: re.sub(r"[\\, ]", "", number[0]), _UNIT.sub("", text))
    for pattern, spelling in _SPELLINGS:
        text = re.sub(pattern, spelling, text)
    return text, percent_signs > 0


def _equal(gold: str, answer: str) -> bool:
    if gold == answer:
        return True
    if _COMPARED_AS_TEXT.fullmatch(gold) and _COMPARED_AS_TEXT.fullmatch(answer):
        return re.sub("[{}]", "", gold).casefold() == re.sub("[{}]", "", answer).casefold()
    if re.fullmatch(r"[\d.]+( [\d.]+)+|0,\d+", answer) or re.fullmatch(r"0,\d+", gold):  # it would add, or drop the 0
        return False
    expected, given = (parse(f"$${text}$$", _LATEX, parsing_timeout=None) for text in (gold, answer))
    first, second = _real_number(expected), _real_number(given)
    if first is None or second is None:
        return bool(verify(expected, given, timeout_seconds=None))
    # math-verify rounds, so it would take 0.0000001 for 0.0000002, and 10^{-20} for 10^{-30}.
    is_decimal = first.has(sympy.Float) or second.has(sympy.Float)
    first, second = first.evalf(50), second.evalf(50)
    if not is_decimal:
        is_apart = first != 0 and second != 0 and abs(first - second) > abs(first) * 1e-40
        return not is_apart and bool(verify(expected, given, timeout_seconds=None))
    is_whole = any(float(number % 1) == 0 for number in (first, second))
    return bool(abs(first - second) <= abs(first) * (1e-14 if is_whole else _RELATIVE_TOLERANCE))


def _real_number(parsed: list[object]) -> sympy.Expr | None:
    """The value of a number, or of `x = number`; otherwise None."""
    value = parsed[0] if parsed else None
    if isinstance(value, sympy.Eq) and value.lhs.is_Symbol:
        value = value.rhs
    if not isinstance(value, sympy.Expr) or not value.is_number:
        return None
    try:
        return value if value.evalf().is_Float or value.is_zero else None
    except (ArithmeticError, ValueError, TypeError):
        return None
