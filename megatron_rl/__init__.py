"""Reinforcement learning for language models, as a plugin on unmodified Megatron-Core."""

import sys

from megatron_rl._moved import OldPaths

__version__ = "0.1.0"

sys.meta_path.insert(0, OldPaths())
