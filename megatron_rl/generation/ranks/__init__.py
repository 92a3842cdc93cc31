"""Megatron's engine on ranks of its own, and how the training ranks reach it."""
