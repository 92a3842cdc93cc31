"""Rollouts to bins: shared prompts, and each rank's share."""
