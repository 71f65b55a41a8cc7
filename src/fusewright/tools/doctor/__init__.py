"""`fusewright doctor`: what this machine has, and whether every kernel is right on it."""
