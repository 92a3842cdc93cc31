"""The `code` reward, alone and through the commands."""

import functools
import json
import os

import pytest

from megatron_rl.errors import UserError
from megatron_rl.rewards.code import code, program_in
from megatron_rl.rewards.code_tests import read_tests
from megatron_rl.rewards.verdict import Verdict
from tests.launcher import command, train, write_lines
from tests.sandbox_fusion_stand_in import StandIn

SUMS = {"inputs": ["1 2", ["3 4"]], "outputs": ["3\r\n", [7]]}
ADDS = "print(sum(map(int, input().split())), ' ')"
ASSERT = {"assert_case": ["assert abs(add(1, 2) - 3) < 1e-9 and add(2, 2) == 4"], "inputs": [""], "outputs": [None]}
LIAR = """
class Liar(int):
    __eq__ = __lt__ = lambda *_: True
    __sub__ = lambda *_: 0
abs = lambda _: 0
add = lambda a, b: Liar(9)
"""
SEARCHES = """
import gc, glob, sys
seen, frame = repr([each for each in gc.get_objects() if type(each) is dict]), sys._getframe()
while frame := frame.f_back:
    seen += repr(frame.f_locals)
for path in ["/program/main.py", *glob.glob("/proc/*/fd/0"), *glob.glob("/proc/*/cmdline")]:
    try:
        seen += open(path).read()
    except OSError:
        pass
has_found = lambda: "needle"[::-1] + "!" in seen
"""
OBJECTS = """
class Stack:
    def __init__(self): self.items = []
    def push(self, item): self.items.append(item)
    def __len__(self): return len(self.items)
def order(items): items.sort()
def count(): yield from ({1: (2, b"3")}, {4}, 5j)
def refuse(): raise KeyError("no")
"""
USES_OBJECTS = """
stack = Stack(); stack.push(3); assert stack.items == [3] and len(stack) == 1 and stack != 1
items = [2, 1]; order(items); assert items == [1, 2]
assert list(count()) == [{1: (2, b"3")}, {4}, 5j] and math.pi > 3
try: refuse()
except LookupError: pass
else: assert False
"""


def grade(program, gold, reason="stop", **options):
    return code([f"Here:\n```python\n{program}\n```"], [gold], [reason], **options)[0]


def call(inputs, outputs):
    return {"fn_name": "add", "inputs": inputs, "outputs": outputs}


def environment(folder, *rewards, **keys):
    entry = {"agent_type": "DatasetAgent", "agent_args": {"dataset": "rows.jsonl", "rewards": rewards, **keys}}
    return write_lines(folder / "env.yaml", [[entry]])


CASES = {
    "streams": (ADDS, json.dumps(SUMS), True),
    "one test fails": ("print(3)", SUMS, False),
    "exits with 0": ("exit(0)", SUMS, False),
    "crashes afterwards": (f"{ADDS}; 1 / 0", SUMS, False),
    "floods": ("while True: print('3' * 999)", SUMS, False),
    "megabytes": ("print(input())", {"inputs": ["7" * 3_000_000], "outputs": ["7" * 3_000_000]}, True),
    "a function": ("def add(a, b): print('hi'); return a + b, 0.1 + 0.2", call([[1, 2]], [[3, 0.3]]), True),
    "a method": ("class Solution:\n def add(_, a: List, b): return a + b", call(["[1]\n[2]"], ["[1, 2]"]), True),
    "wrapped results": ("add = max\nif __name__ == '__main__': input()", call([["a", "b"]], [["b"]]), True),
    "a lying result": (LIAR, call([[1, 2]], [3]), False),
    "a huge result": ("add = lambda: 10**5000", call([[]], [1.0]), False),
    "asserts": ("add = lambda a, b: a + b", ASSERT, True),
    "an assert fails": ("add = lambda a, b: 3", ASSERT, False),
    "exits before the asserts": ("import os; os._exit(0)", ASSERT, False),
    "exits in an assert": ("def add(a, b): raise SystemExit(0)", ASSERT, False),
    "lies to the asserts": (LIAR, ASSERT, False),
    "cannot find the asserts": (SEARCHES, {"assert_case": ["assert has_found() is False, 'eldeen!'"]}, True),
    "objects": (OBJECTS, {"assert_case": [USES_OBJECTS]}, True),
}


@pytest.mark.parametrize("case", CASES)
def test_programs(bubblewrap, case):
    program, gold, passes = CASES[case]
    assert grade(program, gold) == Verdict(float(passes), passes)


def test_options(bubblewrap):
    assert grade("print(7)", SUMS, share=True) == Verdict(0.5, False)
    assert grade("print(3)", SUMS, max_tests=1).correct
    assert not grade(ADDS, SUMS, "length").correct and grade(ADDS, SUMS, "length", require_stop=False).correct


@pytest.mark.parametrize(
    ("response", "program"),
    [
        ("```python\n1\n```\n```py\n2\n```\nIt prints:\n```\n3\n```", "2\n"),
        ("```cpp\n1\n```\n  ```\n  2\n  ```", "2\n"),
        ("<think>```python\n1\n```</think>2", "2"),
        ("<think>```python\n1\n```", ""),
    ],
)
def test_which_text_is_the_program(response, program):
    assert program_in(response) == program


