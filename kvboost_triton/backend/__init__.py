"""Decides whether a device runs the Triton kernels or their reference implementations, and times and tunes them."""
