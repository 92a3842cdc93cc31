# train.jsonl and test.jsonl are GSM8K's own files; docs/scaling.md says where to get them.
- agent_type: DatasetAgent
  agent_args:
    env_id: gsm8k
    dataset: train.jsonl
    eval_dataset: test.jsonl
    prompt_column: question
    rewards: [reward.py:final_number]
