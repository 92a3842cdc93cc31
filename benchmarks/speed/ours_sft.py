"""The real `train` command under `--rl-algorithm sft`. Every step takes all of the option `conversations`."""

import json
from pathlib import Path

from benchmarks.speed.job import Job, end_turn
from benchmarks.speed.ours import last_step, train
from benchmarks.speed.savings import BIN_TOKENS


def main() -> None:
    job = Job.given()
    conversations = job.options["conversations"]
    Path("chats.jsonl").write_text("".join(json.dumps({"messages": each}) + "\n" for each in conversations))
    Path("env.yaml").write_text(json.dumps([{"agent_type": "SFTAgent", "agent_args": {"dataset": "chats.jsonl"}}]))
    flags = f"""
        --rl-algorithm sft --langrl-env-config env.yaml --grpo-prompts-per-step {len(conversations)}
        --seq-length {BIN_TOKENS} --lr 1e-6 --train-iters 1000"""
    train(["--hf-model", job.model, *flags.split()], lambda: end_turn(**last_step()))


if __name__ == "__main__":
    main()
