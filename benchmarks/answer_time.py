"""How the time to read an answer grows with a response that repeats itself: python benchmarks/answer_time.py"""

import itertools
import time

from megatron_rl.rewards import builtin
from megatron_rl.rewards.math_answers import marked_math, math

PIECES = [
    *["#", "*", "$", "{", "}", "(", "1", ".", ",", "a", "A", "\\", "\n"],
    *(" ", "1 ", "1,", "1, ", "1 or ", "111,", "1.", "1-", "#### ", "####\n", "$$", "$1$ ", "\\(", "\\[", "\\text{"),
    *("\\boxed{", "\\boxed{1} ", "\\boxed{a}x", "\\boxed ", "<answer>", "<answer>1</answer>", "<think>", "</think>"),
    *("Answer:", "Answer: 1\n", "the answer is ", "answer ", "A. ", "(A) ", "x=", "or "),
]
FRAMES = ("%sx", "The answer is %s?", "\\boxed{1} %s!", "\\boxed{%s}")


def seconds(response: str) -> float:
    start = time.perf_counter()
    for reward in (math, marked_math, builtin.exact_match):
        reward([response], ["7"], ["stop"])
    return time.perf_counter() - start


def main() -> None:
    rows = []
    for frame, piece in itertools.product(FRAMES, PIECES):
        short, long = (seconds(frame % (piece * (size // len(piece)))) for size in (30_000, 120_000))
        rows.append((long, short, frame % f"{piece!r}…"))
    print(f"the slowest of {len(rows)} responses, in seconds at 30,000 and at 120,000 characters:")
    for long, short, name in sorted(rows, reverse=True)[:8]:
        print(f"{short:7.3f} {long:7.3f}  {name}")


if __name__ == "__main__":
    main()
