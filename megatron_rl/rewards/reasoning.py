"""The tags that reasoning models think between."""

import re

_TAG = re.compile(r"<(/?)(?:(?:seed:)?think|thought)>|\[(/?)THINK\]")
HARMONY_CALL = "<|start|>assistant to="
"""Begins a tool call of gpt-oss's, which may be code that it wrote while it reasoned."""
_WHOLE_HARMONY_CALL = re.compile(rf"{re.escape(HARMONY_CALL)}.*?(?:<\|call\|>|\Z)", re.DOTALL)
_TAG_OR_CALL = re.compile(f"{_TAG.pattern}|{re.escape(HARMONY_CALL)}")


def _closes(tag: re.Match[str]) -> bool:
    return bool(tag[1] or tag[2])


def _after_the_last_close(text: str) -> str:
    return text[max((tag.end() for tag in _TAG.finditer(text) if _closes(tag)), default=0) :]


def as_reasoning(text: str, is_closed: bool) -> str:
    """The text between tags. A tag inside it is broken by a space, or what follows that would pass for an answer."""
    inside = _TAG_OR_CALL.sub(lambda tag: f"{tag[0][0]} {tag[0][1:]}", text)
    return f"<think>{inside}</think>" if is_closed else f"<think>{inside}"


def before_reasoning(text: str) -> str:
    return text[: tag.start()] if (tag := _TAG.search(text)) else text


def without_reasoning(text: str) -> str:
    """What follows the last reasoning. Reasoning that never closed has concluded nothing."""
    return before_reasoning(_after_the_last_close(_WHOLE_HARMONY_CALL.sub("", text)))


def unfinished_reasoning(text: str) -> str:
    """From the tag that opened it to the end of the text; empty if the text ends outside reasoning."""
    rest = _after_the_last_close(text)
    return rest[len(before_reasoning(rest)) :]


def opening_tag(text: str) -> str:
    """The tag, if the text starts by opening reasoning."""
    tag = _TAG.match(text.lstrip())
    return tag[0] if tag and not _closes(tag) else ""


def split_reasoning(text: str) -> tuple[str, str]:
    """(The reasoning that a text opens with, without its tags; the rest). If it never closes, there is no rest."""
    if not (opening := opening_tag(text)):
        return "", text
    inside = text.lstrip().removeprefix(opening)
    closing = next(filter(_closes, _TAG.finditer(inside)), None)
    if closing is None:
        return inside.strip(), ""
    return inside[: closing.start()].strip(), inside[closing.end() :].lstrip()
