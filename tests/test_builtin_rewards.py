"""The built-in rewards, against public labels and cases worked out on paper."""

import sys
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import pytest

from megatron_rl.rewards import arithmetic, builtin
from megatron_rl.rewards.answers import final_answer, gold_in
from megatron_rl.rewards.math_answers import marked_math, math
from megatron_rl.rewards.verdict import Verdict
from tests.launcher import read_lines


def accepts(gold, response):
    return math([response], [gold], ["stop"]) == [1.0]


def test_math_agrees_with_gsm8ks_labels(data):
    rows = read_lines(data / "gsm8k_model_solutions.jsonl")
    solutions = [
        (gold_in(row["ground_truth"]), each) for row in rows for each in row.values() if isinstance(each, dict)
    ]
    agreed = sum(accepts(gold, each["solution"]) == each["is_correct"] for gold, each in solutions)
    print(f"{agreed} of {len(solutions)} labels")
    assert len(solutions) == 5276 and agreed == 5276


def test_math_accepts_math500s_solutions_and_not_their_neighbours(data):
    rows = read_lines(data / "math500.jsonl")
    accepted = sum(accepts(gold_in(row["answer"]), row["solution"]) for row in rows)
    pairs = [
        (a, b) for a, b in zip(rows, rows[1:] + rows[:1], strict=True) if a["answer"] != b["answer"].removeprefix("x=")
    ]
    fooled = [(a["answer"], b["answer"]) for a, b in pairs if accepts(a["answer"], b["solution"])]
    print(f"{accepted} of 500 solutions; {len(fooled)} of {len(pairs)} neighbours' solutions")
    assert accepted == 500 and not fooled


