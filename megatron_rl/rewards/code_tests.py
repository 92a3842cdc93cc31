"""The gold answer of a programming problem: its tests, as APPS, TACO, PRIME and verl write them."""

import contextlib
import difflib
import json
from dataclasses import dataclass
from typing import Any

from megatron_rl.errors import UserError, located

MAX_TESTS, MAX_CHARACTERS = 10_000, 2**28
_KEYS = ("inputs", "outputs", "fn_name", "assert_case")
_EXAMPLE = '{"inputs": ["1 2"], "outputs": ["3"]}'


@dataclass(frozen=True)
class StreamTest:
    """The program reads standard input, and prints."""

    stdin: str
    stdout: str


@dataclass(frozen=True)
class CallTest:
    function: str
    arguments: list[object]
    accepted: list[object]
    """Each value that the dataset's output may stand for."""


@dataclass(frozen=True)
class AssertTest:
    source: str
    function: str | None


type Test = StreamTest | CallTest | AssertTest


def holds_tests(gold: str) -> bool:
    """Whether the text is meant as tests, in which no final answer must be looked for."""
    return gold.lstrip().startswith("{") and ('"inputs"' in gold or '"assert_case"' in gold)


def read_tests(gold: object) -> list[Test]:
    """From JSON text, or from the structure itself."""
    record = _record(gold)
    function = record.get("fn_name") or None
    if function is not None and not (isinstance(function, str) and function.isidentifier()):
        raise UserError(f"the gold answer's fn_name is {function!r:.60}; give a function's name")
    lists = {key: record[key] for key in ("inputs", "outputs", "assert_case") if record.get(key) not in (None, [])}
    for key, value in lists.items():
        if not isinstance(value, list):
            raise UserError(f"the gold answer's {key} is {value!r:.60}; give a list, with an item for each test")
    if "assert_case" not in lists and len(lists) < 2:
        raise UserError(f"the gold answer has no tests; give inputs and outputs, as in {_EXAMPLE}, or assert_case")
    count, *others = {len(value) for value in lists.values()}
    if others:
        counts = " and ".join(f"{len(value)} {key}" for key, value in lists.items())
        raise UserError(f"the gold answer has {counts}; give one of each for every test")
    if count > MAX_TESTS:
        raise UserError(f"the gold answer has {count:,} tests, and the limit is {MAX_TESTS:,}; keep fewer")
    inputs, outputs, cases = (lists.get(key, [None] * count) for key in ("inputs", "outputs", "assert_case"))
    # APPS and TACO put every result of some problems in a list of one.
    may_be_wrapped = all(isinstance(output, list) and len(output) == 1 for output in outputs)
    tests: list[Test] = []
    for number, (given, output, case) in enumerate(zip(inputs, outputs, cases, strict=True), 1):
        with located(f"test {number} of the gold answer"):
            if case:
                tests.append(_assert_test(case, function, given, output))
            elif function:
                tests.append(CallTest(function, _arguments(given), _accepted(output, may_be_wrapped)))
            else:
                tests.append(StreamTest(_stream(given, "input"), _stream(output, "output")))
    return tests


def _record(gold: object) -> dict[str, Any]:
    if isinstance(gold, str):
        if len(gold) > MAX_CHARACTERS:
            raise UserError(f"the gold answer has more than {MAX_CHARACTERS:,} characters; keep fewer tests")
        try:
            gold = json.loads(gold)
        except (ValueError, RecursionError) as error:
            raise UserError(f"the gold answer {gold!r:.60} is not JSON ({error}); give tests like {_EXAMPLE}") from None
    if not isinstance(gold, dict):
        raise UserError(f"the gold answer is {gold!r:.60}; give tests like {_EXAMPLE}")
    for key in gold.keys() - _KEYS:  # datasets add notes of their own, but a misspelt key would change the tests
        if (close := difflib.get_close_matches(str(key), _KEYS, n=1, cutoff=0.8)) and close[0] not in gold:
            raise UserError(f"the gold answer has the key {key!r}; did you mean {close[0]}?")
    return gold


def _stream(value: object, name: str) -> str:
    """Text, a number, or a list of lines."""
    lines = value if isinstance(value, list) else [value]
    if not all(type(line) in (str, int, float) for line in lines):
        raise UserError(f"its {name} is {value!r:.60}; give text or a list of lines, or add fn_name")
    return "\n".join(map(str, lines))


def _arguments(given: object) -> list[object]:
    if isinstance(given, list):
        with contextlib.suppress(TypeError):  # Parquet has types that JSON lacks
            return json.loads(json.dumps(given))
    elif isinstance(given, str):
        with contextlib.suppress(ValueError, RecursionError):
            return [json.loads(line) for line in given.split("\n") if line.strip()]
    raise UserError(f"its input is {given!r:.60}; give a list of arguments, or text with one JSON value on each line")


def _accepted(output: Any, may_be_wrapped: bool) -> list[object]:
    if isinstance(output, str):
        with contextlib.suppress(ValueError, RecursionError):
            return [output, json.loads(output)]
    return [output, output[0]] if may_be_wrapped else [output]


def _assert_test(case: object, function: str | None, given: object, output: object) -> AssertTest:
    if given or output:
        raise UserError("it has an assert_case, and also an input or output; leave those empty")
    if not isinstance(case, str):
        raise UserError(f"its assert_case is {case!r:.60}; give Python source")
    try:
        compile(case, "assert_case", "exec", dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise UserError(f"its assert_case is not Python ({error}); correct it") from None
    return AssertTest(case, function)
