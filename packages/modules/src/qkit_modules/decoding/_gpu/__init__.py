"""The steps of a block on a GPU."""
