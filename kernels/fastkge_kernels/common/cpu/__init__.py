"""Launching, vectors and products, for Numba kernels. docs/cpu-kernels.md introduces them."""
