"""Reinforcement learning for language models, as a plugin on unmodified Megatron-Core."""

__version__ = "0.1.0"
