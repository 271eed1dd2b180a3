"""`Decoder`, sampling, and the architectures whose blocks are fused."""
