"""Environments without a model: a tokenizer of characters, and a quick way to write and open a file."""

import json

from megatron_rl.envs.agent import Context
from megatron_rl.envs.config import load_environments


class Characters:
    has_chat_template, vision, harmony = True, None, None
    stop_tokens = frozenset({0})

    def render(self, messages, template, variables):
        return "".join(f"<{message['content']}>" for message in messages)

    def encode(self, text, rendered):
        return list(map(ord, text))

    def decode(self, tokens, special=False):
        return "".join(map(chr, tokens))


def open_file(folder, text, max_length=400, warnings=None, tokenizer=None):
    (folder / "env.yaml").write_text(text)
    warn = [].append if warnings is None else warnings.append
    return load_environments(folder / "env.yaml", Context(tokenizer or Characters(), max_length, warn))


def open_agent(folder, agent_type="DatasetAgent", max_length=400, warnings=None, tokenizer=None, **args):
    args = {"rewards": ["math"]} | args if agent_type == "DatasetAgent" else args
    text = json.dumps([{"agent_type": agent_type, "agent_args": args}], default=str)
    return open_file(folder, text, max_length, warnings, tokenizer)[0].agent


def epoch(agent):
    """One epoch's prompts, in the dataset's order."""
    return sorted((agent.train_prompt(n, 1) for n in range(len(agent.epoch_rows))), key=lambda prompt: prompt.row)


def text(prompt):
    return Characters().decode(prompt.tokens)
