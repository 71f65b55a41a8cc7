"""The runner, its cache and CUDA graphs, and the generate loop."""
