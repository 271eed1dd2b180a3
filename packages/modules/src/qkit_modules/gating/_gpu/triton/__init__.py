"""Triton kernels, each beside its launcher and its choice of tiles."""
