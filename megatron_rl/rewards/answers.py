"""Finding the final answer in a response. Nothing here evaluates the text."""

import re
from typing import NamedTuple

_CONCLUSION_MARKERS = ("<conclude>", "**Final Answer**", "</think>")
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_ANSWER_LINE = re.compile(r"^[ \t*#]*(?:final )?answer[ \t*]*:[\s*]*(\S.*)", re.I | re.M)
_STATEMENT = re.compile(
    r"(?:\bthe (?:final )?answer is\b|^[ \t*#]*(?:final )?answer[ \t*]*:|####(?=[^a-z\n]+$))[\s:*]*", re.I | re.M
)
_GOLD_LINE = re.compile(r"(?:####|A:|Answer:)[ \t]*(\S.*)")
_MATH_SPAN = re.compile(r"\$\$([^$]+)\$\$|(?<![\\\d])\$([^$\n]+)\$(?!\d)|\\\((.{1,999}?)\\\)|\\\[(.{1,999}?)\\\]", re.S)
_NUMBER = re.compile(
    r"(?:(?<![\w)])[-−–]\$?)?(?:\\[dt]?frac\{\d+\}\{\d+\}|(?<![\d^])(?<!\^\{)"
    r"(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+)(?:/\d+|\^\{?-?\d+\}?)?)(?:\s?\\?%)?"
)
_WORD = re.compile(r"(?<![\\A-Za-z])(?!(?:pi|sqrt|sin|cos|tan|log|ln|or|and)\b)[A-Za-z]{2,}")
_BRACED_TEXT = re.compile(r"\\(?:text\w*|mbox|mathrm|operatorname|begin|end)\{[^{}]*\}")
_VALUE_AND_WORDS = re.compile(
    r"(?:about |approximately |exactly )?(\W{0,2}\d[\d.,/%]* [A-Za-z][^\d=]*|\W{0,2}\d[\d.,/%]*)"
)


class Marked(NamedTuple):
    answer: str
    rest: str
    """What the response goes on to say."""


def conclusion(response: str) -> str:
    """The response without its reasoning."""
    for marker in _CONCLUSION_MARKERS:
        response = response.rpartition(marker)[2]
    return response.partition("<think>")[0]  # reasoning that never closed has concluded nothing


def last_box(text: str) -> Marked | None:
    """The last `\\boxed{…}` that is not empty, and whose braces balance."""
    boxes = {box.end() - 1 for box in _BOX.finditer(text)}
    opened, found = [], None
    for brace in _BRACE.finditer(text):
        if brace[0] == "{":
            opened.append(brace.start())
        elif brace[0] == "}" and opened and (start := opened.pop()) in boxes:
            is_last = found is None or start > found[0]
            found = (start, brace.start()) if is_last and text[start + 1 : brace.start()].strip() else found
    return None if found is None else Marked(text[found[0] + 1 : found[1]].strip(), text[found[1] + 1 :])


def last_tagged(text: str) -> Marked | None:
    before, closed, rest = text.rpartition("</answer>")
    _, opened, answer = before.rpartition("<answer>")
    return Marked(answer.strip(), rest) if opened and closed else None


def last_answer_line(text: str) -> Marked | None:
    lines = list(_ANSWER_LINE.finditer(text))
    return Marked(lines[-1][1].strip(), text[lines[-1].end() :]) if lines else None


def marked_answer(response: str, answer_line: bool = False) -> Marked | None:
    """The last answer in `<answer>` tags or a box, or with `answer_line` after `Answer:`."""
    text = conclusion(response)
    box, others = last_box(text), filter(None, [last_tagged(text), last_answer_line(text) if answer_line else None])
    outer = min(others, key=lambda marked: len(marked.rest), default=None)
    if outer is None or (box is not None and len(box.rest) < len(outer.rest)):
        return box
    inner = last_box(outer.answer)
    return outer if inner is None else Marked(inner.answer, outer.rest)


def final_answer(response: str) -> str | None:
    """A marked answer; else what follows the last "the answer is"; else the last number."""
    if marked := marked_answer(response):
        return value_in(marked.answer)
    text = conclusion(response)
    return _stated(text) or _last_number(text)


def value_in(answer: str) -> str:
    """A marked answer, without the sentence that may be around it."""
    return (_stated(answer) or _stated(f"Answer: {answer}") or answer) if count_words(answer) else answer


def gold_in(text: str) -> str:
    """A dataset's answer as it stands, or the end of a worked solution."""
    text = text.strip()
    last = text.rpartition("\n")[2]
    if line := _GOLD_LINE.match(last, max(0, last.rfind("####"))):
        text = line[1]
    if "\\" in text and (box := last_box(text)):
        return box.answer
    return (_stated(text) or text) if "nswer" in text or "####" in text else text


def count_words(text: str) -> int:
    """Those of prose, not of a formula."""
    return len(_WORD.findall(_BRACED_TEXT.sub("", text)))


def _stated(text: str) -> str | None:
    """The value straight after the last "the answer is", or else the last number of the prose there."""
    if not (statements := list(_STATEMENT.finditer(text))):
        return None
    rest = re.sub(r"\*\*|`", "", text[statements[-1].end() :]).strip()
    span = _MATH_SPAN.match(rest)
    if span and not re.match(r"\s*(,|or\b|and\b)\s*(\$|\\\(|\d)", rest[span.end() :]):
        return _formula(span)
    clause, *later = re.split(r"\n|[.!]\s|, (?=[a-z]{2})| because ", rest, maxsplit=1)
    opens_a_derivation = later and ("=" in clause or ("\n" in statements[-1][0] and re.match(r"1\. \w", rest)))
    if re.search(r"\b(not|or)\b", clause) or not (count_words(clause) or opens_a_derivation):
        return clause
    if not opens_a_derivation and (value := _VALUE_AND_WORDS.fullmatch(clause)):
        return value[1]
    return _last_number(rest) or clause


def _last_number(text: str) -> str | None:
    if not (numbers := list(_NUMBER.finditer(text))):
        return None
    for span in _MATH_SPAN.finditer(text):  # the 2 of $\sqrt{2}$ is no answer
        if span.start() < numbers[-1].start() < span.end() and re.search(r"[\\^]", _formula(span)):
            return _formula(span).rpartition("=")[2]
    scale = re.match(r" (?:hundred|thousand|[mb]illion)\b", text[numbers[-1].end() :])
    return numbers[-1][0] + (scale[0] if scale else "")


def _formula(span: re.Match[str]) -> str:
    return next(filter(None, span.groups()))
