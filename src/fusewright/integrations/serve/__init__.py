"""`transformers serve` on an optimised model."""
