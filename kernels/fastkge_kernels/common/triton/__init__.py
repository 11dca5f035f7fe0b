"""Launching, and tile functions, for Triton kernels."""
