"""How a run failed, from which step, and how to go on. docs/diagnose.md."""
