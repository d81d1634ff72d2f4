"""Policy folders, ours and LeRobot's. Imports no model."""
