"""`transformers serve` on an optimized model."""
