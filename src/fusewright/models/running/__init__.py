"""At each call: the compiled `forward`, `generate` and continuous batching."""
