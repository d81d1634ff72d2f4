"""`vqtrain check` on a recording: where each failed episode left the demonstrations, and the likely cause.

Every threshold is relative to the demonstrations: an episode must differ from them more than they do from each other.
"""
