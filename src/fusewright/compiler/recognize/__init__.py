"""Read-only: turns the many spellings of an op into records that point at the original nodes."""
