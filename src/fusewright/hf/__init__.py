"""`prepare` and `optimize`, and the swaps into Transformers' models with their check."""
