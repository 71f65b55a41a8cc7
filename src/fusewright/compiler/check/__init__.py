"""Runs a replacement against the nodes that it would replace."""
