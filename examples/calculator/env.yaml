- agent_type: calculator.py:Calculator
  agent_args:
    system_prompt: Work out every product with the calculator, then give its result.
    max_turns: 2
    rewards: [math]
