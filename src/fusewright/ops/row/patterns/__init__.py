"""The patterns of norms, activations, quantizers and pads."""
