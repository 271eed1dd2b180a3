"""The passes of quantizing a model."""
