"""RMSNorm, act_and_mul, quantization and padding, as one kernel over rows."""
