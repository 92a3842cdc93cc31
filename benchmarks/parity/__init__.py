"""Gradient norms beside the real TRL's, for each method that both have."""
