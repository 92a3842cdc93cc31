"""Prompts in, rewarded rollouts out."""
