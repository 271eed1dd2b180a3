"""The GPU kernels: Triton for everything, and CUDA C++ for 4-bit products with few rows."""
