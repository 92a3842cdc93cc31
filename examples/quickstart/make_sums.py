"""Write the quickstart's data: sums of a two-digit and a one-digit number, none in both files."""

import json
import random
from pathlib import Path

HELD_OUT = 64


def main() -> None:
    pairs = [(a, b) for a in range(10, 100) for b in range(1, 10)]
    random.Random(0).shuffle(pairs)
    for name, part in (("sums_eval.jsonl", pairs[:HELD_OUT]), ("sums.jsonl", pairs[HELD_OUT:])):
        rows = (json.dumps({"prompt": f"What is {a} + {b}?", "answer": a + b}) + "\n" for a, b in part)
        (Path(__file__).parent / name).write_text("".join(rows))


if __name__ == "__main__":
    main()
