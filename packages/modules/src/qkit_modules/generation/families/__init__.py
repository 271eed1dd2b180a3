"""The architectures whose blocks are fused."""
