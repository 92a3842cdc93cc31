"""Write the example's data: a few solved sums as conversations, and many more as prompts. No sum is in two files."""

import json
import random
from pathlib import Path

SOLVED, HELD_OUT = 80, 64


def write(name: str, rows: list[dict[str, object]]) -> None:
    (Path(__file__).parent / name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def conversation(a: int, b: int) -> dict[str, object]:
    question, answer = f"What is {a} + {b}?", f"<answer>{a + b}</answer>"
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}


def main() -> None:
    pairs = [(a, b) for a in range(10, 100) for b in range(10, 100)]
    random.Random(0).shuffle(pairs)
    write("solved.jsonl", [conversation(*pair) for pair in pairs[:SOLVED]])
    prompts: list[dict[str, object]] = [{"prompt": f"What is {a} + {b}?", "answer": a + b} for a, b in pairs[SOLVED:]]
    write("sums_eval.jsonl", prompts[:HELD_OUT])
    write("sums.jsonl", prompts[HELD_OUT:])


if __name__ == "__main__":
    main()
