"""Pixel kernels for NVIDIA GPUs, in Triton."""
