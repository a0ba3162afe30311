"""Quantized formats, and products on their packed bytes."""
