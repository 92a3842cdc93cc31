"""The time and memory that opening a large dataset costs one rank: python benchmarks/large_dataset.py [FORMAT…]"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

FORMATS = ("jsonl", "json", "csv", "parquet", "saved")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def rows(count: int) -> Iterator[dict[str, str]]:
    """About the size of GSM8K's: 500 bytes."""
    for n in range(count):
        story = f"A shop sells {n} pens on Monday and {n % 97} more on each later day. " * 3
        yield {"question": f"{story}How many on Tuesday?", "answer": f"{'It adds the two. ' * 15}\n#### {n + n % 97}"}


def write(path: Path, count: int) -> None:
    if path.suffix == ".parquet":
        import pyarrow as pa
        import pyarrow.parquet as pq

        pq.write_table(pa.Table.from_pylist(list(rows(count))), path)
        return
    if path.suffix == ".saved":
        import datasets

        datasets.disable_progress_bars()
        datasets.Dataset.from_list(list(rows(count))).save_to_disk(path)
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["question", "answer"])
            writer.writeheader()
            writer.writerows(rows(count))
        elif path.suffix == ".json":
            file.writelines(("," if n else "[") + json.dumps(row) for n, row in enumerate(rows(count)))
            file.write("]")
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows(count))


def memory_mb(field: str) -> float:
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines() if ":" in line)
    return int(status[field].split()[0]) * 1024 / 1e6


def measure(env: Path, model: str) -> None:
    """From a process that already has its tokenizer, to the first rollout batch's prompts. Library imports count."""
    from megatron_rl.runtime.command import load_tokenizer

    tokenizer = load_tokenizer(model)
    before, start = memory_mb("VmRSS"), time.perf_counter()
    from megatron_rl.envs.agent import Context
    from megatron_rl.envs.config import load_environments

    (entry,) = load_environments(env, Context(tokenizer, 2560, print))
    distinct = len({entry.agent.train_prompt(position, 1).row for position in range(256)})
    seconds, added = time.perf_counter() - start, memory_mb("VmHWM") - before
    print(json.dumps({"seconds": round(seconds, 1), "added_peak_mb": round(added), "distinct_prompts": distinct}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=FORMATS)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--hf-model", default=MODEL)
    parser.add_argument("--starts", type=int, default=2, help="the first fills the cache; later ones find it")
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        measure(args.measure, args.hf_model)
        return
    for suffix in args.formats:
        with tempfile.TemporaryDirectory() as folder:
            env, data = Path(folder, "env.yaml"), Path(folder, f"rows.{suffix}")
            write(data, args.rows)
            env.write_text(f"- {{agent_type: DatasetAgent, agent_args: {{dataset: {data.name}, rewards: [math]}}}}")
            for start in range(1, args.starts + 1):
                command = [sys.executable, __file__, "--measure", str(env), "--hf-model", args.hf_model]
                result = subprocess.check_output(command, env=os.environ | {"HF_DATASETS_CACHE": f"{folder}/cache"})
                print(json.dumps({"format": suffix, "start": start} | json.loads(result)), flush=True)


if __name__ == "__main__":
    main()
