"""The processes of a run: their launch, heartbeat, signals, logs and failures."""