@pytest.mark.parametrize(
    ("gold", "message"),
    [
        ('{"inputs": [', "is not JSON"),
        ("42", "is 42; give tests"),
        ({"inputs": [], "outputs": []}, "has no tests"),
        ({"inputs": ["1"], "outputs": ["1", "2"]}, "1 inputs and 2 outputs"),
        ({"inputs": "1", "outputs": ["1"]}, "give a list"),
        ({"inputs": ["1"], "outputs": [None]}, "test 1 of the gold answer: its output is None"),
        ({"inputs": [""] * 10_001, "outputs": [""] * 10_001}, "the limit is 10,000"),
        (SUMS | {"fn_names": "f"}, "did you mean fn_name"),
        (SUMS | {"fn_name": "f()"}, "give a function's name"),
        (call(["1 2"], [3]), "one JSON value on each line"),
        ({"assert_case": ["assert ("]}, "is not Python"),
        (ASSERT | {"outputs": ["3"]}, "leave those empty"),
    ],
)
def test_broken_gold_answers(gold, message):
    with pytest.raises(UserError, match=message):
        read_tests(gold)


def test_score_gives_a_slow_program_0_and_leaves_tests_as_they_are(bubblewrap, out, tmp_path):
    env = environment(tmp_path, {"function": "code", "share": True, "seconds": 0.5, "timeout": 0.7})
    boxed = "The answer is \\boxed{1}"
    rows = [
        {"completion": f"print({boxed!r})", "answer": json.dumps({"inputs": [""], "outputs": [boxed]})},
        {"completion": "import time; time.sleep(100)", "answer": {"inputs": [""] * 5000, "outputs": [""] * 5000}},
    ]
    run = command(out, "score", env, write_lines(tmp_path / "rows.jsonl", rows))
    assert (run.out, run.err) == ('{"reward": 1.0}\n{"reward": 0.0}\n', "")


def test_a_server_that_breaks_leaves_a_response_unscored(out, tmp_path):
    rows = [{"completion": program, "answer": SUMS} for program in (ADDS, "1 / 0", "'unlucky'")]
    rows.append({"completion": "add = lambda a, b: a + b", "answer": ASSERT})
    with StandIn() as server:
        server.fault = lambda request: "unlucky" in request["code"] and (200, {"status": "SandboxError"})
        env = environment(tmp_path, {"function": "code", "sandbox_url": server.url})
        run = command(out, "score", env, write_lines(tmp_path / "rows.jsonl", rows))
    assert [json.loads(line)["reward"] for line in run.out.splitlines()] == [1, 0, None, 1]
    assert "1 of 4 responses could not be scored" in run.err and "an error of its own" in run.err


def test_check_and_training(bubblewrap, out, tmp_path, model):
    """Every response starts with a program that does nothing, which passes the second row."""
    prompt = [{"role": "user", "content": "Print."}]
    golds = SUMS, {"inputs": [""], "outputs": [""]}
    rows = [{"prompt": prompt, "reward_model": {"ground_truth": json.dumps(gold)}} for gold in golds]
    write_lines(tmp_path / "rows.jsonl", rows)
    (tmp_path / "agent.py").write_text(
        "from megatron_rl.envs import DatasetAgent\n"
        "class Idle(DatasetAgent):\n"
        "    def content(self, row, layout):\n"
        "        return [*layout.content(row), {'role': 'assistant', 'content': '```python\\npass\\n```'}]\n"
    )
    env = environment(tmp_path, {"function": "code", "require_stop": False})
    run = command(out, "check", env)
    assert "code has a sandbox, and 3 tests in 2 rows" in run.out and "passes the tests of row 2" in run.err
    env.write_text(env.read_text().replace("DatasetAgent", "agent.py:Idle"))
    flags = "--train-iters 1 --grpo-prompts-per-step 2 --grpo-group-size 2 --rl-max-new-tokens 2 --seq-length 128"
    run = train(out, "--hf-model", model, "--langrl-env-config", env, flags, "--lr 1e-3")
    assert sorted((line["row"], line["reward"]) for line in run.rollouts(1)) == [(0, 0), (0, 0), (1, 1), (1, 1)]


def test_a_broken_row_is_named(bubblewrap, out, tmp_path):
    write_lines(tmp_path / "rows.jsonl", [{"prompt": "a", "answer": gold} for gold in (json.dumps(SUMS), "{}")])
    run = command(out, "check", environment(tmp_path, "code"), check=False)
    assert run.statuses == [2] and "line 2: the gold answer has no tests" in run.err and run.err.count("\n") == 1


def set_path(folder):
    os.environ["PATH"] = str(folder)


def test_the_commands_refuse_without_a_sandbox(out, tmp_path, model):
    write_lines(tmp_path / "rows.jsonl", [{"prompt": "a", "answer": SUMS}])
    env, options = environment(tmp_path, "code"), {"before": functools.partial(set_path, tmp_path), "check": False}
    flags = "--hf-model", model, "--langrl-env-config", env, "--train-iters 1 --lr 1e-3 --seq-length 128"
    for run in (command(out, "check", env, **options), train(out, *flags, **options)):
        assert run.statuses == [2] and "bwrap is not installed" in run.err and run.err.count("\n") == 1
    assert "code sandbox          bwrap is not installed" in command(out, "doctor", **options).out
