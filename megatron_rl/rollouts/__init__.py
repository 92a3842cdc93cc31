"""Where the next rollout batch comes from: the data cursor, the rollout buffer, and live or replayed sources."""
