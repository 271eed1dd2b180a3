"""LoRA over packed layers."""
