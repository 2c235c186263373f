"""Pixel kernels for the CPU, in numba."""
