"""Running out of memory in the middle of a pass."""
