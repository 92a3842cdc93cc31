"""Checks of this machine and layout, made by running `megatron-rl train` and reading what it writes."""
