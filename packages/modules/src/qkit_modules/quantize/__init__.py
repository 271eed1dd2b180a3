"""From a dense model to a packed one. `job.py` tells the whole story."""
