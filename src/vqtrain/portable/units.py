"""Telling a change of units from the size of the numbers."""


def _unit(largest: float) -> str:
    """Two turns bound an angle."""
    return "radians" if largest < 13 else "degrees" if largest < 720 else "raw encoder ticks"


def likely_mix_up(largest: float, largest_in_training: float) -> str:
    found, known = _unit(largest), _unit(largest_in_training)
    return (
        "other units or another calibration" if found == known else f"other units, such as {found} in place of {known}"
    )