@pytest.mark.parametrize(
    ("gold", "response"),
    [
        ("18", r"\boxed{17}, no: \boxed{18}. That took 3 steps"),
        ("18", r"\boxed{18} and then \boxed{19"),
        ("18", r"<think>\boxed{5}</think> It is 18."),
        ("18", "5 <conclude> 7 **Final Answer** 18"),
        ("18", "The final answer is 18 dollars. I checked 2 times"),
        ("18", "The answer is **$18**, since 9 * 2 = 18 and not 19"),
        ("18", "Answer: 18\nThat took 3 steps"),
        ("18", r"<answer> \boxed{x = 18.00} </answer>"),
        ("18", r"\boxed{18 \text{ square cm}^2}"),
        ("1,234,000", "She has $1234000."),
        ("1234000", r"\boxed{1{,}234,\!000}"),
        ("-3", "It falls to -3"),
        ("3", "Days 1-3"),
        ("25", "025"),
        ("18", "**Answer:** Janet makes $18 every day."),
        ("18", "### Final Answer:\nJanet makes **$18** every day."),
        ("18", "The answer is **18** dollars."),
        ("18", "The answer is approximately 18. That took 3 steps"),
        ("18", "To make sure the answer is correct, add 9 and 9.\n#### 18\nShe sells 9 eggs."),
        ("18", "Answer:\n1. She has 9 eggs.\n2. They bring 18"),
        ("18", "Answer: 16 - 7 = 9\n9 * 2 = 18"),
        ("18", "<answer>The answer is 18</answer>"),
        ("18", r"\boxed{18} is what goes in \boxed{}"),
        ("18", r"\boxed{\text{18 dollars}}"),
        ("18", r"\boxed{18 km/h}"),
        ("18", r"\boxed{18°C}"),
        ("18", "It holds 18 m^3"),
        ("18", r"\boxed{\textbf{(C)}\ 18}"),
        ("C", r"\boxed{\textbf{(C)}\ 18}"),
        ("-5", "It is \u20135"),
        ("70000", r"\boxed{x = 70,000}"),
        ("24 000", "24000"),
        ("1e-05", "0.00001"),
        ("4.5e33", r"\boxed{4.5\times10^{33}}"),
        ("1.5", r"\boxed{1 1/2}"),
        (r"4\pi", r"\boxed{4\pi \text{ cm}^2}"),
        (r"\frac{\pi}{2}", r"\boxed{pi/2}"),
        (r"2\sqrt{3}", r"\boxed{2√3}"),
        ("4210_{5}", r"\boxed{4210_5}"),
        ("Evelyn", "The answer is Evelyn."),
        ("90", r"\boxed{90^\circ}"),
        ("0.5", r"so it is $\frac{1}{2}$."),
        (r"\frac{1}{2}", r"The answer is \(\dfrac12\)."),
        (r"\frac{3}{4}", "about 3/4"),
        (r"\frac{1}{3}", r"\boxed{0.33333}"),
        ("0.5", r"\boxed{50\%}"),
        ("12.5", "It is 12.5%"),
        (r"50\%", r"\boxed{0.5}"),
        (r"2\sqrt{2}", r"\boxed{\sqrt8}"),
        ("(x+1)^2", r"\boxed{x^2 + 2x + 1}"),
        (r"(1, \frac{1}{2})", r"\boxed{\left(1, 0.5\right)}"),
        (r"\{1, 2\}", r"\boxed{\{2, 1\}}"),
        (r"\text{Evelyn}", r"\boxed{Evelyn}"),
        ("C", r"\boxed{C: the mitochondria}"),
        ("C", r"\boxed{\text{C. A cell has 2 of them}}"),
        ("B", r"\boxed{B) 14}"),
        ("14", r"\boxed{B) 14}"),
        ("(J)", r"\boxed{\text{(J) } 3}"),
        ("I", r"\boxed{\text{I}}"),
        ("C", "The correct answer is C."),
        ("C", "Of 4 options, the answer is (C) 12 apples."),
        ("D", "<answer>D. Neptune, the 8th planet</answer>"),
        ("2, 7", r"The roots are $\boxed{2}$ and $\boxed{7}$."),
        ("2, 7", r"$x = \boxed{7}$ or $x = \boxed{2}$"),
        ("2, 7", "The roots are 2 and 7."),
        ("7", r"\boxed{7}, \boxed{7}"),
        ("7", "First \\boxed{5}.\n\nIt is \\boxed{7}"),
        ("7", r"\boxed{5}, or rather \boxed{7}"),
        ("0.5", r"\boxed{\frac{1}{2}} or \boxed{0.5}"),
        ("0.5", r"\boxed{\frac{1}{2}} or 50%"),
        ("60", "One crate holds \\boxed{12}. There are five.\nFinal Answer: 60"),
        ("D", "We need \\boxed{x \\ll y}.\n\n**Answer: D**"),
        ("12", r"\boxed{12}. The answer is correct."),
        ("12", r"\boxed{12}. The answer is 12 apples in 3 bags."),
        ("12", "\\boxed{12}\n\n#### 2. Checking"),
        (r"\frac{\sqrt3}{2}", r"\boxed{\frac{\sqrt3}{2}}. The answer is approximately 0.87."),
        ("2020-01-02", r"\boxed{\text{2020-01-02}}"),
        ("2020-01-02", "It was on 2020-01-02."),
        ("3:15", r"\boxed{03:15 \text{ pm}}"),
        ("3:15", "They meet at 3:15."),
        ("1:5", r"\boxed{3:15}"),
        ("1e5", "100000"),
        ("100000", "It is 1e5"),
        ("(7, 6)", "The point is $(7, 6)$."),
        ("(7, 6)", "The point is (7, 6)."),
        ("1000", "It costs 1 000 euros."),
        ("1000", "It costs 1\u202f000"),
        ("18", r"\boxed{18 \textbf{ dollars}}"),
        ("18", "In 2020, 18 of them left"),
        ("3.14", "\\boxed{3.14}\n\nNote: the answer is rounded to 2 decimal places."),
        (r"4\pi", "\\boxed{4\\pi}\n\n**Answer:** The area is 4π square units."),
        ("18", "\\boxed{18}\n\nThe answer is divisible by 3."),
        ("60", "\\boxed{12}\n\n**Final answer:** She has 60 apples."),
        ("12", "\\boxed{12}\n\nSo the answer is (C)."),
        ("C", "\\boxed{C}\n\n**Answer:** Paris"),
        ("C", "\\[ \\boxed{12} \\]\n\n\\[ \\boxed{\\text{C}} \\]"),
        ("A", "Answer: A\n\nB) is wrong, as 2 is even."),
        (r"\frac{1}{3}", "\\boxed{\\frac{1}{3}}\n\nThe answer is 0.33."),
        ("5", "\\boxed{5}\n\n#### 4. 验证"),
        (r"2\sqrt{2}", r"$\boxed{2\sqrt{2}}$ or 2.83"),
        ("90", r"$\boxed{90}$ (or 1.5 hours)"),
        ("0.5", "The probability of getting 2 or more heads is 0.5."),
        ("1 + xy", r"\boxed{xy+1}"),
        ("(x+y)^2", r"\boxed{x^2 + 2xy + y^2}"),
        ("2ab", r"\boxed{2ab}"),
        (r"\frac{ab}{2}", r"\boxed{\frac{ab}{2}}"),
        ("2xe^{2x}", r"The answer is 2xe^{2x}."),
        ("y = mx + 3", r"\boxed{y = mx + 3}"),
        (r"2\sqrt{3}", r"\boxed{AB = 2\sqrt{3}}"),
        ("18", r"\boxed{18cm}"),
        ("18", r"<answer>It is 18</answer>"),
        ("March 3", r"\boxed{March 3}"),
        (r"2\sqrt{3}", r"\boxed{2\sqrt{3} cm}"),
        ("D", "The best answer is (D) Both A and B."),
        ("B", "The answer is B. The other choices (A), (C) are wrong."),
        ("7", "Adding 3 and 4, it is 7."),
        ("7", r"$\boxed{3}$ is the number of red or blue balls, so the total is $\boxed{7}$"),
        ("18", r"[THINK]\boxed{5}[/THINK] It is 18."),
    ],
)
def test_right_answers(gold, response):
    assert accepts(gold, response)


