"""Reports for a model that has no weights, and is never run."""
