"""The short causal convolution of a recurrent layer."""
