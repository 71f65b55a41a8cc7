"""Triton kernels, their launchers and launch heuristics. Nothing here knows FX."""
