"""Hugging Face models on Megatron layers, attention and the log-prob head."""
