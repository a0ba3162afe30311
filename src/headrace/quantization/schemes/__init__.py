"""How other programs spread a quantized weight over several tensors of a checkpoint."""
