"""Reward functions: finding them, calling them and combining their scores."""
