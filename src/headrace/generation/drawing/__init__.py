"""The parts of `generation.images`."""
