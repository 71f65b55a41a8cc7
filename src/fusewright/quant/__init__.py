"""Quantized layers, and the reading and writing of their checkpoints."""
