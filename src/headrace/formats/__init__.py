"""Files of weights: their headers, and checkpoints as mappings of lazy tensors."""
