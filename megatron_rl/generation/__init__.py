"""Sampling responses: the Generator protocol, Megatron's engine and the scheduler."""
