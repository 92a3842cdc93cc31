"""TRL's GRPOTrainer, paused before each step. The job's options are more settings for its config."""

import statistics
from typing import Any

from datasets import Dataset
from transformers import AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.speed.job import Job, end_turn, scatter

MICRO_BATCH = 8  # its default


def config(prompts: int, group: int, **settings: Any) -> GRPOConfig:
    """Its defaults, but for this package's weight decay, and float32 on the CPU unless `settings` say otherwise."""
    on_the_cpu = {"use_cpu": True, "bf16": False, "model_init_kwargs": {"dtype": "float32"}}
    own = on_the_cpu | {"per_device_train_batch_size": MICRO_BATCH} | settings
    return GRPOConfig(
        output_dir="trl",
        num_generations=group,
        gradient_accumulation_steps=prompts * group // own["per_device_train_batch_size"],
        weight_decay=0.01,
        save_strategy="no",
        disable_tqdm=True,
        **own,
    )


def train(job: Job, texts: list[str], callback: TrainerCallback, facts: dict[str, float], **more: Any) -> None:
    """Takes `texts` in order, as many a step as the job has prompts. `facts` are those of the latest step."""

    def reward(completion_ids: list[list[int]], **other: Any) -> list[float]:
        facts["rl/length_mean"] = statistics.fmean(map(len, completion_ids))
        return scatter(completion_ids)

    settings = {"beta": job.beta, "max_completion_length": job.new_tokens, "max_steps": 100} | job.options
    GRPOTrainer(
        job.model,
        reward_funcs=reward,
        args=config(len(job.prompts), job.group, shuffle_dataset=False, **settings),
        train_dataset=Dataset.from_dict({"prompt": texts}),
        callbacks=[callback],
        **more,
    ).train()


def main() -> None:
    job, facts = Job.given(), {}

    class Pause(TrainerCallback):
        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            end_turn(**facts)

    # As text: given messages, it would stop at the template's end of turn, whatever the model's stop token.
    tokenizer = AutoTokenizer.from_pretrained(job.model)
    prompts = tokenizer.apply_chat_template(job.chats, add_generation_prompt=True, tokenize=False)
    warm_up = [prompt[-200:] for prompt in prompts]  # eager PyTorch has nothing to learn from the lengths
    train(job, warm_up + prompts * 100, Pause(), facts)


if __name__ == "__main__":
    main()
