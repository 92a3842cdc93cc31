- agent_type: DatasetAgent
  agent_args:
    dataset: sums.jsonl
    eval_dataset: sums_eval.jsonl
    rewards: [reward.py:right_in_tags]
