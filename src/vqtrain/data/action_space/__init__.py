"""Infers what the columns mean, first from their names and then from their values. Start at `space.py`."""
