"""Running a training: the plan, the launch, the loop, checkpoints, resume, signals and trackers."""
