"""A sample of a run's rollout files, of a bounded size, with their text."""

import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from pydantic_core import core_schema

from megatron_rl.errors import UserError, located
from megatron_rl.jsonl import JsonObject
from megatron_rl.keys import Kind, Validator
from megatron_rl.storage.files import check_format
from megatron_rl.storage.lines import ALL_STEPS, number, records, rollout_files, rounded

type Shown = JsonObject
"""A part of the page's data, as its script reads it."""

# As a run begins a line. Nearly all of a large file is tokens of groups that are not shown, and need no parsing.
_GROUP = re.compile(r'\{"format": \d+, "group": (\d+),')
_SHORTEST_MESSAGE, _LONGEST_LABEL = 100, 200
# The page shows whatever it can, so this asks less of a line than a replay does.
_LIST = Kind("a list", core_schema.list_schema())
_CALL = core_schema.typed_dict_schema(
    {name: core_schema.typed_dict_field(_LIST.schema) for name in ("prompt_tokens", "response_tokens")}
)
_SHOWN_OTHERWISE = ("role", "content", "inline", "branch", "is_error", "name", "tool_call_id", "turn", "reward")
_LINE = Validator(
    {
        "group": Kind("a whole number or a name", core_schema.is_instance_schema((int, str))),
        **dict.fromkeys(("prompt_tokens", "response_tokens", "loss_mask", "turns", "images"), _LIST),
        **dict.fromkeys(("call_spans", "turn_rewards"), _LIST),
        "calls": Kind("a list of calls", core_schema.list_schema(_CALL)),
        "rewards": Kind("an object", core_schema.dict_schema()),
    },
    required=["group"],
    record_name="a rollout",
)


@dataclass(frozen=True)
class Limits:
    """How much of each run the page holds, which keeps that of a long run small."""

    steps: range = ALL_STEPS
    points: int = 300
    files: int = 8
    groups: int = 8
    responses: int = 16
    characters: int = 2000


def sample_files(folder: Path, kind: str, limits: Limits, note: Callable[[str], None]) -> list[Shown]:
    """`kind` is rollouts or eval."""
    paths = rollout_files(folder / kind)
    steps = sorted(step for step in paths if step in limits.steps)
    if kind == "rollouts" and limits.steps.start not in paths:  # the first step trains on an earlier rollout batch
        steps[:0] = sorted(step for step in paths if step < limits.steps.start)[-1:]
    if len(steps) > limits.files:
        note(f"{limits.files} of the {len(steps):,} files in {kind}/ are shown, evenly spaced (--files, --steps).")
    shown = []
    for step in _spread(steps, limits.files):
        try:
            shown.append({"kind": kind, "step": step, **_sample_groups(paths[step], limits, note)})
        except UserError:
            if paths[step].exists():
                raise
            note(f"{kind}/{paths[step].name} was removed while the report was made.")
    return shown


def _spread[T](items: Sequence[T], count: int) -> list[T]:
    """Evenly spaced items, with the last and, if there is room, the first."""
    if len(items) <= count:
        return list(items)
    return [items[-1 - round(place * (len(items) - 1) / max(count - 1, 1))] for place in reversed(range(count))]


def _sample_groups(path: Path, limits: Limits, note: Callable[[str], None]) -> Shown:
    """Each environment's first groups, in equal numbers. For evaluations those are the same prompts at every step."""
    chosen: dict[str, Shown] = {}
    passed_over: set[str] = set()

    def skips(line: str) -> bool:
        return (found := _GROUP.match(line)) is not None and found[1] in passed_over

    for line, record in records(path, note, skips):
        with located(f"{path} line {line}"):
            check_format(record, "it")
            _LINE({name: value for name, value in record.items() if value} | {"group": record.get("group")})
            name = str(record["group"])
            if name not in chosen and name not in passed_over:
                chosen[name] = _group(record, limits.characters)
                if len(chosen) > limits.groups:
                    passed_over.add(spare := _spare(chosen))
                    del chosen[spare]
            if name in chosen:
                chosen[name]["responses"].append(_response(record, chosen[name], limits.characters))
    groups = [_summarised(group, limits.responses) for group in chosen.values()]
    return {"groups": groups, "total": len(chosen) + len(passed_over)}


def _spare(groups: dict[str, Shown]) -> str:
    """The latest group of the environments that have the most."""
    counts = Counter(group["env"] for group in groups.values())
    return max(reversed(groups), key=lambda name: counts[groups[name]["env"]])


def _group(record: JsonObject, characters: int) -> Shown:
    return {
        "name": _label(record["group"]),
        "env": _label(record.get("env_id")) or "default",
        "row": _label(record.get("row")),
        "prompt": _prompt(record, characters),
        "columns": _message("", record["columns"], characters) if record.get("columns") else None,
        "images": len(record.get("images") or []),
        "responses": [],
    }


