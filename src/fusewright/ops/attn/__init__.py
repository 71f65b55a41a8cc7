"""Attention over a contiguous cache."""
