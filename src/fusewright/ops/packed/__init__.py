"""The GEMM on packed weights."""
