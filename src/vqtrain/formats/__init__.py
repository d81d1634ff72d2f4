"""Policy folders and checkpoints, ours and LeRobot's, to and from plain values. Imports no model."""
