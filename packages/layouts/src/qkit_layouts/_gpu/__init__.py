"""The Triton and CUDA C++ kernels."""
