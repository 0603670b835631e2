"""Gives a CPU build of PyTorch real `cuda` tensors, streams, graphs and a memory limit."""
