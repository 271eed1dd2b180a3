"""CUDA C++ kernels, each beside the module that plans and launches it."""
