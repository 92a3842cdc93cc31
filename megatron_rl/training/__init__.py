"""The hooks that Megatron's `pretrain` calls, and what a run writes."""
