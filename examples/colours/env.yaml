- agent_type: DatasetAgent
  agent_args:
    env_id: colours
    dataset: colours.jsonl
    eval_dataset: colours_eval.jsonl
    rewards: [reward.py:names_the_colour]
