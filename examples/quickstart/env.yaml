- agent_type: DatasetAgent
  agent_args:
    env_id: sums
    dataset: sums.jsonl
    eval_dataset: sums_eval.jsonl
    rewards: [reward.py:right_and_finished]
  weight: 1.0
