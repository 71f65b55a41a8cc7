"""Benchmarks against stock `torch.compile` and the memory floor."""
