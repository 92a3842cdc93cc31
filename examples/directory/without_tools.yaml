- agent_type: environment.py:Directory
  agent_args: {chat_template: template.jinja, has_tools: false}
