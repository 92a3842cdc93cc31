"""Flags, and the commands."""
