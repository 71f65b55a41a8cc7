"""Before compiling: shards, FP8 and merged projections of a model's linear layers."""
