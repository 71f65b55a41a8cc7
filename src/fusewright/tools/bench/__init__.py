"""Benchmarks against stock `torch.compile` and the roofline."""
