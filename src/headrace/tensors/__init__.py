"""Where a weight's bytes are, and the lazy tensor over them."""
