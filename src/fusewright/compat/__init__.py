"""Every use of private torch and Transformers names, and of differences between their versions."""
