# PRIME's math and programming problems, in verl's layout. Programs run under bubblewrap, or with a sandbox_url on a
# SandboxFusion server: see docs/sandbox.md.
- agent_type: DatasetAgent
  agent_args:
    env_id: eurus
    dataset: PRIME-RL/Eurus-2-RL-Data
    eval_split: validation
    skip_broken_rows: true  # such as a problem with no tests; nobody can correct a row on the Hub
    rewards: [math, {function: code, seconds: 5}]
    routes: {apps: [code], codecontests: [code], codeforces: [code], taco: [code], "*": [math]}
