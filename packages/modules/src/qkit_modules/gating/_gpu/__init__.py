"""The activation on a GPU."""
