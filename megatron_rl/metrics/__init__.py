"""Computing a run's metrics, and writing them."""
