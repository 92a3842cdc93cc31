"""Whether two mathematical answers are equal, by math-verify. A call may never return: run it in a worker."""

import logging
import re
from typing import Any

import sympy
from latex2sympy2_extended import NormalizationConfig
from math_verify import LatexExtractionConfig, parse, verify

# LaTeX alone, as math-verify hands plain expressions to Python's eval. Its list of units would turn 2ab into 2.
_LATEX = [
    LatexExtractionConfig(
        normalization_config=NormalizationConfig(units=False, malformed_operators=True, nits=True, boxed="none")
    )
]
_RELATIVE_TOLERANCE = 1e-4
_NO_UNIT = r"(?![\s~]*(?:pi|e|i|or|and|[ap]\.?m|hundred|thousand|[mb]illion|trillion|squared|cubed|factorial)s?\b)"
_UNIT = re.compile(
    rf"(?<=[\w}})])(?:(?:\s|~|\\[ ,;])*\\(?:text|mbox|mathrm)\{{{_NO_UNIT}[^{{}}\d]*\}}(?:\^\{{?\d\}}?)?)+$"
)
_NUMBER_AND_UNIT = re.compile(rf"(-?[\d.,/]*\d)\s{_NO_UNIT}(?:[A-Za-z]{{2}}[A-Za-z\s'/-]*|[mgsL](?:/\w+)?)(?:\^\d)?")
_PERCENT = re.compile(r"(?<=[\d}])\s*(?:\\?%|percent|\\text\{\s*(?:\\?%|percent)\})$")
_THOUSANDS = re.compile(r"(?:^|(?<==)) ?-?[1-9]\d{0,2}((, ?|\\,)0\d\d|(,|\\,| )\d{3})+(\.\d+)?$")
_CHOICE = re.compile(r"\\(?:text|textbf|mathrm)\{\(([A-E])\) ?\}[\\ ~]*(.+)")
_SPELLINGS = [
    (r"^(-?[\d.]+)[eE]\+?(-?)0*(\d{2,}|(?<=[-+0])\d)$", r"\1 \\times 10^{\2\3}"),
    (r"^(-?\d+) (\d+)/(\d+)$", r"\1\\frac{\2}{\3}"),
    (r"√(\d+|\w)|√\(([^()]*)\)", r"\\sqrt{\1\2}"),
    (r"π|(?<![\\A-Za-z])pi\b", r"\\pi "),
]
# As formulas, ABCD would equal DCBA, and a number would lose its base.
_COMPARED_AS_TEXT = re.compile(r"[A-Za-z]{2,}|\w+_\{?\d+\}?")

# Its own time limits need signals, which work only on a main thread, and it warns when they are off.
logging.getLogger("math_verify").setLevel(logging.ERROR)


def equivalent(gold: str, answer: str) -> bool:
    if choice := _CHOICE.fullmatch(answer.strip()):  # "(C) 12" gives both
        return gold.strip(" ()") == choice[1] or equivalent(gold, choice[2]) or gold == answer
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


def _real_number(parsed: list[Any]) -> Any:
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
