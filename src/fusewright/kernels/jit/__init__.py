"""Device code. Each module has a launcher of the same name in the package above."""
