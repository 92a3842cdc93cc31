"""Which layers the model is built from, and in which precision."""

from megatron_rl.cli.parsing import Flags


def resolve_layers(flags: Flags) -> None:
    """Called once the architecture is known, and before the other checks."""
