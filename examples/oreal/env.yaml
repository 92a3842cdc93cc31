# OREAL's prompts, in its own layout: question, gold_answer and pass_rate.
- agent_type: DatasetAgent
  agent_args:
    env_id: oreal
    dataset: internlm/OREAL-RL-Prompts
    difficulty_balancing: true
    rewards:
      - function: math
        # As published, a large model gets the answers that the rule rejects. Serve one, and uncomment:
        # judge: {urls: [http://127.0.0.1:8000/v1], model: Qwen/Qwen2.5-72B-Instruct}
- agent_type: AIMEAgent
  agent_args: {instruction: 'Put the final answer in \boxed{}.', rewards: [math]}
  evaluation_only: true
