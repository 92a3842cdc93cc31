# Downloads openai/gsm8k. For local files, add dataset_file: train.jsonl and eval_dataset: test.jsonl.
- agent_type: GSM8KAgent
