"""What the columns mean, from their names first and then from their numbers. Start at `space.py`."""
