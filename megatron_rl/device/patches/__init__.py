"""The patches that Megatron needs on any device. Each gives its reason, and fails if its target is gone."""
