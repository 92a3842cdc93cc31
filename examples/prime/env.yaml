# PRIME's prompts are in verl's layout. They include coding problems, whose verifier has to execute the model's
# programs in a sandbox. This package runs no model text, so this file takes a local copy with the math rows alone:
#   datasets.load_dataset("PRIME-RL/Eurus-2-RL-Data", split="train").filter(
#       lambda row: row["ability"] == "math").to_parquet("math.parquet")
- agent_type: DatasetAgent
  agent_args: {env_id: eurus, dataset: math.parquet, hold_out: 512, rewards: [math]}