@pytest.mark.parametrize(
    ("gold", "response"),
    [
        ("18", ""),
        ("18", r"\boxed{18}, no: \boxed{17}"),
        ("18", r"<think>\boxed{18}</think> I give up"),
        ("18", "The answer is 17 or 18"),
        ("18", "The answer is $18$ or $17$"),
        ("18", "The answer is not 18"),
        ("18", r"\boxed{17, 18}"),
        ("18", r"\boxed{18 \text{ million}}"),
        ("18", "The answer is 18 million"),
        ("18", r"\boxed{1800}"),
        ("18", r"\boxed{0.18}"),
        ("18", "-18"),
        ("18", r"<think>so \boxed{18}"),
        ("18", "They earn 18 million"),
        ("2", r"so it is \frac{1}{2}"),
        ("5", r"\boxed{2 3}"),
        ("0,125", "125"),
        ("ABCD", r"\boxed{DCBA}"),
        ("4210_{5}", r"\boxed{4210_7}"),
        (r"\frac{1}{2^{99}}", r"\boxed{\frac{1}{2^{98}}}"),
        (r"5 \text{ p.m.}", r"\boxed{5 \text{ a.m.}}"),
        ("2", r"so it is $\frac{1}{2}$."),
        ("2ab", r"\boxed{2}"),
        (r"50\%", r"\boxed{5000\%}"),
        (r"\frac{1}{23}", r"\boxed{\frac{12}{3}}"),
        ("100000", r"\boxed{100001}"),
        ("100000", r"\boxed{100000.5}"),
        ("123456789012345678901", r"\boxed{123456789012345678902}"),
        ("0.0000001", r"\boxed{0.0000002}"),
        ("0", r"\boxed{0.0000001}"),
        (r"\frac{1}{3}", r"\boxed{0.33}"),
        ("(1, 2]", r"\boxed{[1, 2]}"),
        ("(3, 1)", r"\boxed{(1, 3)}"),
        ("1", r"\boxed{\frac{1}{0}}"),
        ("1", r"\boxed{\infty}"),
        ("A", r"\boxed{B) 14}"),
        ("8", "<answer>less than 8</answer>"),
        ("43", r"\boxed{42} if we count, otherwise \boxed{43}."),
        ("A", "The answer is (A) and B."),
        ("1", r"\boxed{mn-1}"),
        ("3", r"\boxed{AB = 2\sqrt{3}}"),
        ("A", "Final Answer:\nA) 12\nB) 13\nC) 14\nD) 15"),
        ("A", r"\boxed{A. B. C. D.}"),
        ("A", r"\boxed{(A) B C D}"),
        ("A", r"\boxed{A:B = 2:3}"),
        ("A", "The answer is A. No wait, it is B."),
        ("B", "\\boxed{B}\nFinal Answer: C) 12"),
        ("0.333", r"\boxed{0.333} or \boxed{0.33}"),
        ("C", r"\boxed{\text{(C) } 1 \text{ or (D) } 2}"),
        ("12", "One crate holds \\boxed{12}. There are five.\nFinal Answer: 60"),
        ("2020-01-02", r"\boxed{2020-02-01}"),
        ("2020-01-02", r"\boxed{2017}"),
        ("3-5", r"\boxed{4-6}"),
        ("3:15", r"\boxed{4:20}"),
        ("3:15", r"\boxed{\frac{1}{5}}"),
        ("3:15 am", r"\boxed{3:15 pm}"),
        ("6", "The point is $(7, 6)$."),
        ("0", "It costs 1 000"),
        ("18", r"<think>so **Final Answer** \boxed{18}"),
        ("18", r"<seed:think>so \boxed{18}"),
    ],
)
def test_wrong_answers(gold, response):
    assert not accepts(gold, response)


