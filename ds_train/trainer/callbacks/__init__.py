"""A run's periodic work: metrics, checkpoints, validation, evaluation, traces and stop requests."""
