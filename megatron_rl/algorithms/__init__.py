"""Advantages and losses, one module a method. `--help` imports them, so none imports torch until it computes."""

from megatron_rl.algorithms.auxiliary import AuxiliaryModel, ModelRunner, Optimisation, optimizer_flags
from megatron_rl.algorithms.base import Algorithm
from megatron_rl.algorithms.clipped import Clipped
from megatron_rl.algorithms.distill import Distill
from megatron_rl.algorithms.flags import RunPlan, flag
from megatron_rl.algorithms.grpo import GRPO
from megatron_rl.algorithms.oreal import OREAL
from megatron_rl.algorithms.ppo import PPO
from megatron_rl.algorithms.prime import PRIME
from megatron_rl.algorithms.reinforce import ReinforcePlusPlus
from megatron_rl.algorithms.sft import SFT
from megatron_rl.algorithms.tokens import Responses, TokenLoss, Tokens
from megatron_rl.algorithms.vapo import VAPO

BUILT_IN: tuple[type[Algorithm], ...] = (GRPO, PPO, VAPO, ReinforcePlusPlus, OREAL, PRIME, SFT, Distill)
"""Their `presets` are the names that `--rl-algorithm` knows."""

__all__ = [
    "GRPO",
    "OREAL",
    "PPO",
    "PRIME",
    "SFT",
    "VAPO",
    "Algorithm",
    "AuxiliaryModel",
    "Clipped",
    "Distill",
    "ModelRunner",
    "Optimisation",
    "ReinforcePlusPlus",
    "Responses",
    "RunPlan",
    "TokenLoss",
    "Tokens",
    "flag",
    "optimizer_flags",
]
