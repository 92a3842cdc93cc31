"""TRL's SFTTrainer, paused before each step. Options: the `conversations`, and more `settings` for its config."""

from typing import Any

from datasets import Dataset
from transformers import TrainerCallback
from trl import SFTConfig, SFTTrainer

from benchmarks.speed.job import Job, end_turn


def main() -> None:
    job, facts = Job.given(), {}
    conversations = job.options["conversations"]

    class Pause(TrainerCallback):
        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            end_turn(**facts)

        def on_log(self, *args: Any, logs: dict[str, float], **kwargs: Any) -> None:
            facts["sft/loss"] = logs["loss"]

    settings = {"per_device_train_batch_size": 8} | job.options["settings"]
    config = SFTConfig(
        output_dir="trl",
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": "float32"},
        assistant_only_loss=True,
        max_length=None,
        gradient_accumulation_steps=len(conversations) // settings["per_device_train_batch_size"],
        learning_rate=1e-6,
        weight_decay=0.01,
        max_steps=1000,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        **settings,
    )
    dataset = Dataset.from_dict({"messages": conversations})
    SFTTrainer(job.model, args=config, train_dataset=dataset, callbacks=[Pause()]).train()


if __name__ == "__main__":
    main()
