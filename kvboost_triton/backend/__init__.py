"""Decides what runs on this device: the Triton kernels or their reference implementations, and with which tiles."""
