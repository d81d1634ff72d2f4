"""The loop, its two phases, checkpoints, signals and trackers."""
