"""The draccus dataclasses, their validation, and the reading of flags and files. No torch."""
