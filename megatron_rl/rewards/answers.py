"""Finding the final answer in a response. Nothing here evaluates the text."""

import re
from typing import NamedTuple

from megatron_rl.rewards.reasoning import without_reasoning

_CONCLUSION_MARKERS = ("<conclude>", "**Final Answer**")
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_ANSWER_LINE = re.compile(r"^[ \t*#]*(?:final )?answer[ \t*]*:[\s*]*(\S.*)", re.I | re.M)
_STATEMENT = re.compile(
    r"(?:\bthe (?:final |correct |right )?answer is\b|^[ \t*#]*(?:final )?answer[ \t*]*:"
    r"|(?<!#)#{4,}+(?=[^a-z\n]{1,200}$))[\s:*]*",
    re.I | re.M,
)
_GOLD_LINE = re.compile(r"(?:####|A:|Answer:)[ \t]*(\S.*)")
_MATH_SPAN = re.compile(r"\$\$([^$]+)\$\$|(?<![\\\d])\$([^$\n]+)\$(?!\d)|\\\((.{1,999}?)\\\)|\\\[(.{1,999}?)\\\]", re.S)
_NUMBER = re.compile(
    r"(?:(?<![\w)])[-−–]\$?)?(?:\\[dt]?frac\{\d+\}\{\d+\}|(?<![\d^])(?<!\^\{)"
    r"(?:(?:\d{1,3}(?:,\d{3}){1,20}|(?<![.,])[1-9]\d{0,2}"
    r"(?:(?:[ \xa0\u202f\u2009]|\\,|\{,\})\d{3}){1,20})(?!\d)(?:\.\d+)?"
    r"|\d{4}-\d\d-\d\d|\d{1,2}(?::\d\d){1,2}(?!\d)(?: ?[apAP]\.?[mM]\b)?"
    r"|\d+(?:\.\d+)?[eE][-+]?\d+\b|\d+(?:\.\d+)?|(?<![\w.])\.\d+)(?:/\d+|\^\{?-?\d+\}?)?)(?:\s?\\?%)?"
)
_WORD = re.compile(r"(?<![\\A-Za-z])(?!(?:pi|sqrt|sin|cos|tan|log|ln|or|and)\b)[A-Za-z]{2,}")
_BRACED_TEXT = re.compile(r"\\(?:text\w*|mbox|mathrm|operatorname|begin|end)\{[^{}]*\}")
_VALUE_AND_WORDS = re.compile(
    r"(?:about |approximately |exactly )?(\W{0,2}\d[\d.,/%]* [A-Za-z][^\d=]*|\W{0,2}\d[\d.,/%]*)"
)
_TUPLE = re.compile(r"[(\[] ?-?[\d./]+(?:, ?-?[\d./]+){1,9} ?[)\]]\W{0,9}$")
# Between two values, these make them one answer: a list, or a hedge.
_HEDGES = "and|or|maybe|perhaps|possibly|probably|alternatively|else|either|also|it|is|could|might|may|can|be|about"
_JOINER = re.compile(
    rf"(?:[\s,;$*~/&.?]|\\[,; ()\[\]]|\\q?quad\b|\\text\w*\{{|\}}|\b(?:{_HEDGES})\b|\\?[a-z]+(?:_\{{?\d\}}?)? ?=)*+",
    re.I,
)
_OR = re.compile(r"\b(?:or|alternatively|maybe|perhaps|possibly)\b", re.I)
_CHOICE = re.compile(r"\(?[A-J](?:\)|[.:](?=\s)|$)")
_LONGEST_JOINER, _LONGEST_ANSWER = 80, 2000


class Marked(NamedTuple):
    answer: str
    rest: str
    """What the response goes on to say."""


def conclusion(response: str) -> str:
    """The response without its reasoning."""
    response = without_reasoning(response)  # first, since reasoning holds such markers too
    for marker in _CONCLUSION_MARKERS:
        response = response.rpartition(marker)[2]
    return response


