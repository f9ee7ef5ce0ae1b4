"""The native kernels as typed PyTorch ops, and the weight formats that they read."""
