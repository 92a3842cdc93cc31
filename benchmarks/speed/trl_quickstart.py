"""examples/quickstart/train.sh in TRL: `trl_quickstart MODEL SETTINGS SEED`. Held-out scores go to metrics.jsonl."""

import json
import statistics
import sys
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoTokenizer, TrainerCallback
from trl import GRPOTrainer

from benchmarks.speed.trl_step import config
from examples.quickstart.reward import right_and_finished

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "quickstart"
NEW_TOKENS, EVAL_INTERVAL = 16, 4


def rows(name: str) -> Dataset:
    plain = map(json.loads, (EXAMPLE / name).read_text().splitlines())
    return Dataset.from_list([row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in plain])


def main() -> None:
    name, settings, seed = sys.argv[1], json.loads(sys.argv[2]), int(sys.argv[3])
    tokenizer, held_out = AutoTokenizer.from_pretrained(name, padding_side="left"), rows("sums_eval.jsonl")

    def reward(completion_ids: list[list[int]], answer: list[int], **other: Any) -> list[float]:
        reasons = ["stop" if tokenizer.eos_token_id in ids else "length" for ids in completion_ids]
        return right_and_finished(tokenizer.batch_decode(completion_ids, skip_special_tokens=True), answer, reasons)

    class Evaluate(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **other: Any) -> None:
            if state.global_step % EVAL_INTERVAL:
                return
            options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt"}
            prompts = tokenizer.apply_chat_template(list(held_out["prompt"]), **options)
            with torch.no_grad():
                tokens = model.eval().generate(**prompts, do_sample=False, max_new_tokens=NEW_TOKENS, use_cache=True)
            model.train()
            scores = reward(tokens[:, prompts["input_ids"].shape[1] :].tolist(), list(held_out["answer"]))
            with open("metrics.jsonl", "a") as file:
                line = {"iteration": state.global_step, "eval/sums/pass@1": statistics.fmean(scores)}
                file.write(json.dumps(line) + "\n")

        on_train_begin = on_step_end

    own = {"beta": 0, "max_completion_length": NEW_TOKENS, "max_steps": 12, "learning_rate": 1e-5, "seed": seed}
    arguments = config(8, 8, **own, **settings)
    GRPOTrainer(
        name, reward_funcs=reward, args=arguments, train_dataset=rows("sums.jsonl"), callbacks=[Evaluate()]
    ).train()


if __name__ == "__main__":
    main()
