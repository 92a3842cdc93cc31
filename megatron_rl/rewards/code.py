"""The built-in reward `code`: a response's program, run against the gold answer's tests in a sandbox."""

import contextlib
import dataclasses
import functools
import json
import math
import re
import secrets
import textwrap
from pathlib import Path

from megatron_rl.rewards.code_tests import MAX_TESTS, AssertTest, CallTest, StreamTest, Test, read_tests
from megatron_rl.rewards.reasoning import without_reasoning
from megatron_rl.rewards.sandbox import Limits, Sandbox, open_sandbox
from megatron_rl.rewards.sandbox.base import require_within
from megatron_rl.rewards.verdict import Verdict

_FENCED = re.compile(r"```([\w+#-]*)[^\S\n]*\n(.*?)(?:```|\Z)", re.DOTALL)
_PYTHON = ("python", "python3", "py")
_TOLERANCE = 1e-6


def code(
    final_turns: list[str],
    gold_answers: list[object],
    finish_reasons: list[str],
    *,
    share: bool = False,
    max_tests: int = MAX_TESTS,
    require_stop: bool = True,
    timeout: float = 120.0,
    seconds: float = Limits.seconds,
    memory_mb: int = Limits.memory_mb,
    processes: int | None = None,
    temp_mb: int | None = None,
    sandbox_url: str | None = None,
) -> list[Verdict | None]:
    """1 if the program passes every test, else 0; or the `share` that it passes.

    It has `seconds` for each test and `timeout` for all of them. A call about no responses tries the sandbox.
    """
    require_within("max_tests", max_tests, 1, MAX_TESTS)
    require_within("timeout", timeout, 0.1, 86_400)
    sandbox, limits = open_sandbox(sandbox_url, processes, temp_mb), Limits(seconds, memory_mb)
    if not final_turns:
        sandbox.check(limits)

    def grade(text: str, gold: object, reason: str) -> Verdict:
        tests, program = read_tests(gold)[:max_tests], program_in(text)
        if not program.strip() or (require_stop and reason != "stop"):
            return Verdict(0.0, False)
        passed, left = 0, timeout
        for test in tests:
            passes, spent = _try(test, program, sandbox, limits)
            if (left := left - spent) < 0 or not (passes or share):
                break
            passed += passes
        is_right = passed == len(tests)
        return Verdict(passed / len(tests) if share else float(is_right), is_right)

    rows = zip(final_turns, gold_answers, finish_reasons, strict=True)
    return [None if gold is None else grade(text, gold, reason) for text, gold, reason in rows]


def program_in(response: str) -> str:
    """After any reasoning: the last block marked as Python, or else the last unmarked one, or else the whole text."""
    text = without_reasoning(response)
    blocks = _FENCED.findall(text)
    marked = [source for language, source in blocks if language.lower() in _PYTHON]
    unmarked = [source for language, source in blocks if not language]
    return textwrap.dedent((marked or unmarked or [text])[-1])


def _try(test: Test, program: str, sandbox: Sandbox, limits: Limits) -> tuple[bool, float]:
    """Whether the program passes, and the seconds it took. An expected output never enters the sandbox."""
    match test:
        case StreamTest(stdin, stdout):
            ended = stdin if stdin.endswith("\n") else f"{stdin}\n"
            outcome = sandbox.run(program, ended, _with_room_for(stdout, limits))
            is_right = _lines(outcome.stdout) == _lines(stdout)
        case CallTest(function, arguments, accepted):
            request = json.dumps({"program": program, "function": function, "arguments": arguments})
            outcome = sandbox.run(_harness(), request, _with_room_for(ascii(accepted), limits))
            is_right = False
            with contextlib.suppress(ValueError, RecursionError, OverflowError):
                result = json.loads(outcome.stdout)
                is_right = any(_same(result, expected) for expected in accepted)
        case AssertTest(source, name):
            password = secrets.token_hex()
            request = json.dumps({"program": program, "function": name, "test": source, "password": password})
            outcome = sandbox.run(_harness(), request, limits)
            is_right = outcome.stdout.rstrip().endswith(password)
    return is_right and outcome.status == 0, outcome.seconds


def _with_room_for(expected: str, limits: Limits) -> Limits:
    return dataclasses.replace(limits, output_bytes=limits.output_bytes + 2 * len(expected.encode(errors="replace")))


def _lines(text: str) -> list[str]:
    """Without white space at their ends, or empty lines before and after."""
    return "\n".join(line.rstrip() for line in text.split("\n")).strip("\n").split("\n")


def _same(result: object, expected: object) -> bool:
    if isinstance(result, list) and isinstance(expected, list):
        return len(result) == len(expected) and all(map(_same, result, expected))
    if isinstance(result, dict) and isinstance(expected, dict):
        return result.keys() == expected.keys() and all(_same(result[key], expected[key]) for key in expected)
    if isinstance(expected, float) and isinstance(result, int | float):
        return math.isclose(result, expected, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE**2)
    return result == expected


@functools.cache
def _harness() -> str:
    return Path(__file__).with_name("code_harness.py").read_text()
