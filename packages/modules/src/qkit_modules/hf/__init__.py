"""What a transformers model is made of: its folder, blocks, layers and experts, and how to stream it from disk."""