def _response(record: JsonObject, group: Shown, characters: int) -> Shown:
    tokens, mask = record.get("response_tokens") or [], record.get("loss_mask") or []
    prompt, turns, calls = _prompt(record, characters), _turns(record), record.get("calls") or []
    tokens = tokens or [token for call in calls for token in call["response_tokens"]]
    said = [turn for turn in turns if isinstance(turn, dict)]
    tool_calls = [each for turn in said if isinstance(each := turn.get("tool_calls"), list)]
    return {
        "reward": number(record.get("reward"), "reward"),
        "advantage": rounded(number(record.get("advantage"), "advantage")),
        "scores": [[_label(name), number(score, name)] for name, score in (record.get("rewards") or {}).items()],
        "tokens": mask.count(1) if (turns or record.get("call_spans")) and mask else len(tokens),
        "turns": sum("turn" in turn for turn in said) or len(calls or record.get("call_spans") or []),
        "toolCalls": sum(map(len, tool_calls)),
        "toolErrors": sum(bool(turn.get("is_error")) for turn in said),
        "branches": len({_label(turn.get("branch") or 0) for turn in said}),
        "correct": record.get("correct") is True,
        "cutOff": record.get("finish_reason") == "length",
        "dropped": record.get("kept") is False,
        "failure": _message("", record["failure"], characters) if record.get("failure") else None,
        "prompt": None if prompt == group["prompt"] else prompt,
        "messages": _messages(turns or record.get("response"), tokens, characters),
    }


def _turns(record: JsonObject) -> list[object]:
    """The model's own get their number, and their reward if they have one."""
    numbers, turns, given = itertools.count(1), [], record.get("turn_rewards") or []
    said = sum(isinstance(turn, dict) and turn.get("role") == "assistant" for turn in record.get("turns") or [])
    rewards = iter(given if len(given) == said else [])  # a discarded call has a reward, and no turn
    for turn in record.get("turns") or []:
        is_the_models = isinstance(turn, dict) and turn.get("role") == "assistant"
        own = {"turn": next(numbers), "reward": number(next(rewards, None), "turn_rewards")} if is_the_models else {}
        turns.append(turn | own if own else turn)
    return turns


def _summarised(group: Shown, limit: int) -> Shown:
    """The figures are of all responses. Those shown run from the highest reward to the lowest."""
    responses = sorted(group["responses"], key=lambda each: math.inf if each["reward"] is None else -each["reward"])
    rewards = [each["reward"] for each in responses if each["reward"] is not None]
    return group | {
        "responses": _spread(responses, limit),
        "size": len(responses),
        "mean": rounded(fmean(rewards)) if rewards else None,
        "constant": len(responses) > 1 and len(set(rewards)) == 1,
        "cutOff": sum(each["cutOff"] for each in responses),
        "unscored": len(responses) - len(rewards),
    }


def _prompt(record: JsonObject, characters: int) -> list[Shown]:
    first = (record.get("calls") or [record])[0]
    return _messages(record.get("prompt"), first.get("prompt_tokens") or [], characters)


def _messages(content: object, tokens: list[object], characters: int) -> list[Shown]:
    """Messages share the characters. Of too many, the middle ones are left out."""
    if content is None:
        return [_message("token ids", " ".join(map(str, tokens)), characters)]
    if not (isinstance(content, list) and all(isinstance(message, dict) for message in content)):
        return [_message("", content, characters)]
    half = max(1, characters // _SHORTEST_MESSAGE // 2)
    pairs = [(_label(message.get("role")), _said(message), _notes(message)) for message in content]
    if (extra := len(pairs) - 2 * half) > 0:
        pairs[half:-half] = [(f"{extra:,} left out (--characters)", "", {})]
    share, left = characters, characters
    for place, length in enumerate(
        sorted(len(text) for _, text, _ in pairs)
    ):  # what short ones leave goes to long ones
        share = left // (len(pairs) - place)
        if length > share:
            break
        left -= length
    return [_message(role, text, share) | notes for role, text, notes in pairs]


def _said(message: JsonObject) -> str:
    """A message's text, with whatever else it holds, such as tool calls."""
    content = message.get("content") or ""
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        content = "".join(_text(part.get("text", f"[{part.get('type')}]")) for part in content)
    rest = {name: value for name, value in message.items() if value and name not in _SHOWN_OTHERWISE}
    calls = map(_tool_call, rest.pop("tool_calls")) if isinstance(rest.get("tool_calls"), list) else ()
    return "\n".join(_text(part) for part in (content, *calls, rest) if part)


def _tool_call(call: object) -> str:
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict):
        return _text(call)
    return f"→ {_label(function.get('name'))}({_text(function.get('arguments', ''))})"


def _notes(message: JsonObject) -> Shown:
    """What stands beside a message's role."""
    notes = {name: _label(message[name]) for name in ("turn", "branch", "name", "reward") if message.get(name)}
    return notes | ({"error": True} if message.get("is_error") else {})


def _message(role: str, content: object, characters: int) -> Shown:
    """A long text loses its middle, since the answer is at the end."""
    text, half = _text(content), characters // 2
    if (extra := len(text) - characters) <= 0:
        return {"role": role, "text": text}
    return {"role": role, "text": text[:half], "omitted": extra, "end": text[half + extra :]}


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _label(value: object) -> str:
    return "" if value is None else _text(value)[:_LONGEST_LABEL]
