"""Advantages and losses, one module a method."""
