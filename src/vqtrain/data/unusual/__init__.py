"""Finds unusual episodes that may harm training, by comparing each with the others. It only gives advice."""
