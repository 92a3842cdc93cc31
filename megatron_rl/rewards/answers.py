"""Finding the final answer in a response. Nothing here evaluates the text."""

import re
from typing import NamedTuple

_CONCLUSION_MARKERS = ("<conclude>", "**Final Answer**", "</think>")
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_STATEMENT = re.compile(r"(?:\bthe (?:final )?answer is\b|^[ \t*#]*(?:final )?answer[ \t*]*:)[\s:*]*", re.I | re.M)
_ANSWER_LINE = re.compile(r"^[ \t*#]*Answer[ \t*]*:[ \t*]*(\S.*)", re.I | re.M)
_GOLD_LINE = re.compile(r"(?:####|A:|Answer:)[ \t]*(\S.*)")
_MATH_SPAN = re.compile(r"\$\$([^$]+)\$\$|(?<![\\\d])\$([^$\n]+)\$(?!\d)|\\\((.{1,999}?)\\\)|\\\[(.{1,999}?)\\\]", re.S)
_NUMBER = re.compile(
    r"(?:(?<![\w)])[-−]\$?)?(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+)(?:/\d+)?(?:\s?\\?%)?"
)


class Marked(NamedTuple):
    answer: str
    rest: str
    """What the response goes on to say."""


def conclusion(response: str) -> str:
    """The response without its reasoning."""
    for marker in _CONCLUSION_MARKERS:
        response = response.rpartition(marker)[2]
    return response


def last_box(text: str) -> Marked | None:
    """The last `\\boxed{…}` whose braces balance."""
    boxes = {box.end() - 1 for box in _BOX.finditer(text)}
    opened, found = [], None
    for brace in _BRACE.finditer(text):
        if brace[0] == "{":
            opened.append(brace.start())
        elif brace[0] == "}" and opened and (start := opened.pop()) in boxes and (found is None or start > found[0]):
            found = start, brace.start()
    return None if found is None else Marked(text[found[0] + 1 : found[1]].strip(), text[found[1] + 1 :])


def last_tagged(text: str) -> Marked | None:
    before, closed, rest = text.rpartition("</answer>")
    _, opened, answer = before.rpartition("<answer>")
    return Marked(answer.strip(), rest) if opened and closed else None


def last_answer_line(text: str) -> Marked | None:
    lines = list(_ANSWER_LINE.finditer(text))
    return Marked(lines[-1][1].strip(), text[lines[-1].end() :]) if lines else None


def marked_answer(response: str) -> Marked | None:
    """The last answer in `<answer>` tags or a box."""
    text = conclusion(response)
    tagged, box = last_tagged(text), last_box(text)
    if tagged is None or (box is not None and len(box.rest) < len(tagged.rest)):
        return box
    inner = last_box(tagged.answer)
    return tagged if inner is None else Marked(inner.answer, tagged.rest)


def final_answer(response: str) -> str | None:
    """A marked answer; else what follows the last "the answer is"; else the last number."""
    if marked := marked_answer(response):
        return marked.answer
    text = conclusion(response)
    if statements := list(_STATEMENT.finditer(text)):
        return stated(text[statements[-1].end() :])
    if not (numbers := list(_NUMBER.finditer(text))):
        return None
    for span in _MATH_SPAN.finditer(text):  # the 2 of $\frac{1}{2}$ is no answer
        if span.start() < numbers[-1].start() < span.end() and re.search(r"[\\^]", _formula(span)):
            return _formula(span).rpartition("=")[2]
    return numbers[-1][0]


def stated(text: str) -> str:
    """The answer with which a piece of prose begins."""
    text = text.strip()
    span = _MATH_SPAN.match(text)
    if span and not re.match(r"\s*(,|or\b|and\b)\s*(\$|\\\(|\d)", text[span.end() :]):
        return _formula(span)
    return re.split(r"\n|[.!]\**\s|, (?=[a-z]{2})| because ", text, maxsplit=1)[0]


def gold_in(text: str) -> str:
    """A dataset's answer as it stands, or the end of a worked solution: after `#### `, boxed, or on an `A:` line."""
    text = text.strip()
    last = text.rpartition("\n")[2]
    if line := _GOLD_LINE.match(last, max(0, last.rfind("#### "))):
        text = line[1]
    box = last_box(text) if "\\" in text else None
    return text if box is None else box.answer


def _formula(span: re.Match[str]) -> str:
    return next(filter(None, span.groups()))
