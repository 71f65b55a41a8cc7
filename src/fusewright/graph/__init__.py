"""Reading and building post-grad FX graphs."""
