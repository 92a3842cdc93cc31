- agent_type: SFTAgent
  agent_args:
    dataset: solved.jsonl
    hold_out: 16
