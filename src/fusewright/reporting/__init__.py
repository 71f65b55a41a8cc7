"""What happened at each site, and why. Imports no torch."""
