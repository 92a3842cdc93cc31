"""Sampling with log-probs by transformers' `generate`."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.speed.job import Job, end_turn


@torch.inference_mode()
def main() -> None:
    job = Job.given()
    tokenizer = AutoTokenizer.from_pretrained(job.model, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float32)
    prompts = tokenizer.apply_chat_template(job.chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    sampling = {"do_sample": True, "top_k": 0, "num_return_sequences": job.group, "max_new_tokens": job.new_tokens}
    end_turn()
    while True:
        output = model.generate(**prompts, **sampling, output_logits=True, return_dict_in_generate=True)
        tokens = output.sequences[:, prompts["input_ids"].shape[1] :].T
        logprobs = [row.log_softmax(1).gather(1, own[:, None]) for row, own in zip(output.logits, tokens, strict=True)]
        end_turn(**{"rl/length_mean": len(logprobs)})


if __name__ == "__main__":
    main()