def last_box(text: str) -> Marked | None:
    """The last `\\boxed{…}` that is not empty and whose braces balance, with any that are joined to it."""
    boxes = {box.end() - 1: box.start() for box in _BOX.finditer(text)}
    opened, found = list[int](), list[_Span]()
    for brace in _BRACE.finditer(text):
        if brace[0] == "{":
            opened.append(brace.start())
        elif brace[0] == "}" and opened and (start := opened.pop()) in boxes:
            is_innermost = not found or start > found[-1].start
            if is_innermost and (answer := text[start + 1 : brace.start()].strip()):
                found.append(_Span(boxes[start], brace.end(), answer))
    return _last_of(found, text)


def last_tagged(text: str) -> Marked | None:
    found, start = list[_Span](), None
    for tag in re.finditer("</?answer>", text):
        if tag[0] == "<answer>":
            start = tag
        elif start is not None:
            found.append(_Span(start.start(), tag.end(), text[start.end() : tag.start()].strip()))
            start = None
    return _last_of(found, text)


class _Span(NamedTuple):
    start: int
    end: int
    answer: str


def _last_of(spans: list[_Span], text: str) -> Marked | None:
    """The last one. Those that only commas, "and" or "or" part from it are values of the same answer."""
    if not spans:
        return None
    values, rest = [spans[-1].answer], text[spans[-1].end :]
    for earlier, later in zip(spans[-2::-1], spans[:0:-1], strict=True):
        if not _joins(text[earlier.end : later.start]):
            break
        values.append(earlier.answer)
    return Marked(", ".join(dict.fromkeys([*reversed(values), *_alternative(rest)])), rest)


def _joins(gap: str) -> bool:
    """A new sentence is a fresh start, unless it offers an alternative."""
    is_filler = len(gap) <= _LONGEST_JOINER and _JOINER.fullmatch(gap)
    if not is_filler:  # such as "dollars, or perhaps"
        return len(gap) <= _LONGEST_JOINER and bool(re.fullmatch(r"[^.\n\d]*\bor\b(?! rather)[^.\n\d]*", gap))
    return "." not in gap or bool(_OR.search(gap))


def _alternative(rest: str) -> list[str]:
    """An unmarked value that is offered straight after a marked one, as in "or 8"."""
    gap = _JOINER.match(rest := rest[: 2 * _LONGEST_JOINER].replace("(", " ").replace(")", " "))
    value = (
        gap
        and _OR.search(gap[0])
        and (_NUMBER.match(rest, gap.end()) or re.compile(r"[A-J]\b(?! \w)").match(rest, gap.end()))
    )
    return [value[0]] if value else []


def last_answer_line(text: str) -> Marked | None:
    lines = list(_ANSWER_LINE.finditer(text))
    return Marked(lines[-1][1].strip(), text[lines[-1].end() :]) if lines else None


def marked_answer(response: str, answer_line: bool = False) -> Marked | None:
    """The last answer in `<answer>` tags or a box, or with `answer_line` after `Answer:`."""
    text = conclusion(response)
    box, others = last_box(text), filter(None, [last_tagged(text), last_answer_line(text) if answer_line else None])
    outer = min(others, key=lambda marked: len(marked.rest), default=None)
    if outer is None or box is None:
        return outer or box
    if len(box.rest) >= len(outer.rest) and (inner := last_box(outer.answer)):
        return Marked(inner.answer, outer.rest)
    last, earlier = sorted((outer, box), key=lambda marked: len(marked.rest))
    gap = re.split(r"<answer>|\\boxed", earlier.rest, maxsplit=1)[0]
    return Marked(f"{earlier.answer}, {last.answer}", last.rest) if _joins(gap) and _OR.search(gap) else last


def final_answer(response: str) -> str | None:
    """The last answer that is marked or stated; else the last number."""
    if marked := marked_answer(response):
        return stated_after(marked) or value_in(marked.answer)
    text = conclusion(response)
    return _stated(text) or _last_number(text)


def stated_after(marked: Marked) -> str | None:
    """A value that the response goes on to call its answer. Prose, or a rounding, takes nothing back."""
    if (stated := _stated(marked.rest, only_values=True)) is None or not re.search(r"\w", stated):
        return None
    return (
        stated if not count_words(stated) or re.search(r"\d", stated) or re.fullmatch(r"[A-Z]\w*\W?", stated) else None
    )


