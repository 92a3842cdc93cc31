"""Advantages and losses, one module a method. These are the names that a user's own algorithm needs."""

from megatron_rl.algorithms.base import Algorithm
from megatron_rl.algorithms.grpo import GRPO
from megatron_rl.algorithms.oreal import OREAL
from megatron_rl.algorithms.prime import PRIME
from megatron_rl.algorithms.tokens import Responses, TokenLoss, Tokens

__all__ = ["GRPO", "OREAL", "PRIME", "Algorithm", "Responses", "TokenLoss", "Tokens"]
