"""Blockwise 8-bit, NF4, FP4 and int8 operations and low-bit optimizers."""
