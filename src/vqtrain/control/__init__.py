"""Running a trained policy: what a robot imports."""
