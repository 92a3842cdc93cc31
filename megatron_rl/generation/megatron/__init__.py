"""Megatron's dynamic inference engine behind the Generator protocol. Start with `generator.py`."""
