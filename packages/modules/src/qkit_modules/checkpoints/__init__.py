"""Reads and writes qkit's checkpoints. `foreign` has one file for each other tool's container."""
