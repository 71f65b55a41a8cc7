"""An OpenAI-compatible server. One process speaks HTTP, and another runs the model."""
