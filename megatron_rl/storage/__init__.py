"""What lets a run outlive its process: committed checkpoints, the rollout bank and the lock. docs/formats.md."""