def value_in(answer: str) -> str:
    """A marked answer, without the sentence that may be around it."""
    if len(answer) > _LONGEST_ANSWER or not count_words(answer) or _CHOICE.match(answer):
        return answer
    return _stated(answer) or _stated(f"Answer: {answer}") or answer


def gold_in(text: str) -> str:
    """A dataset's answer as it stands, or the end of a worked solution."""
    text = text.strip()
    if "</answer>" in text and (tagged := last_tagged(text)):
        text = tagged.answer
    last = text.rpartition("\n")[2]
    if line := _GOLD_LINE.match(last, max(0, last.rfind("####"))):
        text = line[1]
    if "\\" in text and (box := last_box(text)):
        return box.answer
    return (_stated(text) or text) if "nswer" in text or "####" in text else text


def count_words(text: str) -> int:
    """Those of prose, not of a formula."""
    return len(_WORD.findall(_BRACED_TEXT.sub("", text)))


def _stated(text: str, only_values: bool = False) -> str | None:
    """The value straight after the last "the answer is", or else the last number of the prose there."""
    if not (statements := list(_STATEMENT.finditer(text))):
        return None
    rest = re.sub(r"\*\*|`", "", text[statements[-1].end() :]).strip()
    span = _MATH_SPAN.match(rest)
    if (
        span
        and not re.match(r"\s*(,|or\b|and\b)\s*(\$|\\\(|\d)", rest[span.end() :])
        and not _alternative(rest[span.end() :])
    ):
        return _formula(span)
    if _CHOICE.match(rest):
        return rest.partition("\n")[0]
    clause, *later = re.split(r"\n|[.!]\s|, (?=[a-z]{2})| because ", rest, maxsplit=1)
    if alternative := _alternative(rest[len(clause) :]):
        return f"{clause} or {alternative[0]}"
    opens_a_derivation = later and ("=" in clause or ("\n" in statements[-1][0] and re.match(r"1\. \w", rest)))
    if re.search(r"\b(not|or)\b", clause) or not (count_words(clause) or opens_a_derivation):
        return None if only_values and re.search(r"\bnot\b", clause) else clause
    if only_values:
        numbers = [number[0] for number in _NUMBER.finditer(clause)]
        is_vague = opens_a_derivation or len(numbers) > 1 or re.search(r"about|approx|around|roughly", clause)
        return None if is_vague else _last_number(clause) or clause
    if not opens_a_derivation and (value := _VALUE_AND_WORDS.fullmatch(clause[:_LONGEST_ANSWER])):
        return value[1]
    return _last_number(rest) or clause


def _last_number(text: str) -> str | None:
    if not (numbers := list(_NUMBER.finditer(text))):
        return None
    for span in _MATH_SPAN.finditer(text):  # the 2 of $\sqrt{2}$ is no answer, nor the 6 of $(7, 6)$
        if span.start() < numbers[-1].start() < span.end() and re.search(
            r"[\\^]|[(\[].*,", _formula(span)[:_LONGEST_ANSWER]
        ):
            return ", ".join([*_offered_before(numbers, span.start(), text), _formula(span).rpartition("=")[2]])
    end = numbers[-1].end()
    if point := _TUPLE.search(text[max(0, end - _LONGEST_JOINER) : end + 2]):
        return point[0].rstrip(" .$")
    scale = re.match(r" (?:hundred|thousand|[mb]illion)\b", text[end:])
    last = numbers[-1][0] + (scale[0] if scale else "")
    return ", ".join(dict.fromkeys([*_offered_before(numbers, numbers[-1].start(), text), last]))


def _offered_before(numbers: list[re.Match[str]], start: int, text: str) -> list[str]:
    """The numbers that lead up to the value at `start` as alternatives, or as a list."""
    values, gaps = list[str](), ""
    for number in reversed([each for each in numbers if each.end() <= start][-_LONGEST_JOINER:]):
        gap = text[number.end() : start]
        if not _joins(gap) or not re.search(r",|\band\b|" + _OR.pattern, gap, re.I):
            break
        values.insert(0, number[0])
        start, gaps = number.start(), gaps + gap
    return values if len(values) > 1 or _OR.search(gaps) or re.fullmatch(r"\W*and\W*", gaps) else []  # "In 2020, 18"


def _formula(span: re.Match[str]) -> str:
    return next(filter(None, span.groups()))
