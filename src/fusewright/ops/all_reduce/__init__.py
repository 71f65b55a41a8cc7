"""The all-reduce in front of a norm."""
