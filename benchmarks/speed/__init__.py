"""`make bench`: this package beside TRL, vLLM and transformers. docs/performance.md gives the method."""
