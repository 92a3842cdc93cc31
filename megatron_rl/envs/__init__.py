"""Prompts in, rewarded rollouts out. These are the names that a user's own environment needs."""

from megatron_rl.envs.agent import Agent
from megatron_rl.envs.dataset import DatasetAgent
from megatron_rl.envs.episode import ContextTooLong, Episode, Reply, Turn
from megatron_rl.envs.supervised import SFTAgent
from megatron_rl.rewards.verdict import Verdict

__all__ = ["Agent", "ContextTooLong", "DatasetAgent", "Episode", "Reply", "SFTAgent", "Turn", "Verdict"]