HEDGES = [
    *(
        r"It is either %s or $\boxed{%s}$",
        r"$\boxed{%s}$ dollars or %s dollars",
        r"\boxed{%s}, but could be \boxed{%s}.",
    ),
    "The answer is %s.\nOr maybe %s.",
    *(
        r"\boxed{%s} or \boxed{%s}",
        r"$\boxed{%s}$ and $\boxed{%s}$",
        r"\boxed{%s}, \boxed{%s}",
        r"\boxed{%s} \boxed{%s}",
    ),
    *(
        "\\[\\boxed{%s}\\]\n\\[\\boxed{%s}\\]",
        r"\boxed{%s} \text{ or } \boxed{%s}",
        r"\boxed{%s}. Or maybe \boxed{%s}.",
    ),
    *(r"\boxed{%s} dollars, or with luck \boxed{%s}", r"\boxed{%s} or %s", r"\boxed{%s} (or perhaps %s)"),
    *(r"\boxed{%s or %s}", r"\boxed{%s, %s}", r"\boxed{%s \text{ or } %s}"),
    *(
        "<answer>%s</answer> or <answer>%s</answer>",
        "<answer>%s</answer>\n<answer>%s</answer>",
        "<answer>%s or %s</answer>",
    ),
    *("The answer is %s or %s.", "The answer is %s, or maybe %s.", "Answer: %s. Or %s.", "It could be %s or %s"),
    *("It is either $%s$ or $%s$.", r"\boxed{%s} or <answer>%s</answer>", "The answer is %s and %s"),
]


@pytest.mark.parametrize("form", HEDGES)
def test_a_hedge_pays_for_neither_answer(form):
    for pair in (("17", "18"), ("B", "C")):
        for gold in pair:
            response = form % pair
            assert not accepts(gold, response) and not marked_math([response], [gold], ["stop"])[0].correct, response
            assert builtin.exact_match([response], [gold], ["stop"]) == [0]


def test_a_marked_answer_that_is_taken_back_is_not_correct():
    response = "One crate holds \\boxed{12}.\nFinal Answer: 60"
    assert not marked_math([response], ["12"], ["stop"])[0].correct
    assert builtin.exact_match([response] * 2, ["12", "60"], ["stop"] * 2) == [0, 1]
    restated = ["\\boxed{42}\nSo the answer is 42.", "<answer>St. Louis</answer>\nThe answer is St. Louis."]
    assert builtin.exact_match(restated, ["42", "St. Louis"], ["stop"] * 2) == [1, 1]


def test_gold_answers_in_tags_and_in_several_boxes():
    texts = ["<answer>B</answer>", "<think>3</think><answer> 12 </answer>", r"so $\boxed{2}$ and $\boxed{7}$"]
    assert list(map(gold_in, [*texts, r"$\boxed{90}$ or 1.5"])) == ["B", "12", "2, 7", "90"]


def test_a_long_run_of_one_sign_has_no_answer():
    """benchmarks/answer_time.py shows that the time is linear."""
    assert final_answer("#" * 30_000 + "x") is None


