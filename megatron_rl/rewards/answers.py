"""Finding the final answer in a response. Nothing here evaluates the text."""

import re
from typing import NamedTuple

from megatron_rl.rewards.reasoning import without_reasoning

_CONCLUSION_MARKERS = ("<conclude>", "**Final Answer**")
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_ANSWER_LINE = re.compile(r"^[ \t*#]*(?:final )?answer[ \t*]*:[\s*]*(\S.*)", re.I | re.M)
_STATEMENT = re.compile(
    r"(?:\bthe (?:final |correct |right |best )?answer is\b|^[ \t*#]*(?:final )?answer[ \t*]*:"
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
_SHORT_UNITS = "cm|mm|km|kg|mg|ml|mph|ft|yd|lbs?|oz|hrs?|min|sec|am|pm|th|st|nd|rd"
# Two or three letters beside an operator or a digit are a product, as in 2xy + 1.
_WORD = re.compile(
    rf"(?<![\\A-Za-z])(?!(?:pi|sqrt|sin|cos|tan|log|ln|or|and)\b)(?:[A-Za-z]{{4,}}|(?:{_SHORT_UNITS})\b"
    r"|(?<![\d{}^_+/=-])(?<![+/=-] )[A-Za-z]{2,3}(?![A-Za-z}^_/]| ?[+=-]))"
)
_BRACED_TEXT = re.compile(r"\\(?:text\w*|mbox|mathrm|operatorname|begin|end)\{[^{}]*\}")
_VALUE_AND_WORDS = re.compile(
    r"(?:about |approximately |exactly )?(\W{0,2}\d[\d.,/%]* [A-Za-z][^\d=]*|\W{0,2}\d[\d.,/%]*)"
)
_CLAUSE_END = re.compile(r"\n|[.!]\s|, (?=[a-z]{2})| because ")
_TUPLE = re.compile(r"[(\[] ?-?[\d./]+(?:, ?-?[\d./]+){1,9} ?[)\]]\W{0,9}$")
# Between two values, these make them one answer: a list, or a hedge.
_HEDGES = "and|or|maybe|perhaps|possibly|probably|alternatively|else|either|also|it|is|could|might|may|can|be|but"
_JOINER = re.compile(
    rf"(?:[\s,;$*~/&.?]|\\[,; ()\[\]]|\\q?quad\b|\\text\w*\{{|\}}|\b(?:{_HEDGES})\b|\\?[a-z]+(?:_\{{?\d\}}?)? ?=)*+",
    re.I,
)
_OR = re.compile(r"\b(?:or|alternatively|maybe|perhaps|possibly|could|might)\b", re.I)
_AROUND_AN_OR = (
    r"(?:[^.\n\w]*[a-z]+\b){0,3}?[^.\n\w]*\b(?:or(?! rather)|otherwise)\b(?:[^.\n\w]*[a-z]+\b){0,4}[^.\n\w]*"
)
_BOUND = re.compile(r"\b(?:(?:less|fewer|more|greater) than|at (?:least|most)|no)\b", re.I)
_CHOICE = re.compile(r"\(?[A-J](?:\)|[.:](?=\s)|$)")
_LETTER = re.compile(r"(?:\\text\w*\{)?\(?([A-J])\)?\}?\.?")
_NEXT_WORD = re.compile(r"[ $]*([a-z]+)\b")
_UNIT_WORD = re.compile(rf"(?!(?:is|as|was|has|unless|perhaps)$)[a-z]+s|feet|{_SHORT_UNITS}")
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
    """The last span. Spans that only commas, "and" or "or" part from it are values of the same answer."""
    if not spans:
        return None
    values, rest, start = [spans[-1].answer], text[spans[-1].end :], spans[-1].start
    for earlier in spans[-2::-1]:
        if not _joins_marks(text[earlier.end : start]):
            break
        values.append(earlier.answer)
        start = earlier.start
    either = re.findall(r"\beither (.{1,40}?),? or\W{0,9}$", text[max(0, start - _LONGEST_JOINER) : start], re.I)
    values = list(dict.fromkeys([*(each.strip("$ ") for each in either), *reversed(values), *_alternative(rest)]))
    if len(values) == 2 and are_a_choice_and_its_text(*values):
        letter, value = values if _LETTER.fullmatch(values[0]) else values[::-1]
        return Marked(_LETTER.sub(r"(\1) ", letter) + value, rest)
    return Marked(", ".join(values), rest)


def are_a_choice_and_its_text(first: str, second: str) -> bool:
    """Whether one is a choice's letter and the other its text. They are then one answer, as "(C) 12" is."""
    return bool(_LETTER.fullmatch(first)) != bool(_LETTER.fullmatch(second)) and not (
        _CHOICE.match(first) and _CHOICE.match(second)
    )


def _joins(gap: str) -> bool:
    """A new sentence is a fresh start, unless it offers an alternative."""
    return len(gap) <= _LONGEST_JOINER and bool(_JOINER.fullmatch(gap)) and ("." not in gap or bool(_OR.search(gap)))


def _joins_marks(gap: str) -> bool:
    """Between two marked answers, a few words may stand around an "or"."""
    has_an_or = len(gap) <= _LONGEST_JOINER and re.fullmatch(_AROUND_AN_OR, gap)
    return bool(has_an_or) or _joins(gap)


def _alternative(rest: str) -> list[str]:
    """An unmarked value that is offered straight after an answer, as in "or 8". One in another unit restates it."""
    rest = rest[: 2 * _LONGEST_JOINER].replace("\\)", "$").replace("(", " ").replace(")", " ")
    unit = _unit_at(rest, 0)
    gap = _JOINER.match(rest, rest.find(unit) + len(unit))
    if not (gap and _OR.search(gap[0])):
        return []
    value = _NUMBER.match(rest, gap.end()) or re.compile(r"[B-HJ]\b|[AI]\b(?! \w)").match(rest, gap.end())
    return [value[0]] if value and _unit_at(rest, value.end()) in ("", unit) else []


def _unit_at(text: str, position: int) -> str:
    word = _NEXT_WORD.match(text, position)
    return word[1] if word and _UNIT_WORD.fullmatch(word[1]) else ""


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
    return Marked(f"{earlier.answer}, {last.answer}", last.rest) if _joins_marks(gap) and _OR.search(gap) else last


def final_answer(response: str) -> str | None:
    """The last answer that is marked or stated; else the last number."""
    if marked := marked_answer(response):
        return stated_after(marked) or value_in(marked.answer)
    text = conclusion(response)
    return _stated(text) or _last_number(text)


def stated_after(marked: Marked) -> str | None:
    """A value that the response goes on to call its answer. A remark about the answer takes nothing back."""
    if not (statements := list(_STATEMENT.finditer(marked.rest))):
        return None
    label, rest = statements[-1][0].lower(), marked.rest[statements[-1].end() :].replace("**", "").strip()
    clause = _CLAUSE_END.split(rest, maxsplit=1)[0][:_LONGEST_ANSWER]
    is_a_heading = "answer" not in label and re.match(r"\d+\. ", rest)
    if is_a_heading or not re.search(r"\w", clause) or re.search(r"\b(not|about|approx\w*|around|roughly)\b", clause):
        return None
    is_a_value = not count_words(clause) or _VALUE_AND_WORDS.fullmatch(clause) or _CHOICE.match(rest)
    is_a_name = re.fullmatch(r"[A-Z]\w*\W?", clause)
    holds_one_number = ":" in label and len(_NUMBER.findall(clause)) == 1 and not re.search(r"[π√\\^]", clause)
    if is_a_value:
        return (_stated(marked.rest) or clause).rstrip(".! ")
    return clause.rstrip(".! ") if is_a_name else _last_number(clause) if holds_one_number else None


def value_in(answer: str) -> str:
    """A marked answer, without the sentence that may be around it."""
    if len(answer) > _LONGEST_ANSWER or not count_words(answer) or _CHOICE.match(answer):
        return answer
    if _BOUND.search(answer):  # "less than 8" is not 8
        return answer
    if "\\" in answer and not count_words(formula := re.sub(rf" (?:{_SHORT_UNITS})(?:\^\d)?$", "", answer)):
        return formula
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
        return (last_box(text.removesuffix(box.rest)) or box).answer  # "or about 0.33" is no part of it
    return (_stated(text) or text) if "nswer" in text or "####" in text else text


def count_words(text: str) -> int:
    """Counts the words of prose, and not those of a formula."""
    return len(_WORD.findall(_BRACED_TEXT.sub("", text)))


def _stated(text: str) -> str | None:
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
        line, _, below = rest.partition("\n")
        lists_more = _CHOICE.match(below) or _alternative(below)
        return f"{line} or {below[:_LONGEST_JOINER].replace('\n', ' ')}" if lists_more else line
    clause, *later = _CLAUSE_END.split(rest, maxsplit=1)
    if alternative := _alternative(rest[len(clause) :]):
        return f"{clause} or {alternative[0]}"
    opens_a_derivation = later and ("=" in clause or ("\n" in statements[-1][0] and re.match(r"1\. \w", rest)))
    if re.search(r"\b(not|or)\b", clause) or not (count_words(clause) or opens_a_derivation):
        return clause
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
        if not (_joins(gap) and (_OR.search(gap) or re.fullmatch(r"[^\w,]*(?:,|,? and)\W*", gap))):
            break
        values.insert(0, number[0])
        start, gaps = number.start(), gaps + gap
    return values if len(values) > 1 or _OR.search(gaps) or re.fullmatch(r"\W*and\W*", gaps) else []  # "In 2020, 18"


def _formula(span: re.Match[str]) -> str:
    return next(filter(None, span.groups()))
