"""`from_pretrained`, `save_pretrained` and `dequantize` for packed models."""