def test_cut_off_responses_missing_gold_and_other_threads():
    with ThreadPoolExecutor(1) as thread:
        scores = thread.submit(math, ["\\boxed{2/4}"] * 3, ["0.5", "0.5", None], ["stop", "length", "stop"]).result()
    assert scores == [1, 0, None] and math(["7"], ["7"], ["length"], require_stop=False) == [1]


def test_model_text_is_never_executed():
    compiled = []
    code = "marker_5521(__import__('os').getpid())"
    responses = [form % code for form in ("%s", r"\boxed{%s}", r"\boxed{\text{%s}}", "The answer is %s", "5521+1*(%s)")]
    responses += ["The answer is 5521+5521*2", f"<answer>{code}</answer>", r"\boxed{\operatorname{marker_5521}(1)}"]
    listening = [True]
    sys.addaudithook(lambda event, args: listening and event == "compile" and compiled.append(str(args[0])))
    for response in responses:
        assert not accepts("x + 1", response) and not builtin.countdown([response], [[1]], [1])[0].correct
    listening.clear()
    assert not [source for source in compiled if "marker_5521" in source or "5521+" in source.replace(" ", "")]


@pytest.mark.parametrize(
    ("response", "reason", "expected"),
    [
        ("<answer>4</answer>\n", "stop", Verdict(1, True)),
        (r"so $\boxed{4}$.", "stop", Verdict(1, True)),
        (r"\boxed{4}. Anything else?", "stop", Verdict(0.75, True)),
        (r"\boxed{4}", "length", Verdict(0.5, False)),
        (r"<answer>4</answer> or rather \boxed{5}", "stop", Verdict(0.5, False)),
        ("The answer is 4", "stop", Verdict(-1, False)),
        ("Answer: 4", "stop", Verdict(-1, False)),
    ],
)
def test_megatron_lms_grades(response, reason, expected):
    grades = {"partial_end_reward": 0.75, "format_reward": 0.5, "negative_reward": -1}
    assert marked_math([response], ["4"], [reason], **grades) == [expected]


def test_dapos_answer_line():
    for text in ("So.\nAnswer: $4$", "\\boxed{3} is a step\n\nFinal Answer: 4", "Answer:\n\\boxed{4}"):
        assert marked_math([text], ["4"], ["stop"], answer_line=True) == [Verdict(1, True)]


@pytest.mark.parametrize(
    ("answer", "score"),
    [
        ("8 / (3 - 8 / 3)", 1),  # 23.99999999999999 in floats
        ("8 ÷ (3 − 8/3) = 24", 1),
        (r"$8 \div (3 - 8 / 3) = 8 \cdot 3 = 24$", 1),
        ("8 * 3", 0.1),
        ("8 * 3 * 3 / 3", 0.1),
        ("8 + 8 + 3 + 3", 0.1),
        ("8 + 8 + 3 + 3 = 24", 0.1),
        ("8 / (3 - 3) * 8", 0.1),
        ("8 ** 8 ** 3 ** 3", 0.1),
        ("8 * 3 + 3 // 8", 0.1),
        ("(" * 150, 0.1),
    ],
)
def test_countdown(answer, score):
    for numbers in ([3, 3, 8, 8], "[3 3 8 8]"):
        found = builtin.countdown([f"<answer>{answer}</answer>", answer], [numbers] * 2, [24, 24])
        assert found == [Verdict(score, score == 1), Verdict(0, False)]


def test_arithmetic_is_exact():
    assert arithmetic.evaluate("-0.1 + 0.3\n* 1") == Fraction(1, 5) and arithmetic.evaluate("1 + ...") is None


def test_exact_match_format_and_length():
    texts = [" New  York\n", "<think>hm</think>new york", "So <answer>New York</answer>.", "In New York"]
    assert builtin.exact_match(texts, ["New York"] * 4, ["stop"] * 4) == [1, 0, 1, 0]
    assert builtin.exact_match(texts, ["New York"] * 4, ["length", *["stop"] * 3], ignore_case=True) == [0, 1, 1, 0]
    assert builtin.well_formed([*texts, "\\boxed{}"]) == [0, 0, 1, 0, 0]
    assert builtin.well_formed(texts, pattern="<think>.*</think>.+") == [0, 1, 0, 0]
    assert builtin.length([[1], [1] * 7], free_tokens=2, per_tokens=10) == [0, -0.5]
