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
_NO_UNIT = r"(?![\s~]*(?:pi|e|i|or|and|hundred|thousand|[mb]illion|trillion|squared|cubed|factorial)s?\b)"
_UNIT = re.compile(
    rf"(?<=[\d}}])(?:(?:\s|~|\\[ ,;])*\\(?:text|mbox|mathrm)\{{{_NO_UNIT}[^{{}}\d]*\}}(?:\^\{{?\d\}}?)?)+$"
)
_NUMBER_AND_WORDS = re.compile(rf"(-?[\d.,/]*\d)\s{_NO_UNIT}\s*[A-Za-z]{{2}}[A-Za-z\s'-]*")
_PERCENT = re.compile(r"(?<=[\d}])\s*(?:\\?%|percent|\\text\{\s*(?:\\?%|percent)\})$")

# Its own time limits need signals, which work only on a main thread, and it warns when they are off.
logging.getLogger("math_verify").setLevel(logging.ERROR)


def equivalent(gold: str, answer: str) -> bool:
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
    text = re.sub(r"\\?\$|(?<!\\)\\[()]|\\! ?|[°€£]", "", " ".join(text.split()))
    text = text.replace("−", "-").replace("{,}", ",").strip(" *").removesuffix(".").strip(" *")
    text, percent_signs = _PERCENT.subn("", text)
    if prose := _NUMBER_AND_WORDS.fullmatch(text):
        text = prose[1]
    text = _UNIT.sub("", text)
    if re.fullmatch(r"-?\d{1,3}((, ?|\\,)0\d\d|(,|\\,)\d{3})+(\.\d+)?", text):
        text = re.sub(r"[\\, ]", "", text)
    return text, percent_signs > 0


def _equal(gold: str, answer: str) -> bool:
    if gold == answer:
        return True
    expected, given = (parse(f"$${text}$$", _LATEX, parsing_timeout=None) for text in (gold, answer))
    first, second = _real_number(expected), _real_number(given)
    # math-verify rounds decimals to six places, so it would take 0.0000001 for 0.0000002.
    if first is not None and second is not None and (first.has(sympy.Float) or second.has(sympy.Float)):
        first, second = first.evalf(30), second.evalf(30)
        is_whole = any(float(number % 1) == 0 for number in (first, second))
        return bool(abs(first - second) <= abs(first) * (1e-14 if is_whole else _RELATIVE_TOLERANCE))
    return bool(verify(expected, given, timeout_seconds=None))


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
