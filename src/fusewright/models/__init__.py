"""What all work on a model shares: its record, its shards, and probes of it."""
