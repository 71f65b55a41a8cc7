"""What measures, checks or explains Fusewright."""
