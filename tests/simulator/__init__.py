"""A simulated NVIDIA GPU, on which the engine's CUDA code and its compiled kernels run. See docs/simulator.md."""
