"""Who can run an op, and why not."""
