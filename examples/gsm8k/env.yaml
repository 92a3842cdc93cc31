# train.jsonl and test.jsonl are GSM8K's own files. Without agent_args, the preset downloads them from the Hub.
- agent_type: GSM8KAgent
  agent_args: {dataset_file: train.jsonl, eval_dataset: test.jsonl}
